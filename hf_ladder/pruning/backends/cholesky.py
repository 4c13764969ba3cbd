"""A Cholesky factorisation that adds damping rather than give up or change the method."""

import torch
from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.utils.linalg import matmul

_RETRY_DAMPINGS = (0.0, 0.01, 0.1, 1.0)


def cholesky(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower factor, and the share of the mean diagonal that had to be added to get it."""
    for extra in _RETRY_DAMPINGS:
        lower, failed = torch.linalg.cholesky_ex(damped(matrix, extra) if extra else matrix)
        if not failed:
            return lower, torch.tensor(extra)
    raise LadderError("The input statistics cannot be factorised, even with heavy damping.")


def invert_upper(upper: Tensor) -> Tensor:
    """By halves: a general solve would spend most of its time on the zeros."""
    if len(upper) <= 256:
        return torch.linalg.solve_triangular(upper, torch.eye(len(upper), device=upper.device), upper=True)
    half = len(upper) // 2
    first, second = (
        invert_upper(upper[:half, :half]).contiguous(),
        invert_upper(upper[half:, half:]).contiguous(),
    )
    inverse = torch.block_diag(first, second)
    inverse[:half, half:] = -matmul(matmul(first, upper[:half, half:].contiguous()), second)
    return inverse


def damped(matrix: Tensor, share: float) -> Tensor:
    result = matrix.clone()
    result.diagonal().add_(share * matrix.diagonal().mean())
    return result
