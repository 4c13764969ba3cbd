"""The Triton kernel. One program decodes a block of rows, a strip of columns at a time, in any of the layouts."""

import triton
import triton.language as tl
from triton.language import tensor as Value

from hf_ladder.runtime.codes import ROWS_PER_START

ROWS, STRIP, EXACT_AT_ONCE = tl.constexpr(ROWS_PER_START), tl.constexpr(256), tl.constexpr(64)


@triton.jit
def _ones_in(byte: Value) -> Value:
    pairs = byte - (byte >> 1 & 0x55)
    fours = (pairs & 0x33) + (pairs >> 2 & 0x33)
    return (fours + (fours >> 4)) & 15


@triton.jit
def _ranks(mask: Value, cursor: Value) -> tuple[Value, Value, Value]:
    """For each bit of some rows' mask bytes: if it is set, and its survivor's number. And the cursors after them."""
    counts, bits = _ones_in(mask), tl.arange(0, 8)[None, None, :]
    before = cursor[:, None] + tl.cumsum(counts, 1) - counts
    kept = (mask[:, :, None] >> bits & 1) != 0
    ranks = before[:, :, None] + _ones_in(mask[:, :, None] & ((1 << bits) - 1))
    places: tl.constexpr = 8 * mask.shape[1]
    return tl.reshape(kept, (ROWS, places)), tl.reshape(ranks, (ROWS, places)), cursor + tl.sum(counts, 1)


@triton.jit
def _mask_bytes(mask: Value, row: Value, is_there: Value, row_bytes: Value, first: Value, count: tl.constexpr) -> Value:
    byte = first + tl.arange(0, count)[None, :]
    return tl.load(mask + row[:, None] * row_bytes + byte, is_there[:, None] & (byte < row_bytes), 0).to(tl.int32)


@triton.jit(do_not_specialize=["start", "stop"])
def decode_rows(
    inputs: Value,
    outputs: Value,
    survivors: Value,
    mask: Value,
    starts: Value,
    outer: Value,
    mask_starts: Value,
    levels: Value,
    row_scales: Value,
    column_scales: Value,
    exact_places: Value,
    exact_values: Value,
    exact_starts: Value,
    start: Value,
    stop: Value,
    columns: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Write the products of the rows from `start` to `stop` with each token. With no `inputs`, write those rows.

    A part that the layout lacks is None. `survivors` are codes of `width` bits, or values if that is 0. The first
    index of a program is its block's, and the second its token's.
    """
    block, token = start // ROWS + tl.program_id(0), tl.program_id(1)
    top = block.to(tl.int64) * ROWS
    row = top + tl.arange(0, ROWS)
    is_there = row < stop
    is_wanted = is_there & (row >= start)
    mask_bytes: tl.constexpr = (columns + 63) // 64 * 8
    padded: tl.constexpr = 8 * mask_bytes

    # Survivors are numbered from the block's first, so that 32 bits will do.
    if width == 0:
        survivors += tl.load(starts + top)
        cursor = (tl.load(starts + row, is_there, 0) - tl.load(starts + top)).to(tl.int32)
    elif mask is None:
        survivors += top * ((columns + 7) // 8 * width)
        cursor = tl.arange(0, ROWS) * ((columns + 7) // 8 * 8)
    else:
        counts = tl.zeros((ROWS,), tl.int32)
        for first in range(0, mask_bytes, STRIP):
            counts += tl.sum(_ones_in(_mask_bytes(mask, row, is_there, mask_bytes, first, STRIP)), 1)
        survivors += tl.load(starts + block) // 8 * width
        cursor = (tl.load(starts + block) % 8).to(tl.int32) + tl.cumsum(counts, 0) - counts
    if outer is not None:
        mask += tl.load(mask_starts + top)
        mask_cursor = (tl.load(mask_starts + row, is_there, 0) - tl.load(mask_starts + top)).to(tl.int32)
    if width != 0:
        row_scale = tl.load(row_scales + row, is_there, 0).to(tl.float32)

    sums = tl.zeros((ROWS, STRIP), tl.float32)
    for first in range(0, padded, STRIP):
        column = first + tl.arange(0, STRIP)
        is_inside = column < columns
        if mask is None:
            kept, ranks = is_there[:, None] & is_inside[None, :], cursor[:, None] + column[None, :]
        else:
            if outer is None:
                bits = _mask_bytes(mask, row, is_there, mask_bytes, first // 8, STRIP // 8)
            else:
                outer_bits = _mask_bytes(outer, row, is_there, (mask_bytes + 63) // 64 * 8, first // 64, STRIP // 64)
                is_held, held_ranks, mask_cursor = _ranks(outer_bits, mask_cursor)
                bits = tl.load(mask + held_ranks, is_held, 0).to(tl.int32)
            kept, ranks, cursor = _ranks(bits, cursor)
        if width == 0:
            weights = tl.load(survivors + ranks, kept, 0).to(tl.float32)
        else:
            byte = survivors + (ranks * width >> 3)
            pair = tl.load(byte, kept, 0).to(tl.int32) | tl.load(byte + 1, kept, 0).to(tl.int32) << 8
            weights = tl.load(levels + (pair >> (ranks * width & 7) & ((1 << width) - 1)), kept, 0).to(tl.float32)
            weights *= row_scale[:, None] * tl.load(column_scales + column, is_inside, 0).to(tl.float32)[None, :]
        if inputs is None:
            places = outputs + (row - start)[:, None] * padded + column[None, :]
            tl.store(places, weights, is_wanted[:, None] & (column < padded)[None, :])
        else:
            sums += weights * tl.load(inputs + token * columns + column, is_inside, 0).to(tl.float32)[None, :]
    results = tl.sum(sums, 1)

    if exact_places is not None:
        tl.debug_barrier()  # an exact weight must be written after the level in its place
        reached, last = tl.load(exact_starts + block), tl.load(exact_starts + block + 1)
        while reached < last:
            number = reached + tl.arange(0, EXACT_AT_ONCE)
            place = tl.load(exact_places + number, number < last, 0).to(tl.int64)
            its_row, its_column = place // columns, place % columns
            is_exact = (number < last) & (its_row >= start) & (its_row < stop)
            value = tl.load(exact_values + number, is_exact, 0).to(tl.float32)
            if inputs is None:
                tl.store(outputs + (its_row - start) * padded + its_column, value, is_exact)
            else:
                counted = tl.load(levels + (1 << width - 1)).to(tl.float32)
                counted *= tl.load(row_scales + its_row, is_exact, 0).to(tl.float32)
                counted *= tl.load(column_scales + its_column, is_exact, 0).to(tl.float32)
                change = (value - counted) * tl.load(inputs + token * columns + its_column, is_exact, 0).to(tl.float32)
                results += tl.sum(tl.where(row[:, None] == its_row[None, :], change[None, :], 0), 1)
            reached += EXACT_AT_ONCE
    if inputs is not None:
        tl.store(outputs + token * (stop - start) + row - start, results, is_wanted)
