"""A backend and an allocation of the kind that docs/development.md shows how to add."""

from typing import TypedDict

from torch import Tensor

from hf_ladder.pruning.allocation.baselines.fixed import FixedAllocation
from hf_ladder.pruning.allocation.baselines.scores import centred_spread
from hf_ladder.pruning.backends.base import Backend, NoFactors


class Variances(TypedDict):
    values: Tensor


class BrainDamage(Backend[Variances, NoFactors]):
    input_statistic = "diagonal"

    def factor_inputs(self, hessian):
        return {"values": hessian}

    def prune(self, weight, mask, select, inputs, outputs):
        mask = select(weight.square() * inputs["values"], mask)
        return weight * mask, mask


class LaterIsSparser(FixedAllocation):
    def offsets(self, blocks):
        return centred_spread([number for number, block in enumerate(blocks) for _ in block])
