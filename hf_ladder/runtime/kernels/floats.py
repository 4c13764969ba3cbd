"""Reading and writing a tensor's numbers inside a kernel. Converting them in torch would cost more than a product."""

import math

import numba
import numpy

from hf_ladder.runtime.kernels.emitter import BFLOAT16, FLOAT32, from_half, pointer, to_half

_LOG_OF_TWO = math.log(2)
#: Taylor's, of the exponential, from the highest power down.
_SERIES = tuple(numpy.float32(1 / math.factorial(power)) for power in range(6, -1, -1))


@numba.njit("float32[::1](int64, int64, int64, int64)", cache=True)  # or each constant argument would get a copy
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
    """Write float32 values as numbers of `kind`, rounded to the nearest as torch does."""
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
def aligned_bytes(size: int) -> numpy.ndarray:
    """New memory that begins at a cache line, and is not cleared."""
    room = numpy.empty(size + 64, numpy.uint8)
    start = -address_of(room) % 64
    return room[start : start + size]


@numba.njit(inline="always")
def address_of(array: numpy.ndarray) -> numpy.int64:
    """An array's address. Numba frees an array after its last use, so use it again after using the address."""
    return numpy.int64(array.ctypes.data)


@numba.njit(inline="always")
def floats_at(address: int, count: int) -> numpy.ndarray:
    return numba.carray(pointer(address), count, numpy.float32)


@numba.njit(cache=True, fastmath={"contract"})
def exponentials(values: numpy.ndarray) -> None:
    """eˣ in place, to about six digits between e⁻⁸⁷ and e⁸⁷. The C library's takes one value at a time."""
    for index in range(len(values)):
        power = min(max(values[index], numpy.float32(-87)), numpy.float32(87))
        twos = numpy.rint(power * numpy.float32(1 / _LOG_OF_TWO))
        rest, series = power - twos * numpy.float32(_LOG_OF_TWO), numpy.float32(0)
        for coefficient in _SERIES:
            series = series * rest + coefficient
        values[index] = series * numpy.int32(numpy.int32(twos) + 127 << 23).view(numpy.float32)
