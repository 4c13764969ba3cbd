"""The sequences or the prompts that a user's data gives, and checking them against the model."""

import hashlib
import logging
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.chats import encode_prompt
from hf_ladder.data.hub_datasets import sample_c4
from hf_ladder.data.messages import Chat
from hf_ladder.data.names import SourceKind, as_id_table, kind_of, source_label
from hf_ladder.data.records import Document, DocumentKind, document_kind, is_blank
from hf_ladder.data.sequences import Sequences
from hf_ladder.data.sources import open_source
from hf_ladder.data.windows import as_the_model_reads, cut_sequences, pool_tokens, require_tokenizer
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import DataOrigin
from hf_ladder.models.architecture import context_length

logger = logging.getLogger(__name__)

#: Tokens in a sequence. Longer sequences keep long contexts better, and take more time and memory.
_DEFAULT_LENGTH = {"cpu": 256, "cuda": 1024}
#: A token of most text has fewer characters than the first, and of nearly all text fewer than the second.
_CHARACTERS_PER_TOKEN, _MOST_CHARACTERS_PER_TOKEN = 5, 8
#: With few prompts, each is answered this many times at most. More would give more text, but all on the same topics.
ANSWERS_PER_PROMPT = 4
#: Twice as many prompts as sequences are kept, within these bounds, since a sequence has room for several.
_FEWEST_PROMPTS, _MOST_PROMPTS = 256, 16_384
#: In data of several kinds, even the smallest gets this many sequences if it can fill them. The others lose them.
_FEWEST_OF_A_KIND = 4


@dataclass(frozen=True)
class GivenSequences:
    """What a user's data gives: whole sequences, and prompts for the dense model to answer. Either may be empty."""

    sequences: Sequences
    origin: DataOrigin
    #: The tokens of the chats that have no answer.
    prompts: list[list[int]] = field(default_factory=list)
    #: How many sequences the model is to make of those.
    to_answer: int = 0

    @property
    def digest(self) -> str:
        if not self.prompts:
            return self.sequences.digest
        return hashlib.sha256(repr([self.sequences.digest, self.prompts]).encode()).hexdigest()


def sequence_length(model_config: PreTrainedConfig, device: torch.device, seq_len: int | None, data: object) -> int:
    """The tokens in a sequence: as in a table of token ids, or else `seq_len`, or else the device's default."""
    context = context_length(model_config)
    if kind_of(data) is SourceKind.TOKEN_IDS:
        length = as_id_table(data).shape[1]
    else:
        default = _DEFAULT_LENGTH["cuda" if device.type == "cuda" else "cpu"]
        length = seq_len or min(default, context or default)
    if context and context < length:
        raise LadderError(f"Sequences of {length} tokens exceed the model's context: use at most {context}.")
    return length


def read_sequences(
    data: object,
    tokenizer: PreTrainedTokenizerBase | None,
    count: int,
    length: int,
    seed: int,
    column: str | None = None,
    read_as: Mapping[str, str] | None = None,
    exact: bool = False,
    for_training: bool = False,
    can_answer: bool = True,
) -> GivenSequences:
    """Sequences from any source but "self". Unless `exact`, `count` is the most that is wanted.

    Text, chats and prompts get shares by their sizes. Unless the caller `can_answer` them, prompts count as chats.
    """
    origin = DataOrigin(source=source_label(data))
    if kind_of(data) is SourceKind.TOKEN_IDS:
        return GivenSequences(Sequences.plain(as_id_table(data)), origin)
    if kind_of(data) is SourceKind.NAMED_CORPUS and data == "c4":
        ids, origin = sample_c4(require_tokenizer(tokenizer), count, length, seed, not for_training)
        return GivenSequences(Sequences.plain(ids), origin)
    source = open_source(data, column, seed, _CHARACTERS_PER_TOKEN * pool_tokens(count, length), read_as=read_as)
    most_prompts = min(max(2 * count, _FEWEST_PROMPTS), _MOST_PROMPTS)
    documents = _by_kind(source, tokenizer, pool_tokens(count, length), length, most_prompts, can_answer)
    sizes = {kind: sum(map(len, each)) for kind, each in documents.items()}
    is_mixed, draws = len(documents) > 1, random.Random(seed)

    waiting = [chat for chat in documents.pop(DocumentKind.PROMPT, [])[:most_prompts] if isinstance(chat, Chat)]
    prompts = _with_room_to_answer([encode_prompt(chat, tokenizer) for chat in waiting], length, is_mixed)
    cut, tokens = {}, 0
    for kind, each in documents.items():
        cut[kind], found = cut_sequences(each, tokenizer, count, length, draws, not (exact or is_mixed), is_mixed)
        tokens += found
    available = {kind: len(sequences) for kind, sequences in cut.items()}
    if prompts:
        available[DocumentKind.PROMPT] = len(prompts)
        sizes[DocumentKind.PROMPT] *= 2  # with their answers
    shares = _shares(count, sizes, available, count if exact else ANSWERS_PER_PROMPT * len(prompts))
    if sum(shares.values()) < (fewest := count if exact else 1):
        raise LadderError(
            f"Too little text: {tokens} tokens, but {fewest} × {length} are needed. "
            "Give more text, or lower num_samples or seq_len."
        )
    drawn = [sequence for kind in cut for sequence in draws.sample(cut[kind], shares[kind])]
    sequences = Sequences(*map(torch.tensor, zip(*drawn, strict=True))) if drawn else Sequences.empty(length)
    if can_answer and not prompts and sequences.is_prompt.all():
        raise LadderError(f"No answer begins within a sequence of {length} tokens: raise seq_len.")
    return GivenSequences(sequences, origin, prompts, shares.get(DocumentKind.PROMPT, 0))


def _by_kind(
    source: Iterable[Document],
    tokenizer: PreTrainedTokenizerBase | None,
    tokens: int,
    length: int,
    most_prompts: int,
    can_answer: bool,
) -> dict[DocumentKind, list[Document]]:
    """Sort documents by kind. A stream may have no end, so it is read only for `tokens` or for `most_prompts`."""
    documents: dict[DocumentKind, list[Document]] = defaultdict(list)
    size = 0.0
    for document in as_the_model_reads(source, tokenizer):
        if is_blank(document):
            continue
        kind = document_kind(document)
        kind = DocumentKind.CHAT if kind is DocumentKind.PROMPT and not can_answer else kind
        documents[kind].append(document)
        if isinstance(document, list):
            size += len(document)
        elif kind is DocumentKind.TEXT:
            size += len(document) / _MOST_CHARACTERS_PER_TOKEN
        elif kind is DocumentKind.CHAT:
            size += min(length, len(document) / _MOST_CHARACTERS_PER_TOKEN)
        # Among many prompts, the search for the user's own answers goes on for longer.
        prompts = len(documents.get(DocumentKind.PROMPT, ()))
        is_enough = size >= tokens or prompts >= (most_prompts if len(documents) == 1 else _MOST_PROMPTS)
        if is_enough and not isinstance(source, list):
            break
    return documents


def _shares(
    count: int, sizes: Mapping[DocumentKind, int], available: Mapping[DocumentKind, int], most_answered: int
) -> dict[DocumentKind, int]:
    """How many of `count` sequences each kind gets: a few each, and the rest by `sizes`, as far as it can fill them."""
    shares = {kind: min(own, _FEWEST_OF_A_KIND, count // len(available)) for kind, own in available.items()}
    most = {kind: most_answered if kind is DocumentKind.PROMPT else own for kind, own in available.items()}
    for _ in range(count - sum(shares.values())):
        if not (with_more := [kind for kind in shares if shares[kind] < most[kind]]):
            break
        shares[max(with_more, key=lambda kind: sizes[kind] / (shares[kind] + 1))] += 1
    return shares


def _with_room_to_answer(prompts: list[list[int]], length: int, has_other_data: bool) -> list[list[int]]:
    longest = length * 3 // 4
    fitting = [prompt for prompt in prompts if len(prompt) <= longest]
    if prompts and not fitting and not has_other_data:
        raise LadderError(f"Every prompt is over {longest} tokens, which leaves no room to answer: raise seq_len.")
    if left_out := len(prompts) - len(fitting):
        logger.warning("%d prompts of over %d tokens are left out. To use them, raise seq_len.", left_out, longest)
    return fitting


def check_given(model: PreTrainedModel, given: GivenSequences) -> None:
    check_vocabulary(model, given.sequences.ids)
    check_vocabulary(model, torch.tensor(list(chain(*given.prompts))))


def check_vocabulary(model: PreTrainedModel, ids: Tensor) -> None:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise LadderError(
            f"Token id {outside[0]} is outside the model's vocabulary, 0 to {vocabulary - 1}. "
            "Is the tokenizer the model's own?"
        )
