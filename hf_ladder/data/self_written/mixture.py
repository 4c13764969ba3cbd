"""How much of each kind of text a model writes, so that its rows cover what it can do."""

import logging
import math

import torch
from torch import Tensor

from hf_ladder.data.rows import Kinds, Rows
from hf_ladder.data.self_written.author import Author
from hf_ladder.errors import LadderError

logger = logging.getLogger(__name__)

#: Of the rows that stand in for data, for a model with a chat template.
_CHAT_SHARE = 0.4
#: The same in distillation, which is what teaches a rung to end its turns again.
_TRAINING_CHAT_SHARE = 2 / 3
#: Of the rows that are added to a user's data, for such a model.
_ADDED_CHAT_SHARE = 1 / 4
#: Of all the rows, those from across the vocabulary. More would guard other scripts at the cost of common text.
VOCABULARY_SHARE = 1 / 4
#: Of those, the ones with rare tokens put in.
_RARE_SHARE = 0.4
#: The scan for rare tokens reads at most this share of the tokens that the run has in all.
SCAN_SHARE = 1 / 3
_SHORTEST_CHAT = 128
#: A small set is filled up to this many rows or tokens, since the statistics are short of data below that.
_FULL_ROWS, _FULL_TOKENS = 160, 40_960
#: But a user who asks for very few rows wants a quick run.
_MOST_ADDED_PER_ROW = 4


def default_added_count(count: int, length: int) -> int:
    """How many rows the model adds to `count` rows of `length` tokens."""
    across_the_vocabulary = math.ceil(count * VOCABULARY_SHARE / (1 - VOCABULARY_SHARE))
    missing = min(_FULL_ROWS, _FULL_TOKENS // length) - count
    return max(across_the_vocabulary, min(missing, _MOST_ADDED_PER_ROW * count))


def own_text(author: Author, count: int, length: int, chat_share: float = _CHAT_SHARE) -> Kinds:
    """What stands in for a user's data: plain text and, from a chat model, chats."""
    chats = _chats(author, round(count * chat_share), length)
    plain = count - _count(chats)
    if plain == 0:
        return chats
    return chats | {"plain text": author.text(plain, length)}


def training_text(author: Author, count: int, length: int, order: Tensor, spare: int) -> tuple[Rows, Tensor]:
    """Distillation's default data. It covers the vocabulary too, or training would undo what calibration kept.

    Also gives the numbers of `spare` rows to validate on: the first in `order` that are not copies of others.
    """
    added = int(count * VOCABULARY_SHARE)
    validation = order[order < count - round(added * _RARE_SHARE)][:spare]
    main = Rows.join(list(own_text(author, count - added, length, _TRAINING_CHAT_SHARE).values()))
    return Rows.join([main, *added_rows(author, main, added, validation, is_given=False).values()]), validation


def added_rows(author: Author, main: Rows, count: int, validation: Tensor, is_given: bool) -> Kinds:
    """`count` rows to go with the `main` ones, which are the user's if `is_given`.

    None is made from a `validation` row. Those are numbered through the main rows, and then the added ones.
    """
    length, total = main.ids.shape[1], len(main) + count
    kinds = _chats(author, round(count * _ADDED_CHAT_SHARE), length) if is_given else {}
    across = min(count - _count(kinds), round(total * VOCABULARY_SHARE))
    rare = round(across * _RARE_SHARE)
    if across > rare:
        kinds["seeded"] = author.seeded(across - rare, length)
    # A small data set is filled up, first with more text like it, until that kind is over half of all the rows.
    continued = min(count - rare - _count(kinds), total // 2 + 1 - len(main)) if is_given else 0
    if continued > 0:
        kinds["continued"] = author.continuations(_without(main.ids, validation), continued)
    if plain := count - rare - _count(kinds):
        kinds["added text"] = author.text(plain, length, "added text")
    if rare:
        tokens = author.rare_tokens(length, round(total * length * SCAN_SHARE))
        text = _without(Rows.join([main, *kinds.values()]).ids, validation)
        kinds["rare tokens"] = author.with_rare_tokens(text, tokens, rare)
        kinds |= {kind: author.starting_with(tokens, rows, kind) for kind, rows in kinds.items() if kind != "chat"}
    return kinds


def _without(ids: Tensor, validation: Tensor) -> Tensor:
    """With other rows in the places of the `validation` rows and of their equals, unless there are no others."""
    taken = {row.numpy().tobytes() for row in ids[validation[validation < len(ids)]]}
    is_taken = torch.tensor([row.numpy().tobytes() in taken for row in ids])
    others, ids = ids[~is_taken], ids.clone()
    if len(others):
        ids[is_taken] = others[torch.arange(int(is_taken.sum())) % len(others)]
    return ids


def _chats(author: Author, count: int, length: int) -> Kinds:
    form = author.chat_format(length)
    if form is None and author.has_chat_template:
        try:
            author.require_chat_format()
        except LadderError as error:
            logger.warning("The model writes no chats for itself. %s", error)
            return {}
        if length >= _SHORTEST_CHAT:
            logger.warning("The model writes no chats for itself: no exchange fits in %d tokens.", length)
    return {"chat": author.chats(form, count, length)} if form and count else {}


def _count(kinds: Kinds) -> int:
    return sum(map(len, kinds.values()))
