"""The default backend: ADMM on the Kronecker form of the Fisher matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ladder.curvature.kronecker import Eigenbasis, Kronecker, responder
from hf_ladder.pruning.backends.admm import Schedule, solve
from hf_ladder.pruning.backends.base import Backend, Costs
from hf_ladder.pruning.backends.selection import Selection


@dataclass(frozen=True)
class Fisher(Kronecker, Backend[Eigenbasis, Eigenbasis]):
    costs = Costs(passes=90, matmuls=12, factorising=8)

    schedule: Schedule = Schedule(iterations=6, mask_iterations=4)
    #: ADMM's ρ. A larger one meets the mask in fewer iterations, but leaves a worse fit.
    penalty: float = 0.7

    def prune(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: Eigenbasis, outputs: Eigenbasis
    ) -> tuple[Tensor, Tensor]:
        scale = torch.outer(outputs["scale"][: len(weight)], inputs["scale"])
        respond = responder(inputs, outputs, self.penalty)
        scaled, mask = solve(weight * scale, mask, select, respond, self.schedule, self.matmul_dtype)
        return scaled.div_(scale), mask
