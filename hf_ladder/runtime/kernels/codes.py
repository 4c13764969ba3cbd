"""The CPU's kernels for a quantized matrix, which take a block of rows at a time.

The inputs are multiplied by the column scales and rounded to int16, so that the products are of integers, and the same
on every processor. Where an outlier makes that rounding too coarse, what it leaves is a second vector.
"""

from typing import NamedTuple

import numba
import numpy
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.np.unsafe.ndarray import to_fixed_tuple

from hf_ladder.runtime.bitmask import SLACK_BYTES, WORD
from hf_ladder.runtime.codes import ROWS_PER_START
from hf_ladder.runtime.kernels.codes_simd import (
    GROUP,
    MOST_INPUT,
    arrange_inputs,
    pair_dots,
    row_dot,
    row_levels,
    unpack_levels,
)
from hf_ladder.runtime.kernels.emitter import BFLOAT16, KINDS, pointer, prefetch
from hf_ladder.runtime.kernels.floats import address_of, aligned_bytes, floats_at, read_floats, write_floats
from hf_ladder.utils.tensor_store import Tensors

#: The steps of the rounding in an input's largest value, which must fit however it is rounded.
_MOST_STEPS = MOST_INPUT - 1
#: The sum of an input's rounded sizes. With more, a row's product could overflow int32.
_MOST_TOTAL = 1.6e7
#: A typical input must be at least so many steps of the rounding, which then errs by under 0.5% of it.
_LEAST_STEPS = 64
#: Codes are fetched a block and this much ahead, since the blocks of a matrix with few columns are soon done.
_LEAD_BYTES = 1024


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
    kind: int


_FIELDS = len(_Matrix._fields)


def direct_tokens(columns: int) -> int:
    """The most tokens for which integer products keep ahead of dense ones, with any number of columns."""
    return 24


def fields(parts: Tensors, rows: range, columns: int, kind: int) -> _Matrix:
    codes, levels, places, values = parts["codes"], parts["levels"], parts["exact_places"], parts["exact_values"]
    experts, height = parts["row_scales"].shape
    return _Matrix(
        codes=codes.data_ptr(),
        code_bytes=codes.numel() - SLACK_BYTES,
        levels=levels.data_ptr(),
        level_count=len(levels),
        mask=parts["mask"].data_ptr() if "mask" in parts else 0,
        starts=parts["starts"].data_ptr() if "mask" in parts else 0,
        row_scales=parts["row_scales"].data_ptr(),
        column_scales=parts["column_scales"][rows.start // height].data_ptr(),
        exact_places=places.data_ptr(),
        place_size=places.element_size(),
        exact_values=values.data_ptr(),
        exact_kind=KINDS[values.dtype],
        exact_count=len(values),
        rows=experts * height,
        columns=columns,
        kind=kind,
    )


def multiply(address: int, first: int, last: int, inputs: int, tokens: int, outputs: int, token_bytes: int) -> None:
    """The `Kernel` that multiplies: integer products, scaled back and corrected for the exact weights."""
    matrix = _matrix_at(address)
    given = floats_at(inputs, tokens * matrix.columns).reshape(tokens, matrix.columns)
    column_scales = read_floats(matrix.column_scales, BFLOAT16, 0, matrix.columns)
    row_scales = read_floats(matrix.row_scales, BFLOAT16, first, last - first)
    vectors, owners, steps = _as_integers(given, column_scales)
    if len(owners) < GROUP - 1:
        sums = _products_one_by_one(matrix, vectors, len(owners), first, last)
    else:
        sums = _products_in_groups(matrix, vectors, len(owners), first, last)
    rows, columns, corrections = _exact_weights(matrix, first, last)
    # The products have counted this level in the place of each exact weight.
    level = numpy.float32(_levels(matrix)[matrix.level_count // 2])
    for index in range(len(rows)):
        corrections[index] -= level * row_scales[rows[index]] * column_scales[columns[index]]
    for token in range(tokens):
        results = floats_at(outputs + token * token_bytes, last - first)
        results[:] = 0
        for index in range(len(rows)):
            results[rows[index]] += corrections[index] * given[token, columns[index]]
    for vector, token in enumerate(owners):
        results = floats_at(outputs + token * token_bytes, last - first)
        for row in range(last - first):
            results[row] += numpy.float32(sums[row, vector]) * steps[vector] * row_scales[row]


@numba.njit(cache=True)
def _products_one_by_one(matrix: _Matrix, vectors: numpy.ndarray, count: int, first: int, last: int) -> numpy.ndarray:
    """The products of the rows from `first` to `last` with the first `count` vectors, as int32 (rows, vectors)."""
    words, width, top = _words(matrix), _width(matrix), first - first % ROWS_PER_START
    sums, scratch = numpy.empty((last - top, count), numpy.int32), _new_scratch(matrix)
    # Touching an array inside the loops would count its references, which takes as long as a short row.
    first_vector, vector_bytes, first_sum = address_of(vectors), vectors.strides[0], address_of(sums)
    for block in range(top, last, ROWS_PER_START):
        levels, ahead = _unpack_block(matrix, block, scratch)
        for number in range(count):
            cursor, vector = levels, first_vector + number * vector_bytes
            for row in range(block, min(last, block + ROWS_PER_START)):
                output = first_sum + 4 * ((row - top) * count + number)
                if matrix.mask:
                    cursor = row_dot(True, cursor, matrix.mask + 8 * words * row, words, vector, output, ahead, width)
                else:
                    row_dot(False, cursor, 0, words, vector, output, ahead, width)
                    cursor += _codes_in_a_full_row(matrix)
    return sums[first - top :]


@numba.njit(cache=True)
def _products_in_groups(matrix: _Matrix, vectors: numpy.ndarray, count: int, first: int, last: int) -> numpy.ndarray:
    """As `_products_one_by_one`, for many vectors, with each row expanded once for them all."""
    words, top = _words(matrix), first - first % ROWS_PER_START
    sums = numpy.empty((last - top + 1, (count + GROUP - 1) // GROUP * GROUP), numpy.int32)
    scratch, expanded = _new_scratch(matrix), aligned_bytes(2 * words * WORD)
    first_vector, vector_bytes, first_sum = address_of(vectors), vectors.strides[0], address_of(sums)
    room, row_bytes, cursor, ahead = address_of(expanded), sums.strides[0], 0, 0
    for row in range(top, last, 2):
        if row % ROWS_PER_START == 0:
            cursor, ahead = _unpack_block(matrix, row, scratch)
        upper, cursor = _whole_row(matrix, row, cursor, room, ahead)
        lower = upper
        if row + 1 < last:
            lower, cursor = _whole_row(matrix, row + 1, cursor, room + words * WORD, ahead)
        for number in range(0, count, GROUP):
            output = first_sum + (row - top) * row_bytes + 4 * number
            pair_dots(upper, lower, words, first_vector + number * vector_bytes, output, row_bytes)
    expanded[0] = 0  # which keeps it alive until here
    return sums[first - top :]


def expand(address: int, first: int, last: int, inputs: int, tokens: int, outputs: int, token_bytes: int) -> None:
    matrix = _matrix_at(address)
    words = _words(matrix)
    column_scales = read_floats(matrix.column_scales, BFLOAT16, 0, matrix.columns)
    row_scales = read_floats(matrix.row_scales, BFLOAT16, first, last - first)
    exact_rows, exact_columns, exact_values = _exact_weights(matrix, first, last)
    scratch, expanded = _new_scratch(matrix), numpy.empty(words * WORD, numpy.int8)
    weights, exact, cursor, ahead = numpy.zeros(words * WORD, numpy.float32), 0, 0, 0
    for row in range(first - first % ROWS_PER_START, last):
        if row % ROWS_PER_START == 0:
            cursor, ahead = _unpack_block(matrix, row, scratch)
        source, cursor = _whole_row(matrix, row, cursor, address_of(expanded), ahead)
        if row < first:
            continue
        levels, scale = numba.carray(pointer(source), matrix.columns, numpy.int8), row_scales[row - first]
        for column in range(matrix.columns):
            weights[column] = numpy.float32(levels[column]) * scale * column_scales[column]
        while exact < len(exact_rows) and exact_rows[exact] == row - first:
            weights[exact_columns[exact]] = exact_values[exact]
            exact += 1
        write_floats(weights, outputs, matrix.kind, (row - first) * len(weights))


@numba.njit(cache=True, fastmath={"reassoc", "nsz"})
def _as_integers(
    given: numpy.ndarray, column_scales: numpy.ndarray
) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
    """int16 vectors as `arrange_inputs` writes them, and for each one the token that it is part of and its step."""
    tokens, columns = given.shape
    words = (columns + WORD - 1) // WORD
    # A group may be filled up with vectors that were never written. Their products are not used.
    vectors = aligned_bytes((2 * tokens + GROUP) * 2 * words * WORD).reshape(-1, 2 * words * WORD)
    owners, steps = numpy.empty(2 * tokens, numpy.int64), numpy.empty(2 * tokens, numpy.float32)
    left, integers, count = numpy.zeros(words * WORD, numpy.float32), numpy.empty(words * WORD, numpy.int16), 0
    for token in range(tokens):
        roots = numpy.float32(0)
        for column in range(columns):
            left[column] = given[token, column] * column_scales[column]
            roots += numpy.sqrt(abs(left[column]))
        typical = (roots / columns) ** 2  # an outlier hardly moves this
        for _ in range(2):
            owners[count], steps[count] = token, _take_integers(left, integers)
            arrange_inputs(address_of(integers), words, address_of(vectors[count]))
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
    if not total < numpy.inf:  # whatever `vector` holds, the results will be NaN
        return numpy.float32(numpy.nan)
    largest = float(numpy.int32(highest).view(numpy.float32))
    step = numpy.float32(max(largest / _MOST_STEPS, float(total) / _MOST_TOTAL, 1e-37))
    per_step = numpy.float32(1) / step
    for column in range(len(left)):
        whole = numpy.rint(left[column] * per_step)
        vector[column] = numpy.int32(whole)
        left[column] -= whole * step
    return step


@numba.njit(cache=True)
def _exact_weights(matrix: _Matrix, first: int, last: int) -> tuple[numpy.ndarray, numpy.ndarray, numpy.ndarray]:
    """The exact weights in the rows from `first` to `last`: their rows counted from `first`, columns and values."""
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
def _matrix_at(address: int) -> _Matrix:
    return _Matrix(*to_fixed_tuple(numba.carray(pointer(address), _FIELDS, numpy.int64), _FIELDS))


@numba.njit(inline="always")
def _new_scratch(matrix: _Matrix) -> numpy.ndarray:
    """The levels in 256 bytes, and then room for those of a block's codes."""
    scratch = aligned_bytes(256 + ROWS_PER_START * _words(matrix) * WORD + 3 * WORD)
    scratch[: matrix.level_count] = _levels(matrix).view(numpy.uint8)
    return scratch


@numba.njit(inline="always")
def _unpack_block(matrix: _Matrix, row: int, scratch: numpy.ndarray) -> tuple[int, int]:
    """The address of the levels of the block that begins at `row`, and where to fetch ahead, as `row_dot` takes it."""
    width = _width(matrix)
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
    levels = table + 256 + start % 8
    return levels, matrix.codes + _LEAD_BYTES + (stop - levels) * width // 8


@numba.njit(inline="always")
def _whole_row(matrix: _Matrix, row: int, cursor: int, room: int, ahead: int) -> tuple[int, int]:
    """The address of a row's levels with its zeros, in `room` if need be, and that of the next row's in the block."""
    whole, following, words = cursor, cursor + _codes_in_a_full_row(matrix), _words(matrix)
    if matrix.mask:
        mask = matrix.mask + 8 * words * row
        whole, following = room, row_levels(cursor, mask, words, room)
        prefetch(mask + 2 * _LEAD_BYTES, mask + 2 * _LEAD_BYTES + 8 * words)
    prefetch(ahead + cursor * _width(matrix) // 8, ahead + following * _width(matrix) // 8)
    return whole, following


@numba.njit(inline="always")
def _width(matrix: _Matrix) -> int:
    return trailing_zeros(matrix.level_count)


@numba.njit(inline="always")
def _levels(matrix: _Matrix) -> numpy.ndarray:
    return numba.carray(pointer(matrix.levels), matrix.level_count, numpy.int8)


@numba.njit(inline="always")
def _words(matrix: _Matrix) -> int:
    return (matrix.columns + WORD - 1) // WORD


@numba.njit(inline="always")
def _codes_in_a_full_row(matrix: _Matrix) -> int:
    return (matrix.columns + 7) // 8 * 8
