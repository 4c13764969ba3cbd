"""Masks at one bit for each weight, and codes at a few, lowest bit first."""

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


def pack_codes(codes: Tensor, width: int) -> Tensor:
    """`width` bits for each of some bytes, with no gaps. Every eight of them fill `width` bytes."""
    groups = torch.nn.functional.pad(codes.flatten(), (0, -codes.numel() % 8)).view(-1, 8)
    packed = groups.new_zeros(len(groups), width)
    for place in range(8):
        byte, shift = divmod(place * width, 8)
        packed[:, byte] |= groups[:, place] << shift
        if shift + width > 8:
            packed[:, byte + 1] |= groups[:, place] >> (8 - shift)
    return packed.flatten()


def unpack_codes(packed: Tensor, width: int, start: int, count: int) -> Tensor:
    """`count` codes, from the one numbered `start` on."""
    groups = packed[start // 8 * width : packed_bytes(start + count, width)].view(-1, width)
    codes = groups.new_empty(len(groups), 8)
    for place in range(8):
        byte, shift = divmod(place * width, 8)
        codes[:, place] = groups[:, byte] >> shift
        if shift + width > 8:
            codes[:, place] |= groups[:, byte + 1] << (8 - shift)
    return codes.flatten()[start % 8 : start % 8 + count] & (2**width - 1)


def packed_bytes(count: int, width: int) -> int:
    return (count + 7) // 8 * width


def count_bits(packed: Tensor) -> int:
    return sum(count * byte.bit_count() for byte, count in enumerate(packed.bincount().tolist()))


def spread(values: Tensor, places: Tensor) -> Tensor:
    """`values` at the True `places` in order, and zeros elsewhere. Looking up is quicker than masked indexing."""
    flat = places.flatten()
    slots = flat.cumsum(0, dtype=torch.int32 if len(flat) < 2**31 else torch.int64).mul_(flat)
    return torch.cat([values.new_zeros(1), values]).index_select(0, slots).view(places.shape)
