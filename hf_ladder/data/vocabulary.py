"""A model's tokens, sorted into groups so that samples can start from every corner of the vocabulary."""

import random
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.utils.linalg import apportion

WORDS, SIGNS, BYTES = "ASCII words", "ASCII signs", "partial bytes"
#: A group's share of the samples goes with this power of its size. 1 would leave small scripts out, and 0 would
#: give a script of three tokens as much as Chinese.
_SIZE_POWER = 0.25
#: Scripts with fewer tokens share one group. Some are no script at all, such as the µ of "MICRO SIGN".
_SMALLEST_SCRIPT = 16

Groups = Mapping[str, Sequence[int]]


def group_tokens(tokenizer: PreTrainedTokenizerBase | None, vocabulary: int) -> dict[str, list[int]]:
    """By the Unicode script of each token's first letter. Special tokens are in no group."""
    groups = defaultdict(list)
    if tokenizer is None:
        # Ids mostly follow frequency, with the bytes first, so ranges that double in size are the next best thing.
        for token in range(vocabulary):
            groups[f"ids below {1 << token.bit_length()}"].append(token)
        return dict(groups)
    tokens = sorted(set(range(min(vocabulary, len(tokenizer)))) - special_tokens(tokenizer))
    for token, text in zip(tokens, tokenizer.batch_decode([[token] for token in tokens]), strict=True):
        groups[_group_of(text)].append(token)
    for name in [name for name, members in groups.items() if len(members) < _SMALLEST_SCRIPT and name.isupper()]:
        groups["other letters"] += groups.pop(name)
    return dict(groups)


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    added = {token for token, entry in tokenizer.added_tokens_decoder.items() if entry.special}
    return added | set(tokenizer.all_special_ids)


def start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before every text. Models trained with a start token go wrong on text that lacks it."""
    first = tokenizer("a")["input_ids"][:1]
    is_added = first != tokenizer("a", add_special_tokens=False)["input_ids"][:1]
    return first if is_added and first == [tokenizer.bos_token_id] else []


def first_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> int | None:
    """A token after which the model begins a new document."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    for kind in ("bos_token_id", "eos_token_id"):
        for holder in (tokenizer, model.generation_config, model.config.get_text_config()):
            token = getattr(holder, kind, None)
            if isinstance(token, int) and 0 <= token < vocabulary:
                return token
    return None


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """The tokens at which `generate` stops, and the tokenizer's own."""
    stops = model.generation_config.eos_token_id
    tokens = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
    vocabulary = model.get_output_embeddings().weight.shape[0]
    return tuple(dict.fromkeys(token for token in tokens if token is not None and 0 <= token < vocabulary))


def draw_seeds(groups: Groups, count: int, draws: random.Random) -> list[tuple[str, list[int]]]:
    """`count` times a group's name and two of its tokens. Every group gets its share, and not just the chance of it."""
    names = draws.sample(list(groups), len(groups))
    weights = torch.tensor([round(1000 * len(groups[name]) ** _SIZE_POWER) for name in names])
    seeds = []
    for name, share in zip(names, apportion(count, weights).tolist(), strict=True):
        seeds += [(name, draws.choices(groups[name], k=2)) for _ in range(share)]
    return draws.sample(seeds, count)


def _group_of(text: str) -> str:
    if "\N{REPLACEMENT CHARACTER}" in text:
        return BYTES
    letters = [character for character in text if character.isalpha()]
    if text.isascii():
        return WORDS if letters else SIGNS
    return unicodedata.name(letters[0], "unnamed").partition(" ")[0] if letters else "other signs"
