"""The baselines' way: fix each matrix's sparsity beforehand, then prune block by block."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from hf_ladder.calibration.runner import Cursor
from hf_ladder.curvature.moments import input_moments
from hf_ladder.errors import LadderError
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.allocation.baselines.scores import Block
from hf_ladder.pruning.pruning import Pruning

logger = logging.getLogger(__name__)

#: No matrix is pruned past this unless the budget demands it.
_CEILING = 0.99


class FixedAllocation(Allocation):
    """An allocation for which a subclass says only how far each matrix's sparsity lies from the whole model's."""

    #: Whether `offsets` is given all of H, and not only its diagonal.
    needs_full_hessian: ClassVar[bool] = False
    saved = ("_offsets",)

    def __init__(self, pruning: Pruning) -> None:
        super().__init__(pruning)
        self._offsets: list[float] = []

    @abstractmethod
    def offsets(self, blocks: Iterable[Block]) -> Tensor | Sequence[float]:
        """Give one number for each matrix, in the model's order. Each block is measured only once it is read."""

    def advance(self, budget: int) -> Iterator[float | None]:
        masks = self.pruning.masks
        self._offsets = self._offsets or self._measure_offsets()
        sizes = torch.tensor([target.size for target in masks.targets])
        masked = sizes - torch.tensor([masks.survivors(target) for target in masks.targets])
        sparsities = budget / masks.total + torch.tensor(self._offsets, dtype=torch.float64)
        counts = exact_counts(sparsities, sizes, masked, budget) - masked
        self.cursor = yield from self.pruning.remove_by_block(dict(zip(masks.targets, counts.tolist(), strict=True)))

    def after_repair(self) -> None:
        self.cursor = Cursor(self.pruning.calibration.runner)

    def _measure_offsets(self) -> list[float]:
        name, count = type(self).__name__, len(self.pruning.targets)
        offsets = torch.as_tensor(self.offsets(self._blocks()), dtype=torch.float64)
        if offsets.shape != (count,) or not offsets.isfinite().all():
            raise LadderError(f"{name}.offsets must give a finite number for each of the {count} matrices.")
        if not offsets.any() and not isinstance(self, Uniform):
            logger.warning("%s scores every part of this model alike, so its allocation is uniform.", name.upper())
        return offsets.tolist()

    def _blocks(self) -> Iterator[Block]:
        runner = self.pruning.calibration.runner
        cursor = Cursor(runner)
        for targets in runner.targets_by_block():
            moments = input_moments(cursor, targets, diagonal=not self.needs_full_hessian, advance=True)
            if targets:
                yield [(target.read(), moments[runner.calls.input_owner[target]]) for target in targets]


class Uniform(FixedAllocation):
    def offsets(self, blocks: Iterable[Block]) -> Sequence[float]:
        return [0.0] * len(self.pruning.targets)


def exact_counts(sparsities: Tensor, sizes: Tensor, masked: Tensor, budget: int) -> Tensor:
    """Turn wished-for `sparsities` into whole counts of masked weights: at least `masked` each, and `budget` in all.

    All sparsities are shifted by one amount and clipped. A profile that is in range and on budget is only
    rounded.
    """
    ceilings = (sizes.double() * _CEILING).long().maximum(masked)
    if ceilings.sum() < budget:
        ceilings = sizes

    def counts(shift: float) -> Tensor:
        return ((sparsities + shift) * sizes).clamp(masked.double(), ceilings.double())

    low, high = -float(sparsities.max()), 1 - float(sparsities.min())
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if counts(middle).sum() < budget else (low, middle)
    ideal = counts(high)
    whole = ideal.floor().long()
    remainders = torch.where(whole < ceilings, ideal - whole, -1)
    whole[remainders.argsort(descending=True, stable=True)[: budget - int(whole.sum())]] += 1
    return whole
