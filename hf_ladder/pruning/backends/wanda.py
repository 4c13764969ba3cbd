"""Wanda (Sun et al., 2023): magnitude times input norm, compared within each output row."""

from torch import Tensor

from hf_ladder.pruning.backends.base import Backend, Factors
from hf_ladder.pruning.backends.selection import apportion, drop_lowest


class Wanda(Backend):
    input_statistic = "diagonal"

    def factor_inputs(self, hessian: Tensor) -> Factors:
        return {"input_norms": (hessian / 2).sqrt()}

    def prune(self, weight: Tensor, mask: Tensor, count: int, factors: Factors) -> tuple[Tensor, Tensor]:
        mask = drop_lowest(weight.abs() * factors["input_norms"], mask, apportion(count, mask.sum(1)))
        return weight * mask, mask
