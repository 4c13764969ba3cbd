"""Finding the tokens on which a model behaves unlike anywhere else, and putting them into ordinary text.

Such a token, often a part of a character's bytes, uses weights that nothing else does. If calibration never shows it,
those weights go first, and the pruned model can then be wrong there by hundreds of nats.
"""

import math
import random
import unicodedata
from collections.abc import Callable
from functools import cache
from itertools import cycle

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_ladder.data.sequences import Sequences
from hf_ladder.data.vocabulary import Groups
from hf_ladder.utils.distributed import Ranks

#: How many of the most unusual tokens are kept. With more, each would be seen less often.
_KEPT_TOKENS = 512
#: The most tokens of ordinary text between two rare ones. With less, they would no longer stand in ordinary text.
_LONGEST_GAP = 6
#: Unicode's first plane past ASCII, and the emoji.
_CODE_POINTS = (range(0xA1, 0xD800), range(0xF900, 0x10000), range(0x1F000, 0x1FB00))

#: Gives the head's input for some sequences of token ids.
HeadInputs = Callable[[Tensor], Tensor]


def tokens_to_scan(groups: Groups, limit: int, draws: random.Random) -> list[int]:
    """The whole vocabulary or, past `limit`, the small groups whole and the end of the large ones, which is rarer."""
    chosen: list[int] = []
    for place, tokens in enumerate(sorted(groups.values(), key=len)):
        share = (limit - len(chosen)) // (len(groups) - place)
        chosen += tokens[max(0, len(tokens) - share) :]
    return draws.sample(chosen, len(chosen))


def find_rare_tokens(tokens: list[int], start: list[int], length: int, run: HeadInputs, ranks: Ranks) -> Tensor:
    """The tokens after which the head's input lies furthest from its usual place."""
    # A sequence's first token acts as a sink for attention, and is unusual whatever it is.
    lead = start or tokens[:1]
    room = length - len(lead)
    # The last sequence is filled up from the first tokens again.
    places = torch.arange(math.ceil(len(tokens) / room) * room) % len(tokens)
    table = torch.tensor(tokens)[places].view(-1, room)
    ids = torch.cat([torch.tensor(lead).expand(len(table), -1), table], 1)
    usual = run(ids[:1])[0, len(lead) :].float().cpu().median(0).values
    distances = torch.zeros(table.shape)
    for number in ranks.share(torch.arange(len(ids))):
        distances[number] = (run(ids[number, None])[0, len(lead) :].float().cpu() - usual).norm(dim=-1)
    furthest = ranks.sum(distances).flatten().argsort(descending=True, stable=True)
    return table.flatten()[furthest[:_KEPT_TOKENS]]


def split_characters(tokenizer: PreTrainedTokenizerBase, count: int, draws: random.Random) -> list[list[int]]:
    """The tokens of up to `count` characters that take several. A byte's part depends on the bytes before it."""
    letters, signs = _characters()
    chosen = [draws.choice(["", " "]) + draws.choice(draws.choice([letters, signs])) for _ in range(count)]
    return [tokens for tokens in tokenizer(chosen, add_special_tokens=False)["input_ids"] if len(tokens) > 1]


@cache
def _characters() -> tuple[list[str], list[str]]:
    """The letters of all scripts, and the signs. Uniform draws from both together would be nearly all Chinese."""
    kinds = {chr(point): unicodedata.category(chr(point))[0] for points in _CODE_POINTS for point in points}
    return [each for each in kinds if kinds[each] in "LM"], [each for each in kinds if kinds[each] in "SPN"]


def with_pieces(text: Tensor, pieces: list[list[int]], count: int, draws: random.Random) -> Sequences:
    """Copies of `count` sequences of `text`, with the `pieces` written over them here and there, each in turn."""
    ids, length = text[draws.choices(range(len(text)), k=count)], text.shape[1]
    upcoming = cycle(draws.sample(pieces, len(pieces)))
    for sequence in ids:
        place = min(length - 1, draws.randint(1, _LONGEST_GAP))
        while place < length:
            piece = next(upcoming)[: length - place]
            sequence[place : place + len(piece)] = torch.tensor(piece)
            place += len(piece) + draws.randint(0, _LONGEST_GAP)
    return Sequences.plain(ids)
