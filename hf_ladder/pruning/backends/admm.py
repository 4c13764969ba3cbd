"""ADMM pruning (Boža, 2024): alternate between fitting the layer's outputs and meeting the mask."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ladder.pruning.backends.base import Backend, Factors
from hf_ladder.pruning.backends.cholesky import cholesky, damped
from hf_ladder.pruning.backends.selection import drop_lowest
from hf_ladder.utils.linalg import matmul

_THRESHOLD_SAMPLE = 1 << 14


@dataclass(frozen=True)
class Schedule:
    """The mask is chosen anew in each of the first `mask_iterations`, then frozen."""

    iterations: int = 12
    mask_iterations: int = 8
    ramp: bool = True

    def count_at(self, iteration: int, count: int) -> int:
        return int(count * (1 - (1 - iteration / self.mask_iterations) ** 3)) if self.ramp else count


@dataclass(frozen=True)
class Admm(Backend):
    """The reference's settings are `Admm(0.1, Schedule(20, 15, ramp=False))`."""

    damping: float = 0.05
    schedule: Schedule = Schedule()

    def factor_inputs(self, hessian: Tensor) -> Factors:
        scale = hessian.diagonal().sqrt() + 1e-8
        system = damped(hessian / scale / scale[:, None], self.damping)
        system.diagonal().add_(1)
        lower, extra = cholesky(system)
        return {"input_scale": scale, "inverse": torch.cholesky_inverse(lower), "extra_damping": extra}

    def prune(self, weight: Tensor, mask: Tensor, count: int, factors: Factors) -> tuple[Tensor, Tensor]:
        scale, inverse = factors["input_scale"], factors["inverse"]
        scaled, mask = solve(weight * scale, mask, count, lambda pull: matmul(pull, inverse), self.schedule)
        return scaled / scale, mask


def solve(
    start: Tensor, mask: Tensor, count: int, respond: Callable[[Tensor], Tensor], schedule: Schedule
) -> tuple[Tensor, Tensor]:
    """Minimise a quadratic form A of V − `start` over matrices V with `count` fewer survivors.

    `respond` applies (A + I)⁻¹. It only ever sees differences from `start`, so its rounding errors are
    small beside the change being made, and it may use a short float.
    """
    alive = mask.float()
    sample = _sample_survivors(mask)
    survivors = mask.sum()
    total, dual, keep = start.clone(), torch.empty_like(start), torch.empty_like(start)
    for iteration in range(1, schedule.iterations + 1):
        # Masks are floats here: multiplying is many times quicker on a CPU than selecting.
        if iteration == schedule.mask_iterations:
            mask = drop_lowest(total.abs(), mask, count)
            keep.copy_(mask)
        elif iteration < schedule.mask_iterations:
            # These masks are provisional, so a sampled threshold will do.
            rank = schedule.count_at(iteration, count) * len(sample) // survivors
            threshold = total.take(sample).abs().sort().values.take(rank.clamp(max=len(sample) - 1))
            torch.abs(total, out=keep).ge_(threshold).mul_(alive)
        sparse = total.mul(keep)
        torch.sub(total, sparse, out=dual)
        pull = sparse.sub_(dual).sub_(start)
        torch.add(start, dual, out=total).add_(respond(pull))
    return total.mul_(keep), mask


def _sample_survivors(mask: Tensor) -> Tensor:
    """Flat positions of some survivors, or of all of them if they are few."""
    positions = mask.flatten().nonzero()[:, 0]
    if len(positions) <= _THRESHOLD_SAMPLE:
        return positions
    # Steps of the golden ratio cannot fall into step with the row length, as a fixed stride could.
    picks = torch.arange(_THRESHOLD_SAMPLE, dtype=torch.float64, device=mask.device) * 0.6180339887498949 % 1
    return positions[(picks * len(positions)).long()]
