"""Stretching a small calibration set.

A few thousand tokens hold a small part of the vocabulary, and a model pruned on them alone forgets the
rest. The dense model's predictions are the goal on any input, so rows need not be real text to be of use.
"""

import torch
from torch import Tensor

from ...seeds import keyed_generator

_SPAN = 64
_SWAPPED_SHARE = 0.15


def remix(rows: Tensor, count: int, vocabulary: int, seed: int) -> Tensor:
    """`count` rows spliced from spans of `rows`, with some tokens swapped for random ones."""
    draws, length = keyed_generator(seed, "remix"), rows.shape[1]
    spans = rows.unfold(1, min(_SPAN, length), 1)
    shape = (count, -(-length // spans.shape[2]))
    picks = [torch.randint(size, shape, generator=draws) for size in spans.shape[:2]]
    mixed = spans[picks[0], picks[1]].flatten(1)[:, :length]
    swapped = torch.rand(mixed.shape, generator=draws) < _SWAPPED_SHARE
    mixed = torch.where(swapped, torch.randint(vocabulary, mixed.shape, generator=draws), mixed)
    # Some models need their start token.
    mixed[:, 0] = rows[picks[0][:, 0], 0]
    return mixed
