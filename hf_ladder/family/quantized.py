"""A matrix whose survivors take a few bits each."""

from dataclasses import dataclass
from typing import Self, TypedDict

import torch
from torch import Tensor

from hf_ladder.utils.bits import count_nonzero, pack_codes, picked, pieces, spread, unpack_codes
from hf_ladder.utils.tensor_store import as_tensors

#: A level times two such scales is exact in float32, so a rung has the same values on every device.
SCALE_DTYPE = torch.bfloat16


class PackedCodes(TypedDict):
    """A `Quantized` without its mask, as files hold it. `codes` has only the survivors', packed."""

    codes: Tensor
    levels: Tensor
    row_scales: Tensor
    column_scales: Tensor
    exact_places: Tensor
    exact_values: Tensor


PARTS = tuple(PackedCodes.__annotations__)


@dataclass(frozen=True)
class Quantized:
    """A survivor is levels[code] × its row's scale × its column's scale, unless it is among the few exact ones.

    The shape is (experts, rows, columns). A plain matrix is a stack of one.
    """

    mask: Tensor
    #: One byte for each place, and 0 where it is masked.
    codes: Tensor
    #: 2^width int8 numbers, so that a kernel can use integer products. If the first is 0, no survivor has that code,
    #: and the matrix can be held without its mask.
    levels: Tensor
    row_scales: Tensor
    column_scales: Tensor
    #: Flat positions, in rising order.
    exact_places: Tensor
    #: In the model's dtype.
    exact_values: Tensor

    @property
    def width(self) -> int:
        return width_of(self.levels)

    @property
    def needs_mask(self) -> bool:
        return bool(self.levels[0] != 0 and not self.mask.all())

    def weights(self) -> Tensor:
        """The values that the codes stand for, in float32."""
        levels, weights = self.levels.float(), self.codes.new_empty(self.codes.shape, dtype=torch.float32)
        for piece, codes, mask in zip(pieces(weights), pieces(self.codes), pieces(self.mask), strict=True):
            torch.index_select(levels, 0, codes.flatten().int(), out=piece.view(-1))
            piece.masked_fill_(~mask, 0)
        weights.mul_(self.row_scales[:, :, None]).mul_(self.column_scales[:, None, :])
        weights.view(-1)[self.exact_places.long()] = self.exact_values.float()
        return weights

    def transposed(self) -> Self:
        experts, rows, columns = torch.unravel_index(self.exact_places.long(), self.codes.shape)
        _, row_count, column_count = self.codes.shape
        places, order = ((experts * column_count + columns) * row_count + rows).sort()
        return type(self)(
            mask=self.mask.mT.contiguous(),
            codes=self.codes.mT.contiguous(),
            levels=self.levels,
            row_scales=self.column_scales,
            column_scales=self.row_scales,
            exact_places=places.to(self.exact_places.dtype),
            exact_values=self.exact_values[order],
        )

    def packed(self) -> PackedCodes:
        return PackedCodes(
            codes=pack_codes(picked(self.codes, self.mask), self.width),
            levels=self.levels,
            row_scales=self.row_scales,
            column_scales=self.column_scales,
            exact_places=self.exact_places,
            exact_values=self.exact_values,
        )

    @classmethod
    def unpacked(cls, packed: PackedCodes, mask: Tensor) -> Self:
        """Unpack on the device of `mask`, which may have any shape with the right number of places."""
        parts = {name: as_tensors(packed)[name].to(mask.device) for name in PARTS}
        mask = mask.reshape(*parts["row_scales"].shape, -1)
        codes = unpack_codes(parts.pop("codes"), width_of(parts["levels"]), 0, count_nonzero(mask))
        return cls(mask, spread(codes, mask), **parts)


def width_of(levels: Tensor) -> int:
    """The bits of a code that picks among these levels."""
    return len(levels).bit_length() - 1


def place_dtype(places: int) -> torch.dtype:
    return torch.int32 if places <= 2**31 else torch.int64
