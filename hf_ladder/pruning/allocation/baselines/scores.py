"""What OWL, DSA and LSA have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

#: A block's matrices, each as (weights, H or its diagonal).
Block = Sequence[tuple[Tensor, Tensor]]

#: λ: the most and the least pruned part lie 2λ apart.
SPREAD = 0.08


def pooled_wanda_scores(block: Block) -> Tensor:
    device = block[0][0].device
    return torch.cat(
        [(weight.abs() * (diagonal / 2).sqrt()[..., None, :]).flatten().to(device) for weight, diagonal in block]
    )


def centred_spread(scores: Sequence[float] | Tensor) -> Tensor:
    """2λ·(u − ū), with u the scores scaled to [0, 1]. Equal scores give zeros."""
    values = torch.as_tensor(scores, dtype=torch.float64)
    span = values.max() - values.min()
    return 2 * SPREAD * (values - values.mean()) / span if span > 0 else torch.zeros_like(values)
