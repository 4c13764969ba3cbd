"""The rows or the prompts that a user's data gives, and checking them against the model."""

import hashlib
import logging
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.c4 import sample_c4
from hf_ladder.data.chats import encode_prompt
from hf_ladder.data.names import SourceKind, as_id_table, kind_of, source_label
from hf_ladder.data.rows import Rows
from hf_ladder.data.sources import open_source
from hf_ladder.data.windows import as_the_model_reads, pool_tokens, sample_windows, split_off_prompts
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import DataOrigin
from hf_ladder.models.architecture import context_length

logger = logging.getLogger(__name__)

#: Tokens in a row. Longer rows keep long contexts better, and take more time and memory.
_DEFAULT_LENGTH = {"cpu": 256, "cuda": 1024}
_CHARACTERS_PER_TOKEN = 5
#: With few prompts, each is answered this many times at most.
_ANSWERS_PER_PROMPT = 4
#: How many records tell whether a source is one of prompts. They are held at once.
_LEAST_RECORDS_SEEN, _MOST_PROMPTS = 256, 16_384


@dataclass(frozen=True)
class GivenRows:
    rows: Rows
    origin: DataOrigin
    #: This many rows at the start share no prompt with the others.
    set_apart: int = 0

    @property
    def digest(self) -> str:
        return self.rows.digest


def row_length(model_config: PreTrainedConfig, device: torch.device, seq_len: int | None, data: object) -> int:
    """That of a table of token ids, or else `seq_len`, or else the device's default."""
    context = context_length(model_config)
    if kind_of(data) is SourceKind.TOKEN_IDS:
        length = as_id_table(data).shape[1]
    else:
        default = _DEFAULT_LENGTH["cuda" if device.type == "cuda" else "cpu"]
        length = seq_len or min(default, context or default)
    if context and context < length:
        raise LadderError(f"Rows of {length} tokens exceed the model's context: use at most {context}.")
    return length


@dataclass(frozen=True)
class Prompts:
    """Chats that the dense model is to answer, as their tokens."""

    tokens: list[list[int]]
    origin: DataOrigin

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.tokens).encode()).hexdigest()

    @property
    def most_rows(self) -> int:
        return _ANSWERS_PER_PROMPT * len(self.tokens)


def read_rows(
    data: object,
    tokenizer: PreTrainedTokenizerBase | None,
    count: int,
    length: int,
    seed: int,
    column: str | None = None,
    exact: bool = False,
    for_training: bool = False,
    can_answer: bool = True,
) -> GivenRows | Prompts:
    """Rows from any source but "self". Unless `exact`, `count` is the most that is wanted.

    A source of prompts alone gives `Prompts` if the caller `can_answer` them.
    """
    origin = DataOrigin(source=source_label(data))
    if kind_of(data) is SourceKind.TOKEN_IDS:
        return GivenRows(Rows.plain(as_id_table(data)), origin)
    if kind_of(data) is SourceKind.NAMED_CORPUS and data == "c4":
        ids, origin = sample_c4(tokenizer, count, length, seed, not for_training)
        return GivenRows(Rows.plain(ids), origin)
    documents = open_source(data, column, seed, _CHARACTERS_PER_TOKEN * pool_tokens(count, length))
    documents = as_the_model_reads(documents, tokenizer)

    if can_answer:
        documents, chats = split_off_prompts(documents, min(max(2 * count, _LEAST_RECORDS_SEEN), _MOST_PROMPTS))
        if chats:
            return Prompts(_with_room_to_answer([encode_prompt(chat, tokenizer) for chat in chats], length), origin)
    rows = sample_windows(documents, tokenizer, count, length, seed, exact)
    if can_answer and rows.is_prompt.all():
        raise LadderError(f"No answer begins within a row of {length} tokens: raise seq_len.")
    return GivenRows(rows, origin)


def _with_room_to_answer(prompts: list[list[int]], length: int) -> list[list[int]]:
    longest = length * 3 // 4
    fitting = [prompt for prompt in prompts if len(prompt) <= longest]
    if not fitting:
        raise LadderError(f"Every prompt is over {longest} tokens, which leaves no room to answer: raise seq_len.")
    if left_out := len(prompts) - len(fitting):
        logger.warning("%d prompts of over %d tokens are left out. To use them, raise seq_len.", left_out, longest)
    return fitting


def check_given(model: PreTrainedModel, given: GivenRows | Prompts) -> None:
    ids = given.rows.ids if isinstance(given, GivenRows) else torch.tensor(list(chain(*given.tokens)))
    check_vocabulary(model, ids)


def check_vocabulary(model: PreTrainedModel, rows: Tensor) -> None:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if len(outside := rows[(rows < 0) | (rows >= vocabulary)]):
        raise LadderError(
            f"Token id {outside[0]} is outside the model's vocabulary, 0 to {vocabulary - 1}. "
            "Is the tokenizer the model's own?"
        )
