"""A matrix as its non-zero values, and a bitmask of where they go. Decoding is bound by the bytes that it reads.

With many zeros, the mask's own zero bytes are left out in the same way, under a mask of the mask.
"""

import math

import torch
from torch import Tensor

from hf_ladder.utils.bits import pack, spread, unpack
from hf_ladder.utils.tensor_store import Tensors

#: Each row of a mask is padded to whole 64-bit words.
WORD = 64
#: The kernels read whole vectors, so they may look this far past the last value.
SLACK_BYTES = 64
#: The mask of the mask costs time, so it is used only where it saves this share of a matrix's bytes.
_WORTHWHILE_SAVING = 0.08


def compress(matrix: Tensor) -> Tensors:
    """The smallest layout. `values` alone is the dense matrix; with `outer` the mask is compressed too."""
    values, starts, mask = _squeeze(matrix)
    plain = {"values": values, "starts": starts, "mask": mask}
    inner, inner_starts, outer = _squeeze(mask)
    nested = plain | {"mask": inner, "mask_starts": inner_starts, "outer": outer}
    best = nested if _bytes(nested) < (1 - _WORTHWHILE_SAVING) * _bytes(plain) else plain
    return best if _bytes(best) < matrix.nbytes else {"values": matrix.contiguous()}


def compressed_bytes(kept: Tensor, item_size: int) -> int:
    """What `compress` would give for a matrix with this mask, without building it."""
    rows, columns = kept.shape
    starts, mask = 8 * (rows + 1), pack(torch.nn.functional.pad(kept, (0, -columns % WORD)))
    values = int(kept.count_nonzero()) * item_size + SLACK_BYTES + starts
    plain = values + mask.numel()
    nested = values + int(mask.count_nonzero()) + SLACK_BYTES + starts + rows * padded(padded(columns) // 8) // 8
    return min(nested if nested < (1 - _WORTHWHILE_SAVING) * plain else plain, kept.numel() * item_size)


def decompress(parts: Tensors, rows: range, columns: int) -> Tensor:
    """Some rows of the matrix, by torch's own operations, on any device."""
    chosen = slice(rows.start, rows.stop)
    if "mask" not in parts:
        return parts["values"][chosen]
    if "outer" in parts:
        mask = _expand(parts["mask"], parts["mask_starts"], parts["outer"][chosen], rows, padded(columns) // 8)
    else:
        mask = parts["mask"][chosen]
    return _expand(parts["values"], parts["starts"], mask, rows, columns)


def padded(columns: int) -> int:
    return math.ceil(columns / WORD) * WORD


def _squeeze(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The non-zero entries, where each row's begin, and a packed mask."""
    kept = matrix != 0
    values = torch.cat([matrix.masked_select(kept), matrix.new_zeros(SLACK_BYTES // matrix.element_size())])
    starts = torch.nn.functional.pad(kept.count_nonzero(1).cumsum(0), (1, 0))
    mask = pack(torch.nn.functional.pad(kept, (0, -matrix.shape[1] % WORD)))
    return values, starts, mask.view(len(matrix), -1)


def _expand(values: Tensor, starts: Tensor, mask: Tensor, rows: range, columns: int) -> Tensor:
    if len(rows) < len(starts) - 1:  # for the whole matrix, a GPU need not be waited for
        values = values[starts[rows.start] : starts[rows.stop]]
    return spread(values, unpack(mask.flatten(), (len(rows), padded(columns)))[:, :columns])


def _bytes(parts: Tensors) -> int:
    return sum(part.nbytes for part in parts.values())
