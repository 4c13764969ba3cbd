"""Masks at one bit per weight, lowest bit first."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def pack(mask: Tensor) -> Tensor:
    bits = torch.nn.functional.pad(mask.reshape(-1).view(torch.uint8), (0, -mask.numel() % 8)).view(-1, 8)
    packed = bits[:, 0].clone()
    for place in range(1, 8):
        packed.add_(bits[:, place], alpha=1 << place)
    return packed


def unpack(packed: Tensor, shape: Sequence[int]) -> Tensor:
    byte_values = torch.arange(256, device=packed.device)
    table = (byte_values[:, None] >> torch.arange(8, device=packed.device) & 1).bool()
    # Looking up eight booleans as one 64-bit word is far quicker than shifting every bit out.
    words = table.view(torch.int64).flatten().index_select(0, packed.int())
    return words.view(torch.bool)[: math.prod(shape)].view(*shape)


def count_bits(packed: Tensor) -> int:
    return sum(count * byte.bit_count() for byte, count in enumerate(packed.bincount().tolist()))


def spread(values: Tensor, places: Tensor) -> Tensor:
    """`values` at the True `places` in order, and zeros elsewhere. Looking up is quicker than masked indexing."""
    flat = places.flatten()
    slots = flat.cumsum(0, dtype=torch.int32 if len(flat) < 2**31 else torch.int64).mul_(flat)
    return torch.cat([values.new_zeros(1), values]).index_select(0, slots).view(places.shape)
