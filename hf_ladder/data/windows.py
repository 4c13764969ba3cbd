"""Cutting sequences from documents, so that nothing is padded."""

import logging
import random
from collections.abc import Iterable, Iterator
from itertools import cycle, islice

from transformers import PreTrainedTokenizerBase

from hf_ladder.data.chats import encode_chat, encode_text, require_keys_read
from hf_ladder.data.files import PIECE_CHARACTERS
from hf_ladder.data.messages import Chat
from hf_ladder.data.records import Document, is_blank
from hf_ladder.data.templates import as_plain_text
from hf_ladder.data.vocabulary import start_tokens
from hf_ladder.errors import LadderError

logger = logging.getLogger(__name__)

#: Token ids, and for each whether it is part of a prompt.
Marked = tuple[list[int], list[bool]]

#: Sequences are drawn from this many times the tokens needed, with at most so many to spare. A larger pool has more
#: documents in it, but all of it is tokenized.
_POOL_FACTOR, _MAX_SPARE_TOKENS = 16, 16_000_000
#: A text of up to this many pieces is tokenized whole, which takes longer but cuts no word.
_MOST_PIECES = 20
#: An endless stream of empty records must not hang the run.
_MAX_DOCUMENTS = 1_000_000


def pool_tokens(count: int, length: int) -> int:
    """How much is read, to draw `count` sequences from."""
    return min(_POOL_FACTOR * count * length, count * length + _MAX_SPARE_TOKENS)


def as_the_model_reads(documents: Iterable[Document], tokenizer: PreTrainedTokenizerBase | None) -> Iterator[Document]:
    """The documents, with each prompt and its answer made into text if the model has no chat template."""
    has_template = bool(getattr(tokenizer, "chat_template", None))
    for document in islice(documents, _MAX_DOCUMENTS):
        if not isinstance(document, list) and not is_blank(document):
            require_tokenizer(tokenizer)
        if isinstance(document, Chat) and document.reads_as_text and not has_template:
            require_keys_read(document, template_source="")
            yield as_plain_text(document)
        else:
            yield document


def cut_sequences(
    documents: Iterable[Document],
    tokenizer: PreTrainedTokenizerBase | None,
    count: int,
    length: int,
    draws: random.Random,
    may_shorten: bool = False,
    must_fill_one: bool = False,
) -> tuple[list[Marked], int]:
    """Sequences that do not overlap, enough to draw `count` from if there is the text, and how many tokens were read.

    Args:
        may_shorten: whether too few tokens for a sequence may make a shorter one, unless they are of plain text.
        must_fill_one: whether too few tokens for a sequence are repeated to fill one.
    """
    pool, chats, is_text = _read_tokens(_passages(documents, draws), tokenizer, length, pool_tokens(count, length))
    found = len(pool) + sum(len(ids) for ids, _ in chats)
    start = start_tokens(tokenizer) if tokenizer is not None and pool else []
    if may_shorten and not is_text and 2 <= found < length and not (pool and chats):
        length = found
    body = length - len(start)
    if must_fill_one and 0 < len(pool) < body:
        pool = list(islice(cycle(pool), body))
    sequences = _packed(chats, length, fills_last=must_fill_one)
    for offset in range(0, len(pool) - body + 1, body):
        sequences.append((start + pool[offset : offset + body], [False] * length))
    return sequences, found


def _read_tokens(
    documents: Iterable[Document], tokenizer: PreTrainedTokenizerBase | None, length: int, wanted: int
) -> tuple[list[int], list[Marked], bool]:
    """The tokens that may be cut anywhere, the documents that must start a sequence, and whether any was text."""
    pool: list[int] = []
    chats: list[Marked] = []
    size, cut_short, is_text = 0, 0, False
    for document in documents:
        if isinstance(document, Chat):
            ids, is_prompt = encode_chat(document, tokenizer)
            chats.append((ids[:length], is_prompt[:length]))
            size += len(chats[-1][0])
            if len(ids) > length:
                cut_short += 1
        elif isinstance(document, str):
            if pool:
                pool += encode_text("\n\n", tokenizer)
            pool += encode_text(document, tokenizer)
            is_text = True
        elif len(document) == length:  # a sequence already
            chats.append((document, [False] * length))
            size += length
        else:
            pool += document
        if len(pool) + size >= wanted:
            break
    if cut_short:
        logger.warning(
            "%d chats are longer than a sequence of %d tokens. To use their ends too, raise seq_len.", cut_short, length
        )
    return pool, chats, is_text


def _packed(chats: Iterable[Marked], length: int, fills_last: bool) -> list[Marked]:
    """Sequences that each start where a chat does. A chat that is cut by the end of one starts the next again."""
    sequences: list[Marked] = []
    ids: list[int] = []
    is_prompt: list[bool] = []
    for own_ids, own_marks in chats:
        if len(ids) + len(own_ids) > length:
            sequences.append(((ids + own_ids)[:length], (is_prompt + own_marks)[:length]))
            ids, is_prompt = [], []
        ids, is_prompt = ids + own_ids, is_prompt + own_marks
        if len(ids) == length:
            sequences.append((ids, is_prompt))
            ids, is_prompt = [], []
    if ids and fills_last:
        sequences.append((list(islice(cycle(ids), length)), list(islice(cycle(is_prompt), length))))
    return sequences


def require_tokenizer(tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase:
    if tokenizer is None:
        raise LadderError("Text needs a tokenizer, and the model's name leads to none: pass tokenizer=.")
    return tokenizer


def _passages(documents: Iterable[Document], draws: random.Random) -> Iterator[Document]:
    """The documents, with each very long text in shuffled pieces, so as not to tokenize it whole."""
    for document in documents:
        if isinstance(document, str) and len(document) > _MOST_PIECES * PIECE_CHARACTERS:
            starts = range(0, len(document), PIECE_CHARACTERS)
            yield from (document[at : at + PIECE_CHARACTERS] for at in draws.sample(starts, len(starts)))
        else:
            yield document
