"""How much of each kind of text a model writes, so that its sequences cover what it can do."""

import math

import torch
from torch import Tensor

from hf_ladder.data.self_written.author import Author
from hf_ladder.data.sequences import Kinds, Sequences, is_among

#: Of the sequences that stand in for data, the chats, if the model has a template. More would cost plain text.
_CHAT_SHARE = 0.4
#: The same in distillation, which is what teaches a rung to end its turns again.
_TRAINING_CHAT_SHARE = 2 / 3
#: Of the sequences that are added to a user's data, for such a model.
_ADDED_CHAT_SHARE = 1 / 4
#: Of all the sequences, those from across the vocabulary. More would guard other scripts at the cost of common text.
VOCABULARY_SHARE = 1 / 4
#: Of those, the ones with rare tokens put in. They are copies of other text, so more would add little else.
_RARE_SHARE = 0.4
#: The scan for rare tokens reads at most this share of the tokens that the run has in all.
SCAN_SHARE = 1 / 3
#: A small set is filled up to this many sequences or tokens, since the statistics are short of data below that.
_FULL_SEQUENCES, _FULL_TOKENS = 160, 40_960
#: But a user who asks for very few sequences wants a quick run.
_MOST_ADDED_PER_SEQUENCE = 4


def default_added_count(count: int, length: int) -> int:
    """How many sequences the model adds to `count` sequences of `length` tokens."""
    across_the_vocabulary = math.ceil(count * VOCABULARY_SHARE / (1 - VOCABULARY_SHARE))
    missing = min(_FULL_SEQUENCES, _FULL_TOKENS // length) - count
    return max(across_the_vocabulary, min(missing, _MOST_ADDED_PER_SEQUENCE * count))


def own_text(author: Author, count: int, length: int, chat_share: float = _CHAT_SHARE) -> Kinds:
    """What stands in for a user's data: plain text and, from a chat model, chats."""
    chats = author.chats(round(count * chat_share), length)
    plain = count - _count(chats)
    return chats | {"plain text": author.text(plain, length)} if plain else chats


def training_text(author: Author, count: int, length: int, order: Tensor, spare: int) -> tuple[Sequences, Tensor]:
    """Distillation's default data. It covers the vocabulary too, or training would undo what calibration kept.

    Also gives the numbers of `spare` sequences to validate on: the first in `order` that are not copies of others.
    """
    added = int(count * VOCABULARY_SHARE)
    validation = order[order < count - round(added * _RARE_SHARE)][:spare]
    main = Sequences.join(list(own_text(author, count - added, length, _TRAINING_CHAT_SHARE).values()))
    return Sequences.join(
        [main, *added_sequences(author, main, added, validation, is_given=False).values()]
    ), validation


def added_sequences(author: Author, main: Sequences, count: int, validation: Tensor, is_given: bool) -> Kinds:
    """`count` sequences to go with the `main` ones, which are the user's if `is_given`.

    None is made from a `validation` sequence. Those are numbered through the main sequences, and then the added ones.
    """
    length, total = main.ids.shape[1], len(main) + count
    kinds = author.chats(round(count * _ADDED_CHAT_SHARE), length) if is_given else {}
    across = min(count - _count(kinds), round(total * VOCABULARY_SHARE))
    rare = round(across * _RARE_SHARE)
    if across > rare:
        kinds["seeded"] = author.seeded(across - rare, length)
    # A small data set is filled up, first with more text like it, until that kind is over half of all the sequences.
    continued = min(count - rare - _count(kinds), total // 2 + 1 - len(main)) if is_given else 0
    if continued > 0:
        kinds["continued"] = author.continuations(_without(main.ids, validation), continued)
    if plain := count - rare - _count(kinds):
        kinds["added text"] = author.text(plain, length, "added text")
    if rare:
        tokens = author.rare_tokens(length, round(total * length * SCAN_SHARE))
        text = _without(Sequences.join([main, *kinds.values()]).ids, validation)
        kinds["rare tokens"] = author.with_rare_tokens(text, tokens, rare)
        kinds |= {
            kind: author.starting_with(tokens, sequences, kind) for kind, sequences in kinds.items() if kind != "chat"
        }
    return kinds


def _without(ids: Tensor, validation: Tensor) -> Tensor:
    """A copy of `ids` with others in the places of the `validation` sequences and their equals, if there are any."""
    is_taken = is_among(ids, ids[validation[validation < len(ids)]])
    others, ids = ids[~is_taken], ids.clone()
    if len(others):
        ids[is_taken] = others[torch.arange(int(is_taken.sum())) % len(others)]
    return ids


def _count(kinds: Kinds) -> int:
    return sum(map(len, kinds.values()))
