"""The Triton kernel. One program decodes a few rows, one after another, in any of the layouts.

A thread takes the same *run* of neighbouring columns in every row, so it reads its inputs only once. When a running sum
over the row has told it where its survivors begin, it walks through them by itself.
"""

import triton
import triton.language as tl
from triton.language import tensor as Value

EXACT_AT_ONCE = tl.constexpr(32)


@triton.jit
def _ones_in(bits: Value) -> Value:
    """Count set bits, in a form that compiles to one instruction. Triton's own popc has no interpreter."""
    word = bits.to(tl.uint32)
    pairs = word - (word >> 1 & 0x55555555)
    fours = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    return (((fours + (fours >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _ones_before(bits: Value) -> Value:
    counts = _ones_in(bits)
    return tl.cumsum(counts, 0) - counts


@triton.jit
def _mask_runs(
    mask: Value,
    outer: Value,
    mask_starts: Value,
    row: Value,
    first_byte: Value,
    row_bytes: int,
    run_bytes: tl.constexpr,
) -> Value:
    """Each run's bits of a row's mask. They are 0 past its end."""
    is_inside = first_byte < row_bytes
    if outer is None:
        word: tl.constexpr = tl.uint8 if run_bytes == 1 else tl.uint16 if run_bytes == 2 else tl.uint32
        bits = tl.load((mask + row * row_bytes + first_byte).to(tl.pointer_type(word)), is_inside, 0).to(tl.int32)
    else:
        held = tl.load(outer + row * ((row_bytes + 63) // 64 * 8) + (first_byte >> 3), is_inside, 0).to(tl.int32)
        held = held >> (first_byte & 7) & ((1 << run_bytes) - 1)
        bits, place = tl.zeros_like(held), mask + tl.load(mask_starts + row) + _ones_before(held)
        for byte in tl.static_range(run_bytes):
            bits |= tl.load(place, (held >> byte & 1) != 0, 0).to(tl.int32) << 8 * byte
            place += held >> byte & 1
    return bits


@triton.jit
def _side_by_side(eight: tl.tuple) -> Value:
    """As one tensor with a last axis of eight."""
    even = tl.join(tl.join(eight[0], eight[4]), tl.join(eight[2], eight[6]))
    odd = tl.join(tl.join(eight[1], eight[5]), tl.join(eight[3], eight[7]))
    return tl.reshape(tl.join(even, odd), (eight[0].shape[0], 8))


@triton.jit
def _eight_values(values: Value, rank: Value, bits: Value) -> Value:
    found: tl.tuple = ()
    for place in tl.static_range(8):
        kept = (bits >> place & 1) != 0
        found += (tl.load(values + rank, kept, 0).to(tl.float32),)
        rank = tl.where(kept, rank + 1, rank)
    return _side_by_side(found)


@triton.jit
def _eight_levels(
    words: Value, first_bit: Value, bits: Value, levels: Value, table: Value, width: tl.constexpr
) -> Value:
    """`table` holds the first eight of the `levels`."""
    found: tl.tuple = ()
    for place in tl.static_range(8):
        if place == 0 or (place == 4 and width > 4):  # 32 bits hold eight narrow codes, or four wide ones
            bit = first_bit + width * _ones_in(bits & ((1 << place) - 1))
            low, high = tl.load(words + (bit >> 5)), tl.load(words + (bit >> 5) + 1)
            codes = ((high.to(tl.uint64) << 32 | low.to(tl.uint64)) >> (bit & 31).to(tl.uint64)).to(tl.uint32)
        kept, code = (bits >> place & 1) != 0, codes & ((1 << width) - 1)
        level = (table >> (8 * code).to(tl.int64)).to(tl.int8) if width <= 3 else tl.load(levels + code)
        found += (tl.where(kept, level.to(tl.float32), 0),)
        codes = tl.where(kept, codes >> width, codes)
    return _side_by_side(found)


@triton.jit(do_not_specialize=["start", "stop"], do_not_specialize_on_alignment=["mask", "outer"])
def decode_rows(
    inputs: Value,
    outputs: Value,
    start: Value,
    stop: Value,
    survivors: Value,
    starts: Value,
    mask: Value,
    outer: Value,
    mask_starts: Value,
    levels: Value,
    row_scales: Value,
    column_scales: Value,
    exact_places: Value,
    exact_values: Value,
    exact_starts: Value,
    height: tl.constexpr,
    columns: tl.constexpr,
    width: tl.constexpr,
    sequences_at_once: tl.constexpr,
    runs: tl.constexpr,
    run_bytes: tl.constexpr,
) -> None:
    """Write the products of the rows from `start` to `stop` with each token. With no `inputs`, write those rows.

    A part that the layout lacks is None. `survivors` are codes of `width` bits, or values if that is 0, and `starts`
    has the number of each row's first. An expert has `height` rows. The first index of a program is its rows', and
    the second its token's. A run has as many columns as `run_bytes` of the mask have bits.
    """
    padded: tl.constexpr = (columns + 63) // 64 * 64
    block, token = start // sequences_at_once + tl.program_id(0), tl.program_id(1)
    numbers = block * sequences_at_once + tl.arange(0, sequences_at_once)
    first_byte = tl.arange(0, runs) * run_bytes
    first_columns = 8 * first_byte[:, None] + tl.arange(0, 8)[None, :]
    if width != 0:
        table = tl.load(levels.to(tl.pointer_type(tl.int64)))
        column_scales += (start // height).to(tl.int64) * columns

    # What the weights are multiplied by, for each eight columns of a run.
    factors: tl.tuple = ()
    for byte in tl.static_range(run_bytes):
        column, factor = first_columns + 8 * byte, tl.full(first_columns.shape, 1, tl.float32)
        if width != 0:
            factor *= tl.load(column_scales + column, column < columns, 0).to(tl.float32)
        if inputs is not None:
            factor *= tl.load(inputs + token * columns + column, column < columns, 0).to(tl.float32)
        factors += (factor,)

    # With eight sums in each thread, Triton 3.9 makes the loop for narrow codes shorter, but not for wide ones.
    has_eight_sums: tl.constexpr = width != 0 and width <= 3
    results = tl.zeros((sequences_at_once,), tl.float32)
    for number in range(
        tl.maximum(start, block * sequences_at_once), tl.minimum(stop, (block + 1) * sequences_at_once)
    ):
        row = tl.cast(number, tl.int64)
        # Survivors are numbered from their row's first, so that 32 bits will do.
        if mask is None:
            first, bits = row * ((columns + 7) // 8 * 8), tl.full((runs,), -1, tl.int32)
            rank = tl.minimum(8 * first_byte, columns)
        else:
            bits = _mask_runs(mask, outer, mask_starts, row, first_byte, padded // 8, run_bytes)
            first, rank = tl.load(starts + row), _ones_before(bits)
        row_scale = tl.load(row_scales + row).to(tl.float32) if width != 0 else 1.0
        sums = tl.zeros((runs, 8 if has_eight_sums else 1), tl.float32)
        for byte in tl.static_range(run_bytes):
            if width == 0:
                weights = _eight_values(survivors + first, rank, bits >> 8 * byte)
            else:
                words = survivors.to(tl.pointer_type(tl.uint32)) + (first * width >> 5)
                first_bit = (first * width & 31).to(tl.int32) + rank * width
                weights = _eight_levels(words, first_bit, bits >> 8 * byte, levels, table, width)
            rank += _ones_in(bits >> 8 * byte & 255)
            if inputs is None:
                column = first_columns + 8 * byte
                tl.store(
                    outputs + (row - start) * padded + column, weights * row_scale * factors[byte], column < padded
                )
            elif has_eight_sums:
                sums += weights * factors[byte]
            else:
                sums += tl.sum(weights * factors[byte], 1, keep_dims=True)
        results = tl.where(numbers == number, row_scale * tl.sum(tl.sum(sums, 1), 0), results)

    if exact_places is not None:
        tl.debug_barrier()  # an exact weight must be written after the level in its place
        reached, last = tl.load(exact_starts + block), tl.load(exact_starts + block + 1)
        while reached < last:
            exact = reached + tl.arange(0, EXACT_AT_ONCE)
            place = tl.load(exact_places + exact, exact < last, 0).to(tl.int64)
            its_row, its_column = place // columns, place % columns
            is_exact = (exact < last) & (its_row >= start) & (its_row < stop)
            value = tl.load(exact_values + exact, is_exact, 0).to(tl.float32)
            if inputs is None:
                tl.store(outputs + (its_row - start) * padded + its_column, value, is_exact)
            else:
                counted = tl.load(levels + (1 << width - 1)).to(tl.float32)
                counted *= tl.load(row_scales + its_row, is_exact, 0).to(tl.float32)
                counted *= tl.load(column_scales + its_column, is_exact, 0).to(tl.float32)
                change = (value - counted) * tl.load(inputs + token * columns + its_column, is_exact, 0).to(tl.float32)
                results += tl.sum(tl.where(numbers[:, None] == its_row[None, :], change[None, :], 0), 1)
            reached += EXACT_AT_ONCE
    if inputs is not None:
        tl.store(outputs + token * (stop - start) + numbers - start, results, (numbers >= start) & (numbers < stop))
