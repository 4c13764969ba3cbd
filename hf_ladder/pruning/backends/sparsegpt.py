"""SparseGPT (Frantar and Alistarh, 2023), with exact counts and a mask that only shrinks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ladder.pruning.backends.base import Backend, Factors
from hf_ladder.pruning.backends.cholesky import cholesky, damped, invert_upper
from hf_ladder.pruning.backends.selection import apportion, drop_lowest
from hf_ladder.utils.linalg import matmul

_SOLVE_WIDTH = 16


@dataclass(frozen=True)
class SparseGpt(Backend):
    damping: float = 0.01
    group_width: int = 128

    def factor_inputs(self, hessian: Tensor) -> Factors:
        dead = hessian.diagonal() == 0
        hessian = damped(hessian + torch.diag(dead.float()), self.damping)
        # Factoring H with both axes reversed gives U with H⁻¹ = UᵀU after one triangular inverse. Inverting
        # H first, as the reference does, can lose definiteness in float32.
        lower, extra = cholesky(hessian.flip(0, 1))
        upper = invert_upper(lower.flip(0, 1))
        pivots = upper.diagonal().clone()
        return {"spread": upper / pivots[:, None], "pivots": pivots, "dead": dead, "extra_damping": extra}

    def prune(self, weight: Tensor, mask: Tensor, count: int, factors: Factors) -> tuple[Tensor, Tensor]:
        spread, pivots = factors["spread"], factors["pivots"]
        # A weight whose input is dead goes first. One that survives keeps its value, or there would be extra zeros.
        given, weight, mask = weight, weight * ~factors["dead"], mask.clone()
        survivors = torch.stack([group.sum() for group in mask.split(self.group_width, dim=1)])
        for index, share in enumerate(apportion(count, survivors).tolist()):
            group = slice(index * self.group_width, (index + 1) * self.group_width)
            mask[:, group] = drop_lowest((weight[:, group] / pivots[group]).square(), mask[:, group], share)
            errors = _removal_errors(weight[:, group], ~mask[:, group], spread[group, group])
            weight[:, group.start :] -= matmul(errors, spread[group, group.start :].contiguous())
        return torch.where(factors["dead"], given, weight) * mask, mask


def _removal_errors(weight: Tensor, removed: Tensor, spread: Tensor) -> Tensor:
    """The value that each removed weight has when its column's turn comes.

    The published column-by-column update is forward substitution in one triangular system per row, so
    runs of columns are solved as a batch instead.
    """
    errors = torch.zeros_like(weight)
    for start in range(0, weight.shape[1], _SOLVE_WIDTH):
        run = slice(start, start + _SOLVE_WIDTH)
        current = weight[:, run] - errors[:, :start] @ spread[:start, run]
        gate = removed[:, run, None].float()
        errors[:, run] = torch.linalg.solve_triangular(
            gate * spread[run, run].T.contiguous(), gate * current[..., None], upper=False, unitriangular=True
        )[..., 0]
    return errors
