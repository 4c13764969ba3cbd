"""Joining documents into one run of tokens and cutting rows from it, so that nothing is padded."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from ...errors import LadderError
from .sources import Document

#: Rows are drawn from this many times the tokens needed, so that they come from many documents.
_POOL_FACTOR = 16
_MAX_SPARE_TOKENS = 16_000_000
_PASSAGE_CHARACTERS = 100_000
#: An endless stream of empty rows must not hang the run.
_MAX_DOCUMENTS = 1_000_000


def sample_windows(
    documents: Iterable[Document], tokenizer: Any, count: int, length: int, seed: int, exact: bool
) -> Tensor:
    """`count` random windows that do not overlap. Unless `exact`, fewer will do when the text runs out."""
    draws = random.Random(seed)
    pool: list[int] = []
    is_text = False
    for document in _passages(islice(documents, _MAX_DOCUMENTS), draws):
        is_text |= isinstance(document, str)
        if pool and isinstance(document, str):
            pool += encode("\n\n", tokenizer)
        pool += encode(document, tokenizer)
        if len(pool) >= min(_POOL_FACTOR * count * length, count * length + _MAX_SPARE_TOKENS):
            break
    # Models trained with a start token go wrong on text that lacks it.
    start = [] if tokenizer is None else _start_tokens(tokenizer)
    if not is_text and 2 <= len(pool) < length and not exact:
        length = len(pool)
    body = length - len(start)
    available = len(pool) // body
    if available < (count if exact else 1):
        raise LadderError(
            f"Too little text: {len(pool)} tokens, but {count if exact else 1} × {length} are needed. "
            "Give more text, or lower num_samples or seq_len."
        )
    chosen = draws.sample(range(available), min(count, available))
    return torch.tensor([start + pool[index * body : (index + 1) * body] for index in chosen])


def require_tokenizer(tokenizer: Any) -> None:
    if tokenizer is None:
        raise LadderError("Text needs a tokenizer, and the model's name leads to none: pass tokenizer=.")


def _passages(documents: Iterable[Document], draws: random.Random) -> Iterator[Document]:
    """Drop blank documents, and take very long ones in shuffled pieces, so as not to tokenize them whole."""
    for document in documents:
        if not isinstance(document, str):
            yield document
        elif document.strip():
            starts = range(0, len(document), _PASSAGE_CHARACTERS)
            if len(starts) <= 20:
                yield document
            else:
                yield from (document[at : at + _PASSAGE_CHARACTERS] for at in draws.sample(starts, len(starts)))


def encode(document: Document, tokenizer: Any) -> list[int]:
    if not isinstance(document, str) and (not document or isinstance(document[0], int)):
        return document
    require_tokenizer(tokenizer)
    if not isinstance(document, str):
        if not tokenizer.chat_template:
            raise LadderError("The data holds chat messages, but the tokenizer has no chat template.")
        try:
            document = tokenizer.apply_chat_template(document, tokenize=False)
        except (TemplateError, TypeError) as error:
            raise LadderError(f"The model's chat template refuses a chat: {error}") from None
    return tokenizer(document, add_special_tokens=False, verbose=False)["input_ids"]


def _start_tokens(tokenizer: Any) -> list[int]:
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] != encode("a", tokenizer)[:1] else []
