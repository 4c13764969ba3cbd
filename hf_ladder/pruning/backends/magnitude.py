"""Magnitude pruning (Han et al., 2015)."""

from torch import Tensor

from hf_ladder.pruning.backends.base import Backend, Factors
from hf_ladder.pruning.backends.selection import drop_lowest


class Magnitude(Backend):
    input_statistic = "none"

    def prune(self, weight: Tensor, mask: Tensor, count: int, factors: Factors) -> tuple[Tensor, Tensor]:
        mask = drop_lowest(weight.abs(), mask, count)
        return weight * mask, mask
