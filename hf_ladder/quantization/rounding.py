"""Choosing each survivor's level, so that the errors make up for each other.

This is the `fisher` backend's ADMM and its objective, tr(EᵀGEH), with a grid in the place of a mask to be met. A
grid is far from convex, so the penalty grows until the weights settle on their levels.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ladder.quantization.grid import Rounder


@dataclass(frozen=True)
class ErrorCost:
    """What errors in one matrix cost."""

    #: √(G_ii·H_jj) for each weight.
    scale: Tensor
    #: For a penalty ρ, the function that applies (G ⊗ H / ρ + I)⁻¹, with G and H as correlations.
    responder: Callable[[float], Callable[[Tensor], Tensor]]


#: Under about 0.6 the levels never settle, and far above it none changes any more. Iterations gain most in between.
FIRST_PENALTY, LAST_PENALTY = 0.3, 1.0


def round_matrix(
    weight: Tensor, mask: Tensor, steps: Tensor, levels: Tensor, exact: Tensor, cost: ErrorCost, iterations: int
) -> tuple[Tensor, Tensor]:
    """Find the index of each weight's level, and the values of the weights at the flat positions `exact`.

    A weight is its level times its step. `steps` is used up.
    """
    rounder, start = Rounder(levels), weight * cost.scale
    per_step = steps.mul_(cost.scale).reciprocal()
    steps.mul_(mask)
    total = start.clone()  # the fitted weights plus the dual variable
    growth = (LAST_PENALTY / FIRST_PENALTY) ** (1 / max(1, iterations - 1))
    for iteration in range(iterations):
        rounded = rounder.nearest(total * per_step).mul_(steps)
        rounded.view(-1)[exact] = total.take(exact)
        dual = torch.sub(total, rounded, out=total).div_(growth)
        pull = rounded.sub_(dual).sub_(start)
        total = dual.add_(start).add_(cost.responder(FIRST_PENALTY * growth**iteration)(pull))
    exact_values = total.take(exact) / cost.scale.take(exact)
    return rounder.indices(total.mul_(per_step)), exact_values
