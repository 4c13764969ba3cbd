"""Products with a quantized matrix on a CPU, a block of rows at a time.

The inputs are multiplied by the column scales and rounded to int16, so that the products are of integers, and the same
on every processor. Where an outlier makes that rounding too coarse, what it leaves is a second vector.
"""

from typing import NamedTuple

import numba
import numpy
from torch import Tensor

from hf_ladder.runtime.bitmask import SLACK_BYTES, WORD
from hf_ladder.runtime.codes import ROWS_PER_START
from hf_ladder.runtime.kernels.codes_simd import row_dots, row_levels, unpack_levels
from hf_ladder.runtime.kernels.emitter import BFLOAT16, KINDS, pointer
from hf_ladder.runtime.kernels.floats import address_of, aligned_zeros, read_floats, write_floats
from hf_ladder.utils.tensor_store import Tensors

#: With more tokens than this, it is quicker to expand the rows once and take a dense product.
DIRECT_TOKENS = 16
#: Vectors that share one pass over a row.
_GROUP = 4
#: In an input's largest value, which must fit int16 however it is rounded.
_MOST_STEPS = 32766
#: The sum of an input's rounded sizes. With more, a row's product could overflow int32.
_MOST_TOTAL = 1.6e7
#: A typical input must be at least so many steps of the rounding, which then errs by under 0.5% of it.
_LEAST_STEPS = 64


class _Matrix(NamedTuple):
    """Addresses and sizes. `mask` and `starts` are 0 if it has no mask, and `column_scales` are one expert's."""

    codes: int
    code_bytes: int
    levels: int
    level_count: int
    mask: int
    starts: int
    row_scales: int
    column_scales: int
    exact_places: int
    place_size: int
    exact_values: int
    exact_kind: int
    exact_count: int
    rows: int
    columns: int


def describe(parts: Tensors, rows: range) -> tuple[int, ...]:
    """A `_Matrix` for `rows`, which are of one expert. Numba takes a plain tuple far more quickly."""
    codes, levels, places, values = parts["codes"], parts["levels"], parts["exact_places"], parts["exact_values"]
    (experts, height), columns = parts["row_scales"].shape, parts["column_scales"].shape[1]
    return (
        *(codes.data_ptr(), codes.numel() - SLACK_BYTES, levels.data_ptr(), levels.numel()),
        *((parts["mask"].data_ptr(), parts["starts"].data_ptr()) if "mask" in parts else (0, 0)),
        parts["row_scales"].data_ptr(),
        parts["column_scales"].data_ptr() + rows.start // height * columns * 2,
        *(places.data_ptr(), places.element_size(), values.data_ptr(), KINDS[values.dtype], values.numel()),
        *(experts * height, columns),
    )


def multiply(inputs: Tensor, parts: Tensors, rows: range, threads: int) -> Tensor:
    inputs, outputs = inputs.contiguous(), inputs.new_empty(len(inputs), len(rows))
    tensors = KINDS[inputs.dtype], inputs.data_ptr(), outputs.data_ptr(), len(inputs)
    _multiply(describe(parts, rows), *tensors, rows.start, rows.stop, threads)
    return outputs


def expand(tile: Tensor, parts: Tensors, rows: range, threads: int) -> None:
    _expand(describe(parts, rows), KINDS[tile.dtype], tile.data_ptr(), rows.start, rows.stop, threads)


@numba.njit(parallel=True, cache=True, nogil=True)
def _multiply(
    matrix: tuple[int, ...], kind: int, inputs: int, outputs: int, tokens: int, start: int, stop: int, threads: int
) -> None:
    for thread in numba.prange(threads):
        _multiply_share(matrix, kind, inputs, outputs, tokens, start, stop, numpy.int64(thread), threads)


@numba.njit(parallel=True, cache=True, nogil=True)
def _expand(matrix: tuple[int, ...], kind: int, tile: int, start: int, stop: int, threads: int) -> None:
    for thread in numba.prange(threads):
        _expand_share(matrix, kind, tile, start, stop, numpy.int64(thread), threads)


@numba.njit(cache=True)
def _multiply_share(
    fields: tuple[int, ...],
    kind: int,
    inputs: int,
    outputs: int,
    tokens: int,
    start: int,
    stop: int,
    thread: int,
    threads: int,
) -> None:
    matrix = _Matrix(*fields)
    first, last = _share(start, stop, thread, threads)
    if first == last:
        return
    given = read_floats(inputs, kind, 0, tokens * matrix.columns).reshape(tokens, matrix.columns)
    column_scales = read_floats(matrix.column_scales, BFLOAT16, 0, matrix.columns)
    row_scales = read_floats(matrix.row_scales, BFLOAT16, first, last - first)
    vectors, owners, steps = _as_integers(given, column_scales)
    sums = _integer_products(matrix, vectors, len(owners), first, last)
    results = numpy.zeros((tokens, last - first), numpy.float32)
    for vector, token in enumerate(owners):
        for row in range(last - first):
            results[token, row] += numpy.float32(sums[row, vector]) * steps[vector] * row_scales[row]
    rows, columns, values = _exact_weights(matrix, first, last)
    # The products have counted this level in the place of each exact weight.
    level = numpy.float32(_levels(matrix)[matrix.level_count // 2])
    for index, (row, column) in enumerate(zip(rows, columns)):  # noqa: B905
        correction = values[index] - level * row_scales[row] * column_scales[column]
        for token in range(tokens):
            results[token, row] += correction * given[token, column]
    for token in range(tokens):
        write_floats(results[token], outputs, kind, token * (stop - start) + first - start)


@numba.njit(cache=True)
def _integer_products(matrix: _Matrix, vectors: numpy.ndarray, count: int, first: int, last: int) -> numpy.ndarray:
    """Of the rows from `first` to `last` with the first `count` vectors, as (rows, vectors)."""
    words, top = _words(matrix), first - first % ROWS_PER_START
    group = _GROUP if count > 2 else 1
    sums = numpy.empty((last - top, (count + group - 1) // group * group), numpy.int32)
    # Touching an array inside the loops would count its references, which takes as long as a short row.
    first_vector, vector_bytes = address_of(vectors), vectors.strides[0]
    first_sum, row_bytes = address_of(sums), sums.strides[0]
    scratch = _new_scratch(matrix)
    for block in range(top, last, ROWS_PER_START):
        levels = _unpack_block(matrix, block, scratch)
        for vector in range(0, count, group):
            cursor, inputs = levels, first_vector + vector * vector_bytes
            for row in range(block, min(last, block + ROWS_PER_START)):
                mask, output = matrix.mask + 8 * words * row, first_sum + (row - top) * row_bytes + 4 * vector
                if matrix.mask and group == 1:
                    cursor = row_dots(1, True, cursor, mask, words, inputs, output)
                elif matrix.mask:
                    cursor = row_dots(_GROUP, True, cursor, mask, words, inputs, output)
                else:
                    if group == 1:
                        row_dots(1, False, cursor, 0, words, inputs, output)
                    else:
                        row_dots(_GROUP, False, cursor, 0, words, inputs, output)
                    cursor += _codes_in_a_full_row(matrix)
    return sums[first - top :]


@numba.njit(cache=True)
def _expand_share(
    fields: tuple[int, ...], kind: int, tile: int, start: int, stop: int, thread: int, threads: int
) -> None:
    matrix = _Matrix(*fields)
    first, last = _share(start, stop, thread, threads)
    words = _words(matrix)
    column_scales = read_floats(matrix.column_scales, BFLOAT16, 0, matrix.columns)
    row_scales = read_floats(matrix.row_scales, BFLOAT16, first, last - first)
    exact_rows, exact_columns, exact_values = _exact_weights(matrix, first, last)
    scratch, expanded = _new_scratch(matrix), numpy.empty(words * WORD, numpy.int8)
    weights, exact, cursor = numpy.zeros(words * WORD, numpy.float32), 0, 0
    for row in range(first - first % ROWS_PER_START, last):
        if row % ROWS_PER_START == 0:
            cursor = _unpack_block(matrix, row, scratch)
        if matrix.mask:
            source = address_of(expanded)
            cursor = row_levels(cursor, matrix.mask + 8 * words * row, words, source)
        else:
            source, cursor = cursor, cursor + _codes_in_a_full_row(matrix)
        if row < first:
            continue
        levels, scale = numba.carray(pointer(source), matrix.columns, numpy.int8), row_scales[row - first]
        for column in range(matrix.columns):
            weights[column] = numpy.float32(levels[column]) * scale * column_scales[column]
        while exact < len(exact_rows) and exact_rows[exact] == row - first:
            weights[exact_columns[exact]] = exact_values[exact]
            exact += 1
        write_floats(weights, tile, kind, (row - start) * len(weights))


@numba.njit(cache=True, fastmath={"reassoc", "nsz"})
def _as_integers(
    given: numpy.ndarray, column_scales: numpy.ndarray
) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
    """int16 vectors as `row_dots` wants them, and for each one the token that it is part of and its step."""
    tokens, columns = given.shape
    half = (columns + WORD - 1) // WORD * WORD // 2
    vectors = aligned_zeros((2 * tokens + _GROUP) * 4 * half).view(numpy.int16).reshape(-1, 2, half)
    owners, steps = numpy.empty(2 * tokens, numpy.int64), numpy.empty(2 * tokens, numpy.float32)
    left, count = numpy.zeros(2 * half, numpy.float32), 0
    for token in range(tokens):
        roots = numpy.float32(0)
        for column in range(columns):
            left[column] = given[token, column] * column_scales[column]
            roots += numpy.sqrt(abs(left[column]))
        typical = (roots / columns) ** 2  # an outlier hardly moves this
        for _ in range(2):
            owners[count], steps[count] = token, _take_integers(left, vectors[count])
            count += 1
            if not typical < _LEAST_STEPS * steps[count - 1]:
                break
    return vectors, owners[:count], steps


@numba.njit(cache=True, fastmath={"reassoc", "nsz"})
def _take_integers(left: numpy.ndarray, vector: numpy.ndarray) -> numpy.float32:
    """Move whole steps from `left` into `vector`, and return the step."""
    total, highest, bits = numpy.float32(0), numpy.int32(0), left.view(numpy.int32)
    for column in range(len(left)):
        total += abs(left[column])
        highest = max(highest, numpy.int32(bits[column] & 0x7FFFFFFF))  # as integers, which are quicker to compare
    if not total < numpy.inf:
        return numpy.float32(numpy.nan)
    largest = float(numpy.int32(highest).view(numpy.float32))
    step = numpy.float32(max(largest / _MOST_STEPS, float(total) / _MOST_TOTAL, 1e-37))
    per_step = numpy.float32(1) / step
    for pair in range(len(left) // 2):
        for parity in range(2):
            whole = numpy.rint(left[2 * pair + parity] * per_step)
            vector[parity, pair] = numpy.int32(whole)
            left[2 * pair + parity] -= whole * step
    return step


@numba.njit(cache=True)
def _exact_weights(matrix: _Matrix, first: int, last: int) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
    """Of those in the rows from `first` to `last`: their rows counted from `first`, their columns and their values."""
    bounds = numpy.array([first, last]) * matrix.columns
    if matrix.place_size == 4:
        narrow = numba.carray(pointer(matrix.exact_places), matrix.exact_count, numpy.int32)
        start, stop = numpy.searchsorted(narrow, bounds)
        places = narrow[start:stop] - bounds[0]
    else:
        wide = numba.carray(pointer(matrix.exact_places), matrix.exact_count, numpy.int64)
        start, stop = numpy.searchsorted(wide, bounds)
        places = wide[start:stop] - bounds[0]
    rows = ((places + 0.5) * (1 / matrix.columns)).astype(numpy.int64)  # dividing integers is slow
    return rows, places - rows * matrix.columns, read_floats(matrix.exact_values, matrix.exact_kind, start, len(rows))


@numba.njit(inline="always")
def _share(start: int, stop: int, thread: int, threads: int) -> tuple[int, int]:
    """A thread's rows. No two threads unpack one block."""
    blocks = (stop - start + ROWS_PER_START - 1) // ROWS_PER_START
    first, last = blocks * thread // threads, blocks * (thread + 1) // threads
    return start + first * ROWS_PER_START, min(stop, start + last * ROWS_PER_START)


@numba.njit(inline="always")
def _new_scratch(matrix: _Matrix) -> numpy.ndarray:
    """The levels in 256 bytes, and then room for those of a block's codes."""
    scratch = aligned_zeros(256 + ROWS_PER_START * _words(matrix) * WORD + 3 * WORD)
    scratch[: matrix.level_count] = _levels(matrix).view(numpy.uint8)
    return scratch


@numba.njit(inline="always")
def _unpack_block(matrix: _Matrix, row: int, scratch: numpy.ndarray) -> int:
    """The address of the levels of the block that begins at `row`."""
    width = 1
    while 1 << width < matrix.level_count:
        width += 1
    stop = matrix.code_bytes // width * 8
    if matrix.mask:
        block = row // ROWS_PER_START
        starts = numba.carray(pointer(matrix.starts), block + 2, numpy.int64)
        start, stop = starts[block], starts[block + 1] if row + ROWS_PER_START < matrix.rows else stop
    else:
        start = row * _codes_in_a_full_row(matrix)
        stop = min(stop, start + ROWS_PER_START * _codes_in_a_full_row(matrix))
    # Only every eighth code is sure to begin a byte.
    table = address_of(scratch)
    unpack_levels(matrix.codes + start // 8 * width, width, stop - start + start % 8, table, table + 256)
    return table + 256 + start % 8


@numba.njit(inline="always")
def _levels(matrix: _Matrix) -> numpy.ndarray:
    return numba.carray(pointer(matrix.levels), matrix.level_count, numpy.int8)


@numba.njit(inline="always")
def _words(matrix: _Matrix) -> int:
    return (matrix.columns + WORD - 1) // WORD


@numba.njit(inline="always")
def _codes_in_a_full_row(matrix: _Matrix) -> int:
    return (matrix.columns + 7) // 8 * 8
