"""A matrix as its non-zero values, and a bitmask of where they go. Decoding is bound by the bytes that it reads.

With many zeros, the mask's own zero bytes are left out in the same way, under a mask of the mask.
"""

import math

import torch
from torch import Tensor

from hf_ladder.runtime.layout import Layout
from hf_ladder.utils.bits import count_nonzero, ones_before, pack, picked, spread, unpack
from hf_ladder.utils.tensor_store import Tensors

#: Each row of a mask is padded to whole 64-bit words.
WORD = 64
#: The kernels read whole vectors, so they may look this far past the last value.
SLACK_BYTES = 64
#: The mask of the mask costs time, so it is used only where it saves this share of a matrix's bytes.
_WORTHWHILE_SAVING = 0.08


def compress(values: Tensor, mask: Tensor, rows: int, columns: int) -> Tensors:
    """The parts of the smallest layout for some survivors and their packed mask."""
    held_mask = mask_by_rows(mask, rows, columns)
    plain = {"values": with_slack(values), "starts": _row_starts(mask, rows, columns), "mask": held_mask}
    layout, _ = _best_layout(held_mask, columns, len(values), values.element_size())
    if layout is Layout.DENSE:
        return {"values": decompress(Layout.BITMASK, plain, range(rows), columns)}
    if layout is Layout.BITMASK:
        return plain
    is_used = held_mask != 0
    outer = pack(is_used)
    return plain | {
        "mask": with_slack(picked(held_mask, is_used)),
        "mask_starts": _row_starts(outer, *is_used.shape),
        "outer": mask_by_rows(outer, *is_used.shape),
    }


def mask_by_rows(mask: Tensor, rows: int, columns: int) -> Tensor:
    """A copy of a packed mask, with each row padded to whole words."""
    if columns % 8:
        mask = pack(torch.nn.functional.pad(unpack(mask, (rows, columns)), (0, -columns % 8)))
    held = mask.new_zeros(rows, padded(columns) // 8)
    held[:, : len(mask) // rows] = mask.view(rows, -1)
    return held


def compressed_bytes(kept: Tensor, item_size: int) -> int:
    """The bytes that `compress` would give for a matrix with this mask, without building it."""
    rows, columns = kept.shape
    return _best_layout(mask_by_rows(pack(kept), rows, columns), columns, count_nonzero(kept), item_size)[1]


def _best_layout(held_mask: Tensor, columns: int, survivors: int, item_size: int) -> tuple[Layout, int]:
    """The smallest layout, and its bytes."""
    rows, row_bytes = held_mask.shape
    starts = 8 * (rows + 1)
    values = survivors * item_size + SLACK_BYTES + starts
    plain, dense = values + held_mask.numel(), rows * columns * item_size
    nested = values + count_nonzero(held_mask) + SLACK_BYTES + starts + rows * padded(row_bytes) // 8
    layout, size = (
        (Layout.NESTED_BITMASK, nested) if nested < (1 - _WORTHWHILE_SAVING) * plain else (Layout.BITMASK, plain)
    )
    return (Layout.DENSE, dense) if size >= dense else (layout, size)


def decompress(layout: Layout, parts: Tensors, rows: range, columns: int) -> Tensor:
    """Some rows of the matrix, by torch's own operations, on any device."""
    chosen = slice(rows.start, rows.stop)
    if layout is Layout.DENSE:
        return parts["values"][chosen]
    if layout is Layout.NESTED_BITMASK:
        mask = _expand(parts["mask"], parts["mask_starts"], parts["outer"][chosen], rows, padded(columns) // 8)
    else:
        mask = parts["mask"][chosen]
    return _expand(parts["values"], parts["starts"], mask, rows, columns)


def padded(columns: int) -> int:
    return math.ceil(columns / WORD) * WORD


def _row_starts(mask: Tensor, rows: int, columns: int) -> Tensor:
    return ones_before(mask, torch.arange(rows + 1, device=mask.device) * columns)


def with_slack(values: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(SLACK_BYTES // values.element_size())])


def _expand(values: Tensor, starts: Tensor, mask: Tensor, rows: range, columns: int) -> Tensor:
    if len(rows) < len(starts) - 1:  # for the whole matrix, a GPU need not be waited for
        values = values[starts[rows.start] : starts[rows.stop]]
    return spread(values, unpack(mask.flatten(), (len(rows), padded(columns)))[:, :columns])
