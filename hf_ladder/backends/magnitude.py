"""Magnitude pruning (Han et al., 2015)."""

from torch import Tensor

from .base import Backend, Factors
from .selection import drop_lowest


class Magnitude(Backend):
    input_statistic = "none"

    def prune(self, weight: Tensor, mask: Tensor, count: int, factors: Factors) -> tuple[Tensor, Tensor]:
        mask = drop_lowest(weight.abs(), mask, count)
        return weight * mask, mask
