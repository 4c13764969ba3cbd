"""Magnitude pruning (Han et al., 2015)."""

from torch import Tensor

from hf_ladder.pruning.backends.base import Backend, NoFactors
from hf_ladder.pruning.backends.selection import Selection


class Magnitude(Backend[NoFactors, NoFactors]):
    def prune(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: NoFactors, outputs: NoFactors
    ) -> tuple[Tensor, Tensor]:
        mask = select(weight.abs(), mask)
        return weight * mask, mask
