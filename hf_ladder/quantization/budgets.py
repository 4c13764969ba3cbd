"""What a quantized rung may take, and the sparsity that makes the most of a size. Shapes are all that this needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import SupportsFloat

import numpy

from hf_ladder.config import NARROWEST, WIDEST
from hf_ladder.errors import LadderError
from hf_ladder.models.targets import Target
from hf_ladder.rung_names import RungName, Rungs
from hf_ladder.runtime.codes import code_bytes
from hf_ladder.runtime.size import rung_bytes
from hf_ladder.sparsity import masked_count
from hf_ladder.utils.sizes import Size, bpw_that_holds, parse_size, size_that_holds

#: Bits a weight, without the scales, and the best sparsity there. Above the last, a mask costs more than zeros save.
_BEST_SPARSITY = {1.1: 0.95, 1.4: 0.83, 1.7: 0.71, 2.0: 0.6, 2.55: 0.45, 2.9: 0.36}
#: A size in bytes is shared between the targets and the ends so that their rises in loss add up to the least. Each
#: rise is (its size, its factor for each further bit): from 0 bits for the targets, and from the usual width for the
#: ends. Both are fitted to SmolLM2-135M.
_TARGET_RISE, _END_RISE = (5.5, 0.37), (0.1, 0.22)
#: Rungs are at whole percents.
_PERCENTS = range(96)
#: The embeddings and the head start at this width, and get more if they need it. A size in bytes may force less.
_USUAL_END_WIDTH = 4


class Counts(Enum):
    """What a budget's limit is of."""

    MEAN_WIDTH = auto()
    TARGET_BYTES = auto()
    #: Those of the targets, the embeddings and the head together.
    CODE_BYTES = auto()


@dataclass(frozen=True)
class Budget:
    counts: Counts
    limit: float
    #: The widths that the embeddings and the head may have.
    end_widths: range
    #: As the user wrote it.
    size: str | None = None


@dataclass(frozen=True)
class Layout:
    """A model, as far as its size depends on it."""

    targets: Sequence[Target]
    ends: Sequence[Target]
    dense_bytes: int

    @property
    def target_weights(self) -> int:
        return sum(target.size for target in self.targets)

    @property
    def other_bytes(self) -> int:
        return rung_bytes(self.dense_bytes, dict.fromkeys([*self.targets, *self.ends], 0))

    @property
    def scale_bytes(self) -> int:
        """All that the targets hold besides their codes and a bit for each weight."""
        held = sum(code_bytes(target.stack_shape, 0, NARROWEST, has_mask=True) for target in self.targets)
        return held - self.target_weights // 8

    def end_bytes(self, width: int) -> int:
        return sum(code_bytes(end.stack_shape, end.size, width, has_mask=False) for end in self.ends)

    def least_target_bytes(self, sparsity: float) -> int:
        """Count what the narrowest width can be sure to meet, however the survivors are shared among the matrices."""
        survivors = self.target_weights - masked_count(sparsity, self.target_weights)
        # One survivor stands for a last group of codes that is not full.
        fixed = sum(code_bytes(target.stack_shape, 1, NARROWEST, has_mask=True) for target in self.targets)
        return fixed + math.ceil(survivors * NARROWEST / 8)

    def bytes_range(self, sparsity: float, budget: Budget) -> tuple[int, int]:
        """Guess at the bytes of a whole rung, with the narrowest and with the widest embeddings."""
        rest = self.other_bytes + int(budget.limit)
        if budget.counts is Counts.CODE_BYTES:
            return rest, rest
        if budget.counts is Counts.MEAN_WIDTH:
            bits = min(budget.limit, 1 + (1 - sparsity) * budget.limit)
            rest = self.other_bytes + self.scale_bytes + round(bits * self.target_weights / 8)
        return rest + self.end_bytes(budget.end_widths[0]), rest + self.end_bytes(budget.end_widths[-1])


def width_budget(bits: float) -> Budget:
    return Budget(Counts.MEAN_WIDTH, bits, _end_widths(bits, WIDEST))


def plan_sizes(sizes: Sequence[str | int], layout: Layout, zeros: float) -> tuple[Rungs, dict[RungName, Budget]]:
    """Plan a rung for each size, densest first. Each has room for the share of `zeros` that the model has already."""
    budgets = sorted((_size_budget(parse_size(size), layout) for size in sizes), key=lambda pair: -pair[0])
    rungs: dict[RungName, float] = {}
    percent = 0
    for target_bytes, budget in budgets:
        bits = 8 * (target_bytes - layout.scale_bytes) / layout.target_weights
        best = round(100 * numpy.interp(bits, list(_BEST_SPARSITY), list(_BEST_SPARSITY.values()), right=0))
        least = next(each for each in _PERCENTS if layout.least_target_bytes(each / 100) <= target_bytes)
        percent = max(best, least, math.ceil(100 * zeros), percent)
        rungs[str(budget.size)] = percent / 100
    return rungs, {str(budget.size): budget for _, budget in budgets}


def _size_budget(size: Size, layout: Layout) -> tuple[int, Budget]:
    """Make the budget for a size, and count the bytes of it that the targets can be sure of."""
    weights, least = layout.target_weights, layout.least_target_bytes(_PERCENTS[-1] / 100)
    if size.is_per_weight:
        target_bytes = size.target_bytes(weights)
        if target_bytes < least:
            raise _too_small(size, bpw_that_holds(least, weights))
        return target_bytes, Budget(Counts.TARGET_BYTES, target_bytes, _end_widths(size.amount, WIDEST), size.text)
    room = math.floor(size.amount) - layout.other_bytes
    left = {width: room - layout.end_bytes(width) for width in range(NARROWEST, WIDEST + 1)}
    target_bits = {width: 8 * count / weights for width, count in left.items() if count >= least}
    if not target_bits:
        raise _too_small(size, size_that_holds(layout.other_bytes + layout.end_bytes(NARROWEST) + least))
    width = min(target_bits, key=lambda width: _expected_rise(target_bits[width], width))
    return left[width], Budget(Counts.CODE_BYTES, room, _end_widths(target_bits[width], width), size.text)


def _expected_rise(target_bits: float, end_width: int) -> float:
    """Guess at the rise in loss, with `target_bits` for each target weight and ends of `end_width`."""
    of_targets = _TARGET_RISE[0] * _TARGET_RISE[1] ** min(target_bits, WIDEST)
    return of_targets + _END_RISE[0] * _END_RISE[1] ** (end_width - _USUAL_END_WIDTH)


def _end_widths(target_bits: SupportsFloat, widest: int) -> range:
    return range(min(widest, max(_USUAL_END_WIDTH, math.floor(target_bits))), widest + 1)


def _too_small(size: Size, least: str) -> LadderError:
    return LadderError(f"No rung of this model fits in {size.text}. The least that can be met is {least}.")
