"""Masks at one bit for each weight, and codes at a few, lowest bit first."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Selecting, counting and running sums take this many elements at a time. They make a hidden int64 for each element,
#: or one for each of its axes, and on CUDA a running sum over 2³⁰ elements reads past its end.
ELEMENTS_AT_ONCE = 1 << 25


def pack(mask: Tensor) -> Tensor:
    bits = torch.nn.functional.pad(mask.reshape(-1).view(torch.uint8), (0, -mask.numel() % 8)).view(-1, 8)
    packed = bits[:, 0].clone()
    for place in range(1, 8):
        packed.add_(bits[:, place], alpha=1 << place)
    return packed


def unpack(packed: Tensor, shape: Sequence[int]) -> Tensor:
    # Looking up eight booleans as one 64-bit word is far quicker than shifting every bit out.
    words = _unpacked_bytes(packed.device).index_select(0, packed.int())
    return words.view(torch.bool)[: math.prod(shape)].view(*shape)


@cache
def _unpacked_bytes(device: torch.device) -> Tensor:
    byte_values = torch.arange(256, device=device)
    return (byte_values[:, None] >> torch.arange(8, device=device) & 1).bool().view(torch.int64).flatten()


def pack_codes(codes: Tensor, width: int) -> Tensor:
    """Pack codes at `width` bits each, with no gaps. Every eight of them fill `width` bytes."""
    groups = torch.nn.functional.pad(codes.flatten(), (0, -codes.numel() % 8)).view(-1, 8)
    packed = groups.new_zeros(len(groups), width)
    for place in range(8):
        byte, shift = divmod(place * width, 8)
        packed[:, byte] |= groups[:, place] << shift
        if shift + width > 8:
            packed[:, byte + 1] |= groups[:, place] >> (8 - shift)
    return packed.flatten()


def unpack_codes(packed: Tensor, width: int, start: int, count: int) -> Tensor:
    """Unpack `count` codes, from the one numbered `start` on."""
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


def set_codes(packed: Tensor, width: int, numbers: Tensor, code: int) -> None:
    """Give the numbered codes one value, in place."""
    for place in range(width):
        bits = numbers * width + place
        change = ((code >> place & 1) - (packed[bits >> 3].long() >> (bits & 7) & 1)) << (bits & 7)
        packed.index_add_(0, bits >> 3, change.to(torch.uint8))  # several may fall in one byte


def all_ones(count: int, device: torch.device) -> Tensor:
    packed = torch.full(((count + 7) // 8,), 255, dtype=torch.uint8, device=device)
    packed[-1:] >>= -count % 8
    return packed


def count_bits(packed: Tensor) -> int:
    return sum(count * byte.bit_count() for byte, count in enumerate(packed.bincount().tolist()))


def ones_before(packed: Tensor, places: Tensor) -> Tensor:
    """How many bits are set before each of the `places`, which go up to the number of bits."""
    words = torch.cat([packed, packed.new_zeros(8 - len(packed) % 8)]).view(-1, 8)
    # Multiplying adds a word's eight counts up in its highest byte.
    counts = (_ones_in(words).view(torch.int64).flatten() * 0x0101010101010101) >> 56
    below = (1 << (places & 63)) - 1
    rest = words.view(torch.int64).flatten()[places >> 6] & below
    return counts.cumsum(0).sub_(counts)[places >> 6] + _ones_in(rest[:, None].view(torch.uint8)).sum(1)


def deposit(bits: Tensor, places: Tensor) -> Tensor:
    """Put `bits` at the set `places` in order, as PDEP does. Both stay packed, so it is quicker than `spread`."""
    counts = _ones_in(places).to(_count_dtype(8 * len(places)))
    first = _joined([sums for _, sums in _running_sums(counts, counts.dtype)]).sub_(counts)
    wide = torch.cat([bits, bits.new_zeros(2)]).int()
    pairs = wide[:-1].add(wide[1:], alpha=256)
    taken = pairs.index_select(0, first >> 3).bitwise_right_shift_(first.bitwise_and_(7)).bitwise_and_(255)
    return _deposits().to(places.device).index_select(0, taken.add_(places, alpha=256))


@cache
def _deposits() -> Tensor:
    """The table of `deposit`'s result for each byte of places and each byte of bits."""
    byte = torch.arange(256, device="cpu")
    places = byte[:, None] >> torch.arange(8, device="cpu") & 1
    taken = byte[:, None] >> (places.cumsum(1) - places)[:, None] & 1
    return pack((taken * places[:, None]).bool())


def _ones_in(packed: Tensor) -> Tensor:
    """Count each byte's set bits: in pairs, then in fours, then whole."""
    pairs = packed - (packed >> 1).bitwise_and_(0x55)
    fours = (pairs >> 2).bitwise_and_(0x33).add_(pairs.bitwise_and_(0x33))
    return (fours >> 4).add_(fours).bitwise_and_(15)


def _count_dtype(most: int) -> torch.dtype:
    return torch.int32 if most < 2**31 else torch.int64


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views of a bounded size that cover a tensor in order. Tensors of one shape are cut alike."""
    if tensor.numel() <= ELEMENTS_AT_ONCE:
        yield tensor
    elif rows := ELEMENTS_AT_ONCE // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from pieces(row)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _running_sums(counts: Tensor, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece flattened, with the sum of all the `counts` up to and including each of its own."""
    reached = None
    for piece in map(torch.flatten, pieces(counts)):
        sums = piece.cumsum(0, dtype=dtype)
        if reached is not None:
            sums += reached
        reached = sums[-1:].clone()
        yield piece, sums


def count_nonzero(tensor: Tensor) -> int:
    return sum(int(piece.count_nonzero()) for piece in pieces(tensor))


def spread(values: Tensor, places: Tensor) -> Tensor:
    """`values` at the True `places` in order, and zeros elsewhere. Looking up is quicker than masked indexing."""
    table = torch.cat([values.new_zeros(1), values])
    slots = (sums.mul_(piece) for piece, sums in _running_sums(places, _count_dtype(places.numel())))
    return _joined([table.index_select(0, each) for each in slots]).view(places.shape)


def put(flat: Tensor, places: Tensor, values: Tensor) -> None:
    """Write `values` at the True `places` of a flat tensor, and leave the rest as it is."""
    for piece, its_places in zip(pieces(flat), pieces(places), strict=True):
        numbers = its_places.nonzero()[:, 0]
        piece.index_copy_(0, numbers, values[: len(numbers)])
        values = values[len(numbers) :]


def picked(tensor: Tensor, places: Tensor) -> Tensor:
    """The reverse of `spread`: the values at the True `places`, which have the tensor's shape."""
    return _joined([_picked(*pair) for pair in zip(pieces(tensor.detach()), pieces(places), strict=True)])


def _picked(tensor: Tensor, places: Tensor) -> Tensor:
    if not tensor.is_cpu:
        return tensor.flatten().masked_select(places.flatten())
    # numpy takes a tenth of torch's time. It has no bfloat16, so it is given the bits.
    bits = tensor.view(_INTEGERS[tensor.element_size()]).numpy()
    values = bits.compress(places.flatten().numpy())
    # An empty array has a stride of 0, and could not be viewed as bytes.
    return torch.from_numpy(values).view(tensor.dtype) if len(values) else tensor.new_empty(0)


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's bytes, for a checksum or a file. A contiguous tensor on the CPU is not copied."""
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
