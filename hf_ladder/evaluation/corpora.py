"""Test data: text that is joined and cut into consecutive windows as in the paper, or whole conversations."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from hf_ladder.config import ReadAs, field_parts
from hf_ladder.data.chats import encode_chat, encode_prompt
from hf_ladder.data.files import Piece
from hf_ladder.data.hub_datasets import NAMED_CORPORA, stream_corpus
from hf_ladder.data.messages import Chat
from hf_ladder.data.names import SourceKind, as_id_table, kind_of, source_label
from hf_ladder.data.records import Document, is_blank
from hf_ladder.data.sequences import Sequences
from hf_ladder.data.sources import open_source
from hf_ladder.data.vocabulary import start_tokens
from hf_ladder.data.windows import as_the_model_reads
from hf_ladder.errors import LadderError, require_at_least
from hf_ladder.utils.hub_source import HUB_ERRORS

logger = logging.getLogger(__name__)

PAPER_WINDOW = 2048
#: As much of C4 as the paper scores.
_C4_DOCUMENTS, _C4_WINDOWS = 1100, 256
#: Without a cap on the windows, a source with more than this is refused: it may have no end.
_MAX_CHARACTERS = 50_000_000
_MAX_DOCUMENTS = 1_000_000
#: With a cap, this much text is read for each token. Less is quicker, but may leave the last windows unfilled.
_CHARACTERS_PER_TOKEN = 32
#: A prompt from plain text is this many tokens from the start of a window.
_TEXT_PROMPT_TOKENS = 32
#: How many prompts `generate` answers. More give surer shares, but each takes up to 256 steps of decoding.
PROMPTS = 50

_UNREACHABLE: tuple[type[Exception], ...] = (LadderError, *HUB_ERRORS)
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
_LONGEST_NAME = 255


@dataclass(frozen=True)
class Cutting:
    """How documents become sequences. `evaluate_ladder` describes the settings."""

    seq_len: int | None
    max_windows: int | None
    text_column: str | None
    read_as: ReadAs
    paper_windows: bool
    #: These two are the model's, and are set once that is loaded.
    tokenizer: PreTrainedTokenizerBase | None = None
    context: int | None = None

    def __post_init__(self) -> None:
        require_at_least(2, self.seq_len, "seq_len")
        require_at_least(1, self.max_windows, "max_windows")
        field_parts(self.read_as)

    @property
    def length(self) -> int:
        return self.seq_len or min(PAPER_WINDOW, self.context or PAPER_WINDOW)


@dataclass(frozen=True)
class Corpus:
    name: str
    #: Windows, or conversations whose ends are filled with prompt tokens. A file of prompts alone has none.
    sequences: Sequences
    #: What `generate` goes on from.
    prompts: list[list[int]] = field(default_factory=list)
    is_chat: bool = False
    #: What the report says in place of a `name` that has a folder in it.
    public_name: str = ""

    def batches(self, size: int) -> Iterator[Sequences]:
        for start in range(0, len(self.sequences), size):
            batch = self.sequences[start : start + size]
            yield batch[:, : int((~batch.is_prompt).any(0).nonzero().max()) + 1]


def paper_corpora(cutting: Cutting) -> list[Corpus]:
    """The paper's corpora that can be had. Nobody named them, so one that is missing must not cost the others."""
    corpora, errors = [], []
    for name in NAMED_CORPORA:
        try:
            corpora.append(_read_corpus(name, cutting))
        except _UNREACHABLE as error:
            errors.append(f"{name} is left out: {error}")
    if not corpora:
        raise LadderError(f"None of the default corpora can be read, so name your own with --data. {errors[0]}")
    for message in errors:
        logger.warning("%s", message)
    return corpora


def read_corpora(data: object, cutting: Cutting) -> list[Corpus]:
    """Read `data`, which is one source, a list of files and names, or `{name: source}`."""
    if type(data) is dict and "input_ids" not in data:
        return [replace(_read_corpus(source, cutting), name=str(name)) for name, source in data.items()]
    if not (isinstance(data, list | tuple) and data and all(map(_is_name, data))):
        return [_read_corpus(data, cutting)]
    corpora = [_read_corpus(source, cutting) for source in data]
    if len({corpus.name for corpus in corpora}) == len(corpora):
        return corpora
    # Such as wikitext2/test.txt and ptb/test.txt. The screen shows their folders, which a card must not name.
    names = ["/".join(Path(source).absolute().parts[-2:]) for source in data]
    if len(set(names)) < len(names):
        raise LadderError(f"Some corpora have the same name: {names}. Give each once, or name them in a dict.")
    return [
        replace(corpus, name=names[place], public_name=f"{corpus.name} ({place + 1})")
        for place, corpus in enumerate(corpora)
    ]


def _read_corpus(source: object, cutting: Cutting) -> Corpus:
    kind, name = kind_of(source), source_label(source)
    if kind is SourceKind.TOKEN_IDS:
        return _of_windows(name, as_id_table(source)[: cutting.max_windows])
    if kind is SourceKind.SELF:
        raise LadderError("'self' is for calibration. To score a model, give it real text.")
    separator, most = "\n\n", cutting.max_windows
    if kind is SourceKind.NAMED_CORPUS:
        name = str(source)
        separator, texts = NAMED_CORPORA[name], stream_corpus(name, "test")
        source = islice(texts, _C4_DOCUMENTS) if name == "c4" else texts
        most = min(most or _C4_WINDOWS, _C4_WINDOWS) if name == "c4" else most
    documents = open_source(source, cutting.text_column, None, split="test", read_as=field_parts(cutting.read_as))
    first = _first_documents(documents, name, most and most * cutting.length)
    found = list(as_the_model_reads(first, cutting.tokenizer))
    chats = [document for document in found if isinstance(document, Chat)]
    if not chats:
        return _of_windows(name, _windows(found, separator, name, cutting)[:most])
    if len(chats) < sum(not is_blank(document) for document in found):
        raise LadderError(f"{name} mixes chats with plain text, which are scored differently: give them separately.")
    return _of_chats(name, chats, cutting)


def _windows(documents: list[Document], separator: str, name: str, cutting: Cutting) -> torch.Tensor:
    tokenizer = cutting.tokenizer
    tokens: list[int] = []
    start = start_tokens(tokenizer) if tokenizer is not None and not cutting.paper_windows else []
    for is_text, run in groupby(documents, key=lambda document: isinstance(document, str)):
        if is_text:
            text = "".join(("" if isinstance(each, Piece) else separator) + str(each) for each in run)
            text = text.removeprefix(separator)
            if text and tokenizer is not None:
                tokens += tokenizer(text, verbose=False)["input_ids"]
        else:
            tokens += [token for document in run if isinstance(document, list) for token in document]
    tokens = tokens[len(start) :] if tokens[: len(start)] == start else tokens
    body = cutting.length - len(start)
    if len(tokens) < body:
        count = len(start) + len(tokens)
        raise LadderError(f"{name} has {count} tokens, less than one window of {cutting.length}: lower seq_len.")
    windows = torch.tensor(tokens).unfold(0, body, body)
    return torch.cat([torch.tensor(start, dtype=torch.long).expand(len(windows), -1), windows], 1)


def _of_windows(name: str, windows: torch.Tensor) -> Corpus:
    prompt = min(_TEXT_PROMPT_TOKENS, windows.shape[1] // 2)
    return Corpus(name, Sequences.plain(windows), windows[:PROMPTS, :prompt].tolist())


def _of_chats(name: str, chats: list[Chat], cutting: Cutting) -> Corpus:
    chats, length = chats[: cutting.max_windows], cutting.length
    encoded = [encode_chat(chat, cutting.tokenizer) for chat in chats if chat.answers]
    if 0 < len(encoded) < len(chats):
        logger.warning("%d chats of %s have no answer to score.", len(chats) - len(encoded), name)
    if too_long := sum(len(ids) > length for ids, _ in encoded):
        logger.warning("%d chats of %s are scored on their first %d tokens only (seq_len).", too_long, name, length)
    scored = [(ids[:length], marks[:length]) for ids, marks in encoded if not all(marks[1:length])]
    if encoded and not scored:
        raise LadderError(f"No answer in {name} begins within {length} tokens: raise seq_len.")
    shape = len(scored), max((len(ids) for ids, _ in scored), default=2)
    padded = Sequences(torch.zeros(shape, dtype=torch.long), torch.ones(shape, dtype=torch.bool))
    for number, (ids, marks) in enumerate(scored):
        padded.ids[number, : len(ids)], padded.is_prompt[number, : len(ids)] = torch.tensor(ids), torch.tensor(marks)
    prompts = (encode_prompt(chat, cutting.tokenizer) for chat in chats if chat.before_last_answer().messages)
    return Corpus(name, padded, list(islice((prompt for prompt in prompts if len(prompt) < length), PROMPTS)), True)


def _first_documents(documents: Iterable[Document], name: str, tokens: int | None) -> list[Document]:
    """Read all the documents, or surely enough for `tokens`."""
    found, size = [], 0
    for document in documents:
        found.append(document)
        size += len(document)
        if tokens and size > _CHARACTERS_PER_TOKEN * tokens:
            if isinstance(document, str):
                found[-1] = type(document)(document[: _CHARACTERS_PER_TOKEN * tokens])
            break
        if size > _MAX_CHARACTERS or len(found) > _MAX_DOCUMENTS:
            raise LadderError(f"{name} is too large to score whole: set max_windows (--max-windows).")
    return found


def _is_name(item: object) -> bool:
    """Whether an item of a list could only be a file or a data set's name, and not a document."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if not 0 < len(item) <= _LONGEST_NAME or not item.isprintable():
        return False
    return bool(_HUB_ID.fullmatch(item)) or kind_of(item) is SourceKind.PATH
