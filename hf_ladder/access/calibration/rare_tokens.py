"""Finding the tokens on which a model behaves unlike anywhere else, and putting them into ordinary text.

Such a token, often a part of a character's bytes, uses weights that nothing else does. If calibration never shows it,
those weights go first, and the pruned model can then be wrong there by hundreds of nats.
"""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from ..ranks import Ranks
from .batch import Rows
from .vocabulary import Groups

#: How many of the most unusual tokens are kept. With more, each would be seen less often.
_KEPT_TOKENS = 512
#: The share of a row's tokens that is swapped for them. With more, they would no longer stand in ordinary text.
_SWAPPED_SHARE = 1 / 8

#: Gives the head's input for some rows of token ids.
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
    # A row's first token acts as a sink for attention, and is unusual whatever it is.
    lead = start or tokens[:1]
    width = length - len(lead)
    table = torch.tensor(tokens)[torch.arange(-(-len(tokens) // width) * width) % len(tokens)].view(-1, width)
    rows = torch.cat([torch.tensor(lead).expand(len(table), -1), table], 1)
    usual = run(rows[:1])[0, len(lead) :].float().cpu().median(0).values
    distances = torch.zeros(table.shape)
    for number in ranks.share(torch.arange(len(rows))):
        distances[number] = (run(rows[number, None])[0, len(lead) :].float().cpu() - usual).norm(dim=-1)
    furthest = ranks.sum(distances).flatten().argsort(descending=True, stable=True)
    return table.flatten()[furthest[:_KEPT_TOKENS]]


def with_rare_tokens(text: Tensor, rare: Tensor, count: int, draws: random.Random) -> Rows:
    """Copies of `count` rows of `text`, with some tokens swapped for the `rare` ones, each in turn."""
    ids = text[draws.choices(range(len(text)), k=count)]
    places = [(row, column) for row in range(count) for column in range(1, ids.shape[1])]
    chosen = torch.tensor(draws.sample(places, max(1, round(len(places) * _SWAPPED_SHARE))))
    ids[chosen[:, 0], chosen[:, 1]] = rare[torch.arange(len(chosen)) % len(rare)]
    return Rows.plain(ids)
