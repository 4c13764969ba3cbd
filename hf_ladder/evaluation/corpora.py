"""Test data: text that is joined and cut into consecutive windows as in the paper, or whole conversations."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice

import torch
from transformers import PreTrainedTokenizerBase

from hf_ladder.data.chats import encode_chat, encode_prompt
from hf_ladder.data.files import Piece
from hf_ladder.data.hub_datasets import NAMED_CORPORA, stream_corpus
from hf_ladder.data.messages import Chat
from hf_ladder.data.names import SourceKind, as_id_table, kind_of, source_label
from hf_ladder.data.records import Document, is_blank
from hf_ladder.data.rows import Rows
from hf_ladder.data.sources import open_source
from hf_ladder.data.vocabulary import start_tokens
from hf_ladder.data.windows import as_the_model_reads
from hf_ladder.errors import LadderError

logger = logging.getLogger(__name__)

PAPER_WINDOW = 2048
_C4_DOCUMENTS, _C4_WINDOWS = 1100, 256
#: Without a cap on the windows, a source with more than this is refused: it may have no end.
_MAX_CHARACTERS = 50_000_000
_MAX_DOCUMENTS = 1_000_000
_CHARACTERS_PER_TOKEN = 32
#: A prompt from plain text is this many tokens from the start of a window.
_TEXT_PROMPT_TOKENS = 32
PROMPTS = 50


@dataclass(frozen=True)
class Cutting:
    """How documents become rows."""

    tokenizer: PreTrainedTokenizerBase | None
    length: int
    max_windows: int | None = None
    column: str | None = None
    read_as: Mapping[str, str] | None = None
    #: Give only the first window the start token.
    as_in_paper: bool = False


@dataclass(frozen=True)
class Corpus:
    name: str
    #: Windows, or conversations whose ends are filled with prompt tokens. A file of prompts alone has none.
    rows: Rows
    #: What `generate` goes on from.
    prompts: list[list[int]] = field(default_factory=list)
    is_chat: bool = False
    #: For the report, if `name` has a folder in it.
    public_name: str = ""

    def batches(self, size: int) -> Iterator[Rows]:
        for start in range(0, len(self.rows), size):
            batch = self.rows[start : start + size]
            yield batch[:, : int((~batch.is_prompt).any(0).nonzero().max()) + 1]


def read_corpus(source: object, cutting: Cutting) -> Corpus:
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
    documents = open_source(source, cutting.column, None, split="test", read_as=cutting.read_as)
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
    start = start_tokens(tokenizer) if tokenizer is not None and not cutting.as_in_paper else []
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
    return Corpus(name, Rows.plain(windows), windows[:PROMPTS, :prompt].tolist())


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
    rows = Rows(torch.zeros(shape, dtype=torch.long), torch.ones(shape, dtype=torch.bool))
    for row, (ids, marks) in enumerate(scored):
        rows.ids[row, : len(ids)], rows.is_prompt[row, : len(ids)] = torch.tensor(ids), torch.tensor(marks)
    prompts = (encode_prompt(chat, cutting.tokenizer) for chat in chats if chat.before_last_answer().messages)
    return Corpus(name, rows, list(islice((prompt for prompt in prompts if len(prompt) < length), PROMPTS)), True)


def _first_documents(documents: Iterable[Document], name: str, tokens: int | None) -> list[Document]:
    """All of them, or surely enough for `tokens`."""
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
