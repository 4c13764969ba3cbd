"""Reading and writing a tensor's numbers inside a kernel. Converting them in torch would cost more than a product."""

import numba
import numpy

from hf_ladder.runtime.kernels.emitter import BFLOAT16, FLOAT32, from_half, pointer, to_half


@numba.njit(cache=True)
def read_floats(address: int, kind: int, first: int, count: int) -> numpy.ndarray:
    """A float32 copy of `count` numbers, from the one numbered `first` on."""
    result = numpy.empty(count, numpy.float32)
    if kind == FLOAT32:
        wide = numba.carray(pointer(address + 4 * first), count, numpy.float32)
        for index in range(count):
            result[index] = wide[index]
        return result
    narrow = numba.carray(pointer(address + 2 * first), count, numpy.uint16)
    if kind == BFLOAT16:
        bits = result.view(numpy.uint32)
        for index in range(count):
            bits[index] = narrow[index] << 16
    else:
        for index in range(count):
            result[index] = from_half(narrow[index])
    return result


@numba.njit(cache=True)
def write_floats(values: numpy.ndarray, address: int, kind: int, first: int) -> None:
    """Rounded to the nearest, as torch does."""
    count = len(values)
    if kind == FLOAT32:
        wide = numba.carray(pointer(address + 4 * first), count, numpy.float32)
        for index in range(count):
            wide[index] = values[index]
        return
    narrow = numba.carray(pointer(address + 2 * first), count, numpy.uint16)
    if kind == BFLOAT16:
        bits = values.view(numpy.uint32)
        for index in range(count):
            narrow[index] = numpy.uint32(bits[index] + 0x7FFF + (bits[index] >> 16 & 1)) >> 16
    else:
        for index in range(count):
            narrow[index] = to_half(values[index])


@numba.njit(inline="always")
def aligned_zeros(size: int) -> numpy.ndarray:
    """Bytes that begin at a cache line."""
    room = numpy.zeros(size + 64, numpy.uint8)
    start = -address_of(room) % 64
    return room[start : start + size]


@numba.njit(inline="always")
def address_of(array: numpy.ndarray) -> numpy.int64:
    """Numba frees an array after its last use, so the caller must use it again after using its address."""
    return numpy.int64(array.ctypes.data)
