"""SparseGPT (Frantar and Alistarh, 2023), with exact counts and a mask that only shrinks."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from hf_ladder.pruning.backends.base import Backend, Costs, NoFactors
from hf_ladder.pruning.backends.cholesky import cholesky, damped, invert_upper
from hf_ladder.pruning.backends.selection import Selection
from hf_ladder.utils.linalg import matmul

#: Columns that are solved together. More need fewer calls, but each row's system grows with the square.
_SOLVE_COLUMNS = 16


class SparseGptFactors(TypedDict):
    #: U, with H⁻¹ = UᵀU, as its diagonal and its rows divided by that.
    pivots: Tensor
    spread: Tensor
    #: True for an input that is never active.
    dead: Tensor
    extra_damping: NotRequired[Tensor]


@dataclass(frozen=True)
class SparseGpt(Backend[SparseGptFactors, NoFactors]):
    input_statistic = "full"
    costs = Costs(passes=300, matmuls=1, factorising=1)

    #: Both as published.
    damping: float = 0.01
    group_size: int = 128

    def factor_inputs(self, hessian: Tensor) -> SparseGptFactors:
        dead = hessian.diagonal() == 0
        hessian = damped(hessian + torch.diag(dead.float()), self.damping)
        # Factoring H with both axes reversed gives U with H⁻¹ = UᵀU after one triangular inverse. Inverting
        # H first, as the reference does, can lose definiteness in float32.
        lower, extra = cholesky(hessian.flip(0, 1))
        upper = invert_upper(lower.flip(0, 1))
        pivots = upper.diagonal().clone()
        return {"spread": upper / pivots[:, None], "pivots": pivots, "dead": dead, "extra_damping": extra}

    def prune(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: SparseGptFactors, outputs: NoFactors
    ) -> tuple[Tensor, Tensor]:
        spread, pivots, dead = inputs["spread"], inputs["pivots"], inputs["dead"]
        updated = weight * ~dead  # so that a weight whose input is dead goes first
        mask = mask.clone()
        size = self.group_size + -self.group_size % (select.group or 1)
        for index, select_here in enumerate(select.split(mask.split(size, dim=1))):
            group = slice(index * size, (index + 1) * size)
            errors = _prune_group(updated[:, group], mask[:, group], select_here, spread[group, group], pivots[group])
            updated[:, group.start :] -= matmul(errors, spread[group, group.start :].contiguous())
        # One that survives keeps its value, or there would be extra zeros.
        return torch.where(dead, weight, updated) * mask, mask


def _prune_group(weight: Tensor, mask: Tensor, select: Selection, spread: Tensor, pivots: Tensor) -> Tensor:
    """Update `mask`, and return the removal errors. As published, an N:M pattern chooses each run in its turn."""
    errors = torch.zeros_like(weight)
    size = select.group or weight.shape[1]
    for start in range(0, weight.shape[1], size):
        run = slice(start, start + size)
        current = weight[:, run] - errors[:, :start] @ spread[:start, run]
        mask[:, run] = select((current / pivots[run]).square(), mask[:, run])
        errors[:, run] = _removal_errors(current, ~mask[:, run], spread[run, run])
    return errors


def _removal_errors(weight: Tensor, removed: Tensor, spread: Tensor) -> Tensor:
    """Find the value that each removed weight has when its column's turn comes.

    The published column-by-column update is forward substitution in one triangular system per row, so
    runs of columns are solved as a batch instead.
    """
    errors = torch.zeros_like(weight)
    for start in range(0, weight.shape[1], _SOLVE_COLUMNS):
        run = slice(start, start + _SOLVE_COLUMNS)
        current = weight[:, run] - errors[:, :start] @ spread[:start, run]
        gate = removed[:, run, None].float()
        errors[:, run] = torch.linalg.solve_triangular(
            gate * spread[run, run].T.contiguous(), gate * current[..., None], upper=False, unitriangular=True
        )[..., 0]
    return errors
