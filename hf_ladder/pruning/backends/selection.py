"""Choosing an exact number of weights, with ties settled the same way on every device."""

import torch
from torch import Tensor


def drop_lowest(scores: Tensor, mask: Tensor, count: int | Tensor) -> Tensor:
    """Return `mask` less its `count` lowest-scoring survivors. Ties go to the lower index.

    A tensor `count` gives one count for each row; an integer is a count for the whole matrix.
    """
    scores = scores.masked_fill(~mask, torch.inf)
    if isinstance(count, Tensor):
        count = count[:, None]
        threshold = scores.sort(dim=1).values.gather(1, (count - 1).clamp_(min=0))
    elif count == 0:
        return mask.clone()
    else:
        scores = scores.reshape(1, -1)
        threshold = scores.topk(count, largest=False, sorted=False).values.max()
    below = scores < threshold
    tied = (scores == threshold) & mask.reshape(scores.shape)
    tied &= tied.cumsum(1, dtype=torch.int32) <= count - below.sum(1, keepdim=True)
    return mask & ~(below | tied).view(mask.shape)


def apportion(count: int, survivors: Tensor) -> Tensor:
    """Split `count` among groups in proportion to their survivors. The shares add up exactly."""
    reached = survivors.cumsum(0) * count // survivors.sum().clamp(min=1)
    return reached.diff(prepend=reached.new_zeros(1))
