"""A quantized matrix as the sparse runtime holds it: the codes back to back, row after row, with or without a mask.

A row's product is its scale times the sum of levels × inputs, once the inputs have been multiplied by the column
scales. So a kernel need only unpack codes, look up int8 levels, and add a correction for each exact weight.
"""

import math

import torch
from torch import Tensor

from hf_ladder.family.quantized import SCALE_DTYPE, PackedCodes, place_dtype, width_of
from hf_ladder.runtime.bitmask import SLACK_BYTES, mask_by_rows, padded, with_slack
from hf_ladder.runtime.layout import Layout
from hf_ladder.utils.bits import (
    count_nonzero,
    ones_before,
    pack_codes,
    packed_bytes,
    set_codes,
    spread,
    unpack,
    unpack_codes,
)
from hf_ladder.utils.tensor_store import Tensors, as_tensors

#: With a mask, the start of the codes is kept for one row in so many. One for each would add a tenth of a bit to
#: every weight of a matrix with few columns.
ROWS_PER_START = 16


def compress_codes(stored: PackedCodes, mask: Tensor) -> Tensors:
    """The parts that hold (experts, outputs, inputs) as one tall matrix, on the device of its packed `mask`."""
    # Copies, since a kernel reads them by address, and a view would keep a whole file in memory.
    small = {name: part for name, part in as_tensors(stored).items() if name != "codes"}
    parts = {name: part.to(mask.device, copy=True).contiguous() for name, part in small.items()}
    rows, columns, width = parts["row_scales"].numel(), parts["column_scales"].shape[1], width_of(parts["levels"])
    blocks = torch.arange(0, rows, ROWS_PER_START, device=mask.device) * columns
    wanted = blocks, parts["exact_places"].long(), blocks.new_tensor([rows * columns])
    starts, exact, survivors = ones_before(mask, torch.cat(wanted)).split([len(each) for each in wanted])
    codes = with_slack(stored["codes"].to(mask.device))
    # A kernel then knows the level that it has added at an exact place, without looking for that place's code.
    set_codes(codes, width, exact, exact_code(width))
    has_zeros = int(survivors) < rows * columns
    if has_zeros and parts["levels"][0] != 0:
        return parts | {"mask": mask_by_rows(mask, rows, columns), "starts": starts.clone(), "codes": codes}
    if has_zeros or columns % 8:
        everywhere = spread(unpack_codes(codes, width, 0, int(survivors)), unpack(mask, (rows, columns)))
        codes = with_slack(pack_codes(torch.nn.functional.pad(everywhere, (0, -columns % 8)), width))
    return parts | {"codes": codes}


def exact_code(width: int) -> int:
    return 2 ** (width - 1)


def code_bytes(shape: tuple[int, int, int], survivors: int, width: int, has_mask: bool) -> int:
    """The bytes that `compress_codes` gives, without the exact weights."""
    experts, outputs, inputs = shape
    rows = experts * outputs
    fixed = 2**width + SCALE_DTYPE.itemsize * experts * (outputs + inputs) + SLACK_BYTES
    if not has_mask:
        return fixed + rows * packed_bytes(inputs, width)
    return fixed + packed_bytes(survivors, width) + rows * padded(inputs) // 8 + 8 * math.ceil(rows / ROWS_PER_START)


def exact_bytes(size: int, dtype: torch.dtype) -> int:
    """The bytes of each exact weight of a matrix with `size` places."""
    return place_dtype(size).itemsize + dtype.itemsize


def decompress_codes(layout: Layout, parts: Tensors, rows: range) -> Tensor:
    """Some rows of the tall matrix in float32, by torch's own operations, on any device."""
    width, columns = width_of(parts["levels"]), parts["column_scales"].shape[1]
    numbers = torch.arange(rows.start, rows.stop, device=parts["codes"].device)
    if layout is Layout.MASKED_CODES:
        first = rows.start // ROWS_PER_START
        mask = parts["mask"][first * ROWS_PER_START : rows.stop]
        mask = unpack(mask.flatten(), (len(mask), padded(columns)))[:, :columns]
        codes = unpack_codes(parts["codes"], width, int(parts["starts"][first]), count_nonzero(mask))
        weights = _scaled(parts, spread(_levels(parts, codes), mask)[-len(rows) :], numbers)
    else:
        weights = look_up(parts, numbers)
    places = parts["exact_places"].long() - rows.start * columns
    is_here = (places >= 0) & (places < weights.numel())
    weights.view(-1)[places[is_here]] = parts["exact_values"][is_here].float()
    return weights


def look_up(parts: Tensors, numbers: Tensor) -> Tensor:
    """The numbered rows of a matrix that has no mask, without its exact weights."""
    width, columns = width_of(parts["levels"]), parts["column_scales"].shape[1]
    table = parts["codes"][:-SLACK_BYTES].view(-1, packed_bytes(columns, width))
    packed = table.index_select(0, numbers).flatten()
    codes = unpack_codes(packed, width, 0, len(packed) // width * 8).view(len(numbers), table.shape[1] // width * 8)
    return _scaled(parts, _levels(parts, codes[:, :columns]), numbers)


def _levels(parts: Tensors, codes: Tensor) -> Tensor:
    return parts["levels"].index_select(0, codes.flatten().int()).view(codes.shape)


def _scaled(parts: Tensors, levels: Tensor, numbers: Tensor) -> Tensor:
    experts, height = parts["row_scales"].shape
    columns = parts["column_scales"] if experts == 1 else parts["column_scales"][numbers // height]
    return levels.float().contiguous().mul_(parts["row_scales"].flatten()[numbers, None]).mul_(columns)
