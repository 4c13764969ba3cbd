"""Products on a CPU with a matrix whose survivors are floating-point values."""

import numba
import numpy
import torch
from torch import Tensor

from hf_ladder.runtime.bitmask import WORD
from hf_ladder.runtime.kernels.emitter import BFLOAT16, FLOAT16, FLOAT32, KINDS, pointer
from hf_ladder.runtime.kernels.values_simd import row_dot, row_expand
from hf_ladder.utils.tensor_store import Tensors

#: With more tokens than this, it is quicker to expand the rows once and take a dense product.
DIRECT_TOKENS = 6

#: Of a compressed matrix's values, starts, mask, mask_starts and outer mask. The last two are 0 if it has none.
_Addresses = tuple[int, int, int, int, int]


def multiply(inputs: Tensor, parts: Tensors, rows: range, threads: int) -> Tensor:
    tokens, columns = inputs.shape
    wide, outputs = inputs.float().contiguous(), torch.empty(tokens, len(rows), dtype=torch.float32, device="cpu")
    shape = tokens, columns, rows.start, len(rows)
    _multiply(*_addresses(parts), KINDS[inputs.dtype], wide.data_ptr(), outputs.data_ptr(), *shape, threads)
    return outputs.to(inputs.dtype)


def expand(tile: Tensor, parts: Tensors, rows: range, threads: int) -> None:
    shape = tile.shape[1] // WORD, rows.start, len(rows)
    _expand(*_addresses(parts), tile.element_size(), tile.data_ptr(), *shape, threads)


def _addresses(parts: Tensors) -> _Addresses:
    outer = (parts["mask_starts"].data_ptr(), parts["outer"].data_ptr()) if "outer" in parts else (0, 0)
    return parts["values"].data_ptr(), parts["starts"].data_ptr(), parts["mask"].data_ptr(), *outer


@numba.njit(inline="always")
def _start(starts: int, row: int) -> int:
    return numba.carray(pointer(starts), row + 1, numpy.int64)[row]


@numba.njit(inline="always")
def _row_mask(
    mask: int, mask_starts: int, outer: int, words: int, row: int, scratch: numpy.ndarray
) -> int | numpy.int64:
    """The address of a row's mask, which is expanded into `scratch` if it is compressed."""
    if outer == 0:
        return mask + 8 * words * row
    address, outer_words = numpy.int64(scratch.ctypes.data), (words + 7) // 8
    row_expand(1, mask + _start(mask_starts, row), outer + 8 * outer_words * row, outer_words, address)
    return address


@numba.njit(parallel=True, cache=True, nogil=True)
def _multiply(
    values: int,
    starts: int,
    mask: int,
    mask_starts: int,
    outer: int,
    kind: int,
    inputs: int,
    outputs: int,
    tokens: int,
    columns: int,
    first_row: int,
    rows: int,
    threads: int,
) -> None:
    for thread in numba.prange(threads):
        share = first_row + rows * thread // threads, first_row + rows * (thread + 1) // threads
        matrix = values, starts, mask, mask_starts, outer
        _multiply_rows(matrix, kind, inputs, outputs - 4 * first_row, tokens, columns, rows, share)


@numba.njit(cache=True)
def _multiply_rows(
    matrix: _Addresses,
    kind: int,
    inputs: int,
    outputs: int,
    tokens: int,
    columns: int,
    stride: int,
    share: tuple[int, int],
) -> None:
    values, starts, mask, mask_starts, outer = matrix
    words = (columns + WORD - 1) // WORD
    given = numba.carray(pointer(inputs), (tokens, columns), numpy.float32)
    results = numba.carray(pointer(outputs), tokens * stride + share[1], numpy.float32)
    # Padded with zeros, in the order that row_dot wants, and aligned to a cache line.
    room = numpy.zeros(tokens * words * WORD + 16, numpy.float32)
    arranged = room[-numpy.int64(room.ctypes.data) % 64 // 4 :]
    for token in range(tokens):
        for column in range(columns):
            place = column // 2 + column % 2 * words * WORD // 2 if kind == BFLOAT16 else column
            arranged[token * words * WORD + place] = given[token, column]
    scratch = numpy.empty(8 * words + WORD, numpy.uint8)
    for row in range(share[0], share[1]):
        bits, start = _row_mask(mask, mask_starts, outer, words, row, scratch), _start(starts, row)
        for token in range(tokens):
            vector = numpy.int64(arranged.ctypes.data) + 4 * token * words * WORD
            if kind == FLOAT32:
                total = row_dot(FLOAT32, values + 4 * start, bits, words, vector)
            elif kind == BFLOAT16:
                total = row_dot(BFLOAT16, values + 2 * start, bits, words, vector)
            else:
                total = row_dot(FLOAT16, values + 2 * start, bits, words, vector)
            results[token * stride + row] = total


@numba.njit(parallel=True, cache=True, nogil=True)
def _expand(
    values: int,
    starts: int,
    mask: int,
    mask_starts: int,
    outer: int,
    size: int,
    tile: int,
    words: int,
    first_row: int,
    rows: int,
    threads: int,
) -> None:
    for thread in numba.prange(threads):
        share = first_row + rows * thread // threads, first_row + rows * (thread + 1) // threads
        matrix = values, starts, mask, mask_starts, outer
        _expand_rows(matrix, size, tile - first_row * words * WORD * size, words, share)


@numba.njit(cache=True)
def _expand_rows(matrix: _Addresses, size: int, tile: int, words: int, share: tuple[int, int]) -> None:
    values, starts, mask, mask_starts, outer = matrix
    scratch = numpy.empty(8 * words + WORD, numpy.uint8)
    for row in range(share[0], share[1]):
        bits, source = _row_mask(mask, mask_starts, outer, words, row, scratch), values + size * _start(starts, row)
        if size == 4:
            row_expand(4, source, bits, words, tile + 4 * row * words * WORD)
        else:
            row_expand(2, source, bits, words, tile + 2 * row * words * WORD)
