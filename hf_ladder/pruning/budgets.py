"""What a quantized rung may take, and the sparsity that makes the most of a size. Shapes are all that this needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import SupportsFloat

import numpy

from hf_ladder.config import NARROWEST, WIDEST
from hf_ladder.errors import LadderError
from hf_ladder.models.targets import Target
from hf_ladder.runtime.codes import code_bytes
from hf_ladder.runtime.size import rung_bytes
from hf_ladder.sparsity import masked_count
from hf_ladder.utils.sizes import Size, bpw_that_holds, parse_size, size_that_holds

#: Bits a weight, without the scales, and the best sparsity there. From 3 bits up, a mask costs more than zeros save.
_BEST_SPARSITY = {1.1: 0.95, 1.4: 0.83, 1.7: 0.71, 2.0: 0.6, 2.55: 0.45, 2.9: 0.36, 2.91: 0.01}
#: Rungs are at whole percents. There is none at 0, which stands for the dense model.
_PERCENTS = range(1, 96)
#: The embeddings and the head start at this width, and get more if they need it. They get less only under a size
#: that would otherwise leave the targets fewer bits a weight than is given here.
_USUAL_END_WIDTH = 4
_TARGET_BITS_BY_END_WIDTH = {8: 4.0, 7: 4.0, 6: 4.0, 5: 3.0, 4: 1.6, 3: 1.3, 2: 0.0}


@dataclass(frozen=True)
class Budget:
    """One of the three limits is set."""

    #: The widths that the embeddings and the head may have.
    end_widths: range
    mean_width: float | None = None
    target_bytes: int | None = None
    #: For the targets, the embeddings and the head together.
    code_bytes: int | None = None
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
        """What the narrowest width can be sure to meet, however the survivors are shared among the matrices."""
        survivors = self.target_weights - masked_count(sparsity, self.target_weights)
        # One survivor stands for a last group of codes that is not full.
        fixed = sum(code_bytes(target.stack_shape, 1, NARROWEST, has_mask=True) for target in self.targets)
        return fixed + math.ceil(survivors * NARROWEST / 8)

    def bytes_range(self, sparsity: float, budget: Budget) -> tuple[int, int]:
        """About those of a whole rung, with the narrowest and with the widest embeddings."""
        if budget.code_bytes is not None:
            return self.other_bytes + budget.code_bytes, self.other_bytes + budget.code_bytes
        target_bytes = budget.target_bytes
        if budget.mean_width is not None:
            bits = min(budget.mean_width, 1 + (1 - sparsity) * budget.mean_width)
            target_bytes = self.scale_bytes + round(bits * self.target_weights / 8)
        rest = self.other_bytes + (target_bytes or 0)
        return rest + self.end_bytes(budget.end_widths[0]), rest + self.end_bytes(budget.end_widths[-1])


def width_budget(bits: float) -> Budget:
    return Budget(_end_widths(bits, WIDEST), mean_width=bits)


def plan_sizes(sizes: Sequence[str | int], layout: Layout) -> dict[float, Budget]:
    """A rung for each size, densest first."""
    budgets = sorted((_size_budget(parse_size(size), layout) for size in sizes), key=lambda pair: -pair[0])
    plan, percent = {}, 0
    for target_bytes, budget in budgets:
        bits = 8 * (target_bytes - layout.scale_bytes) / layout.target_weights
        best = round(100 * numpy.interp(bits, list(_BEST_SPARSITY), list(_BEST_SPARSITY.values())))
        least = next(each for each in _PERCENTS if layout.least_target_bytes(each / 100) <= target_bytes)
        percent = max(best, least, percent + 1)
        if percent >= 100:
            raise LadderError(f"{budget.size} is too close to the other sizes for a rung of its own: leave it out.")
        plan[percent / 100] = budget
    return plan


def _size_budget(size: Size, layout: Layout) -> tuple[int, Budget]:
    """With the bytes that the targets can count on."""
    weights, least = layout.target_weights, layout.least_target_bytes(_PERCENTS[-1] / 100)
    if size.is_per_weight:
        target_bytes = size.target_bytes(weights)
        if target_bytes < least:
            raise _too_small(size, bpw_that_holds(least, weights))
        return target_bytes, Budget(_end_widths(size.amount, WIDEST), target_bytes=target_bytes, size=size.text)
    room = math.floor(size.amount) - layout.other_bytes
    for width, bits in _TARGET_BITS_BY_END_WIDTH.items():
        if (target_bytes := room - layout.end_bytes(width)) >= max(least, bits * weights / 8):
            return target_bytes, Budget(_end_widths(8 * target_bytes / weights, width), code_bytes=room, size=size.text)
    smallest = layout.other_bytes + layout.end_bytes(NARROWEST) + least
    raise _too_small(size, size_that_holds(smallest))


def _end_widths(target_bits: SupportsFloat, widest: int) -> range:
    return range(min(widest, max(_USUAL_END_WIDTH, math.floor(target_bits))), widest + 1)


def _too_small(size: Size, least: str) -> LadderError:
    return LadderError(f"No rung of this model fits in {size.text}. The least that can be met is {least}.")
