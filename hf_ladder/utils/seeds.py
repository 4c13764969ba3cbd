"""Random numbers keyed by what they are for, not by how many were drawn before.

A run therefore draws the same numbers however its sequences are batched or shared out, can be taken up at any
sweep, and never touches the caller's generators.
"""

import hashlib
import random

import torch
from torch import Tensor


def keyed_generator(*key: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(_seed_of(key))


def keyed_random(*key: int | str) -> random.Random:
    return random.Random(_seed_of(key))


def keyed_uniforms(*key: int | str, numbers: torch.Tensor, length: int) -> torch.Tensor:
    """Draw `length` values in [0, 1) for each sequence in `numbers`."""
    return torch.stack([torch.rand(length, generator=keyed_generator(*key, each)) for each in numbers.tolist()])


def _seed_of(key: tuple[int | str, ...]) -> int:
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7])


def draw(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """One sample from each row, decided by that row's number in [0, 1)."""
    reached = probabilities.cumsum(-1)
    picks = torch.searchsorted(reached, uniforms[:, None] * reached[:, -1:], right=True)
    return picks[:, 0].clamp_(max=probabilities.shape[-1] - 1)
