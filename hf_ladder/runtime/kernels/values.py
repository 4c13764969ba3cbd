"""The CPU's kernels for a matrix whose survivors are floating-point values."""

from typing import NamedTuple

import numba
import numpy
from numba.np.unsafe.ndarray import to_fixed_tuple

from hf_ladder.runtime.bitmask import WORD
from hf_ladder.runtime.kernels.emitter import BFLOAT16, FLOAT16, FLOAT32, pointer
from hf_ladder.runtime.kernels.floats import address_of, aligned_bytes, floats_at, read_floats
from hf_ladder.runtime.kernels.values_simd import row_dots, row_expand
from hf_ladder.utils.tensor_store import Tensors

#: The most tokens, and the most of their inputs, that are quicker without a dense product. Inputs must stay cached.
_DIRECT_TOKENS, _DIRECT_INPUTS = 16, 24576
#: Tokens that share one pass over a row.
_GROUP = 4


class _Matrix(NamedTuple):
    """The addresses of its parts, with 0 for one that its layout lacks."""

    values: int
    starts: int
    mask: int
    mask_starts: int
    outer: int
    columns: int
    kind: int


_FIELDS = len(_Matrix._fields)


def direct_tokens(columns: int) -> int:
    return max(_GROUP, min(_DIRECT_TOKENS, _DIRECT_INPUTS // columns))


def fields(parts: Tensors, rows: range, columns: int, kind: int) -> _Matrix:
    addresses = {name: parts[name].data_ptr() if name in parts else 0 for name in _Matrix._fields[:-2]}
    return _Matrix(**addresses, columns=columns, kind=kind)


def multiply(address: int, first: int, last: int, inputs: int, tokens: int, outputs: int, token_bytes: int) -> None:
    matrix = _matrix_at(address)
    given = floats_at(inputs, tokens * matrix.columns).reshape(tokens, matrix.columns)
    if not matrix.mask:
        for row in range(first, last):
            weights = read_floats(matrix.values, matrix.kind, row * matrix.columns, matrix.columns)
            for token in range(tokens):
                floats_at(outputs + token * token_bytes, last - first)[row - first] = _dot(weights, given[token])
        return
    words = (matrix.columns + WORD - 1) // WORD
    group, vector_bytes = _GROUP if tokens > 1 else 1, 4 * words * WORD
    count = (tokens + group - 1) // group * group
    # The vectors are padded with zeros, in the order that row_dots wants. After them is room for a row's mask.
    room, sums = aligned_bytes((count + 1) * vector_bytes), numpy.empty((last - first, count), numpy.float32)
    room[:] = 0
    vectors, scratch, first_sum = address_of(room), address_of(room) + count * vector_bytes, address_of(sums)
    for token in range(tokens):
        _arrange(given[token], floats_at(vectors + token * vector_bytes, words * WORD), matrix.kind)
    for row in range(first, last):
        bits = _row_mask(matrix, words, row, scratch)
        values = matrix.values + (4 if matrix.kind == FLOAT32 else 2) * _start(matrix.starts, row)
        for token in range(0, count, group):
            vector, output = vectors + token * vector_bytes, first_sum + 4 * ((row - first) * count + token)
            if matrix.kind == FLOAT32 and group == 1:
                row_dots(FLOAT32, 1, values, bits, words, vector, output)
            elif matrix.kind == FLOAT32:
                row_dots(FLOAT32, _GROUP, values, bits, words, vector, output)
            elif matrix.kind == BFLOAT16 and group == 1:
                row_dots(BFLOAT16, 1, values, bits, words, vector, output)
            elif matrix.kind == BFLOAT16:
                row_dots(BFLOAT16, _GROUP, values, bits, words, vector, output)
            elif group == 1:
                row_dots(FLOAT16, 1, values, bits, words, vector, output)
            else:
                row_dots(FLOAT16, _GROUP, values, bits, words, vector, output)
    room[0] = 0  # which keeps it alive until here
    for token in range(tokens):
        results = floats_at(outputs + token * token_bytes, last - first)
        for row in range(last - first):
            results[row] = sums[row, token]


def expand(address: int, first: int, last: int, inputs: int, tokens: int, outputs: int, token_bytes: int) -> None:
    matrix = _matrix_at(address)
    words = (matrix.columns + WORD - 1) // WORD
    scratch = numpy.empty(8 * words + WORD, numpy.uint8)
    for row in range(first, last):
        bits, start = _row_mask(matrix, words, row, address_of(scratch)), _start(matrix.starts, row)
        if matrix.kind == FLOAT32:
            row_expand(4, matrix.values + 4 * start, bits, words, outputs + 4 * (row - first) * words * WORD)
        else:
            row_expand(2, matrix.values + 2 * start, bits, words, outputs + 2 * (row - first) * words * WORD)


@numba.njit(inline="always")
def _matrix_at(address: int) -> _Matrix:
    return _Matrix(*to_fixed_tuple(numba.carray(pointer(address), _FIELDS, numpy.int64), _FIELDS))


@numba.njit(inline="always")
def _start(starts: int, row: int) -> int:
    return numba.carray(pointer(starts), row + 1, numpy.int64)[row]


@numba.njit(inline="always")
def _row_mask(matrix: _Matrix, words: int, row: int, scratch: int) -> int:
    """The address of a row's mask, which is expanded at `scratch` if it is compressed."""
    if matrix.outer == 0:
        return matrix.mask + 8 * words * row
    outer_words = (words + 7) // 8
    inner = matrix.mask + _start(matrix.mask_starts, row)
    row_expand(1, inner, matrix.outer + 8 * outer_words * row, outer_words, scratch)
    return scratch


@numba.njit
def _arrange(token: numpy.ndarray, vector: numpy.ndarray, kind: int) -> None:
    if kind != BFLOAT16:
        for column in range(len(token)):
            vector[column] = token[column]
        return
    for parity in range(2):
        half = vector[parity * len(vector) // 2 :]
        for pair in range((len(token) + 1 - parity) // 2):
            half[pair] = token[2 * pair + parity]


@numba.njit(fastmath={"reassoc", "contract"})
def _dot(left: numpy.ndarray, right: numpy.ndarray) -> numpy.float32:
    total = numpy.float32(0)
    for index in range(len(left)):
        total += left[index] * right[index]
    return total
