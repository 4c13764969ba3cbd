"""Turning wished-for sparsities into whole counts that meet a budget exactly."""

import torch
from torch import Tensor

#: No matrix is pruned past this unless the budget demands it.
_CEILING = 0.99


def exact_counts(sparsities: Tensor, sizes: Tensor, masked: Tensor, budget: int) -> Tensor:
    """Masked weights for each matrix: at least its `masked`, and `budget` in all.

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
