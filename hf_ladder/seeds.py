"""Random numbers keyed by what they are for, not by how many were drawn before.

A run therefore draws the same numbers however its rows are batched or shared out, can be taken up at any
sweep, and never touches the caller's generators.
"""

import hashlib

import torch


def keyed_generator(*key: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:7]))


def keyed_uniforms(*key: int | str, rows: torch.Tensor, length: int) -> torch.Tensor:
    """`length` numbers in [0, 1) for each of the numbered rows."""
    return torch.stack([torch.rand(length, generator=keyed_generator(*key, row)) for row in rows.tolist()])
