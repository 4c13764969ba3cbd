"""Giving each matrix its width by LADDER's rule: narrow next the one where a bit saved does least damage."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

from hf_ladder.config import NARROWEST, WIDEST


class Option(NamedTuple):
    cost: int
    damage: float


def choose_widths[Key](options: Mapping[Key, Mapping[int, Option]], budget: int) -> dict[Key, int]:
    """`options` has every width of every matrix. The costs come to at most `budget`, which the narrowest must meet."""
    keys, widths = list(options), dict.fromkeys(options, WIDEST)

    def saving(key: Key, width: int) -> int:
        return options[key][width].cost - options[key][width - 1].cost

    def damage_per_bit(key: Key, width: int) -> float:
        return (options[key][width - 1].damage - options[key][width].damage) / max(1, saving(key, width))

    spare = budget - sum(options[key][WIDEST].cost for key in keys)
    waiting = [(damage_per_bit(key, WIDEST), place) for place, key in enumerate(keys)]
    heapq.heapify(waiting)
    narrowed = []
    while spare < 0:
        _, place = heapq.heappop(waiting)
        key = keys[place]
        narrowed.append((key, widths[key]))
        spare += saving(key, widths[key])
        widths[key] -= 1
        if widths[key] > NARROWEST:
            heapq.heappush(waiting, (damage_per_bit(key, widths[key]), place))
    # The last step may have saved much more than was needed. The most harmful steps that fit in that are taken back.
    for key, width in reversed(narrowed):
        if widths[key] == width - 1 and saving(key, width) <= spare:
            spare -= saving(key, width)
            widths[key] = width
    return widths
