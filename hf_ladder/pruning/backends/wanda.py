"""Wanda (Sun et al., 2023): magnitude times input norm, compared within each output row."""

from typing import TypedDict

from torch import Tensor

from hf_ladder.pruning.backends.base import Backend, Costs, NoFactors
from hf_ladder.pruning.backends.selection import Selection


class InputNorms(TypedDict):
    norms: Tensor


class Wanda(Backend[InputNorms, NoFactors]):
    input_statistic = "diagonal"
    costs = Costs(passes=150)

    def factor_inputs(self, hessian: Tensor) -> InputNorms:
        return {"norms": (hessian / 2).sqrt()}

    def prune(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: InputNorms, outputs: NoFactors
    ) -> tuple[Tensor, Tensor]:
        mask = select.within_rows(weight.abs() * inputs["norms"], mask)
        return weight * mask, mask
