"""ADMM pruning (Boža, 2024): alternate between fitting the layer's outputs and meeting the mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from hf_ladder.pruning.backends.base import Backend, Costs, NoFactors
from hf_ladder.pruning.backends.cholesky import cholesky, damped
from hf_ladder.pruning.backends.selection import Selection
from hf_ladder.utils.linalg import matmul


@dataclass(frozen=True)
class Schedule:
    """The mask is chosen anew in each of the first `mask_iterations`, then frozen."""

    #: Each costs a product with H's inverse. The reference's 20 gain little over these, once the mask is ramped in.
    iterations: int = 12
    mask_iterations: int = 8
    ramp: bool = True

    def share_at(self, iteration: int) -> float:
        """How much of the removal an iteration's mask makes."""
        return 1 - (1 - iteration / self.mask_iterations) ** 3 if self.ramp else 1.0


class AdmmFactors(TypedDict):
    input_scale: Tensor
    inverse: Tensor
    extra_damping: NotRequired[Tensor]


@dataclass(frozen=True)
class Admm(Backend[AdmmFactors, NoFactors]):
    """The reference's settings are `Admm(0.1, Schedule(20, 15, ramp=False))`."""

    input_statistic = "full"
    costs = Costs(passes=220, matmuls=12, factorising=1.5)

    #: More fits the calibration sequences less closely, which helps when they are few.
    damping: float = 0.05
    schedule: Schedule = Schedule()

    def factor_inputs(self, hessian: Tensor) -> AdmmFactors:
        scale = hessian.diagonal().sqrt() + 1e-8
        system = damped(hessian / scale / scale[:, None], self.damping)
        system.diagonal().add_(1)
        lower, extra = cholesky(system)
        return {"input_scale": scale, "inverse": torch.cholesky_inverse(lower), "extra_damping": extra}

    def prune(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: AdmmFactors, outputs: NoFactors
    ) -> tuple[Tensor, Tensor]:
        scale, inverse = inputs["input_scale"], inputs["inverse"]
        scaled, mask = solve(weight * scale, mask, select, lambda pull: matmul(pull, inverse), self.schedule)
        return scaled / scale, mask


def solve(
    start: Tensor,
    mask: Tensor,
    select: Selection,
    respond: Callable[[Tensor], Tensor],
    schedule: Schedule,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Minimise a quadratic form A of V − `start`, over matrices V whose mask `select` allows.

    `respond` applies (A + I)⁻¹. The iterations hold only differences from `start`, so their rounding errors are
    small beside the change being made, and their `dtype` may be bfloat16.
    """
    select_roughly, rough_start = select.rough(mask, dtype), start.to(dtype)
    change = torch.zeros_like(rough_start)  # of the fitted weights plus the dual variable
    total = torch.empty_like(change)
    keep = torch.empty_like(change)  # a mask of floats: multiplying is many times quicker on a CPU than selecting
    for iteration in range(1, schedule.iterations + 1):
        torch.add(rough_start, change, out=total)
        if iteration < schedule.mask_iterations:
            keep = select_roughly(torch.abs(total, out=keep), schedule.share_at(iteration))
        elif iteration == schedule.mask_iterations:
            mask = select(start.add(change).abs_(), mask)
            keep.copy_(mask.view(torch.uint8))
        dual = total.addcmul_(total, keep, value=-1)
        torch.add(dual, respond(change.sub_(dual, alpha=2)), out=change)
    return start.add(change).mul_(keep), mask
