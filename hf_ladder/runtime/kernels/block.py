"""A Llama block for one new token of each sequence, as two kernels: all before the attention, and all after it.

They compute in float32. A `Norm` or a bias with the address 0 is absent.
"""

import numba
import numpy

from hf_ladder.runtime.kernels.cpu import products
from hf_ladder.runtime.kernels.floats import exponentials, read_floats, write_floats
from hf_ladder.runtime.kernels.threads import rows_of

#: The address of its weights, and its epsilon.
Norm = tuple[int, float]
Three = tuple[int, int, int]


@numba.njit(cache=True, error_model="numpy")
def before_attention(
    kind: int,
    hidden: int,
    sizes: Three,
    norms: tuple[Norm, Norm, Norm],
    tasks: Three,
    biases: Three,
    angles: Three,
    outputs: Three,
    threads: int,
) -> None:
    """Write the queries, keys and values.

    `sizes` are the tokens, the hidden size and a head's. `norms` are of the input, each query and each key. `angles`
    has the addresses of the cosines and of the sines, and the number of tokens that they are given for.
    """
    tokens, size, head = sizes
    given = read_floats(hidden, kind, 0, tokens * size).reshape(tokens, size)
    for token in range(tokens):
        _normalize(given[token], size, norms[0], kind)
    results = _linear(tasks, biases, kind, given, threads)
    for token in range(tokens):
        angle, offset = token % angles[2] * head, 0
        cosines, sines = read_floats(angles[0], kind, angle, head), read_floats(angles[1], kind, angle, head)
        for index in range(3):
            start, stop = rows_of(tasks[index])
            heads = results[token, offset : offset + stop - start]
            if index < 2:
                _normalize(heads, head, norms[index + 1], kind)
                _rotate(heads, cosines, sines)
            write_floats(heads, outputs[index], kind, token * len(heads))
            offset += len(heads)


@numba.njit(cache=True, error_model="numpy")
def after_attention(
    kind: int,
    hidden: int,
    attended: int,
    sizes: Three,
    norm: Norm,
    tasks: tuple[int, int, int, int],
    biases: tuple[int, int, int, int],
    outputs: int,
    threads: int,
) -> None:
    """Write the block's output.

    `sizes` are the tokens, the hidden size and that of all the heads. The matrices are output, gate, up and down.
    """
    (tokens, size, heads_size), none = sizes, numpy.int64(0)
    heads = read_floats(attended, kind, 0, tokens * heads_size).reshape(tokens, heads_size)
    given = _linear((tasks[0], none, none), (biases[0], none, none), kind, heads, threads)
    stream = read_floats(hidden, kind, 0, tokens * size)
    _add(stream, given.ravel())
    for token in range(tokens):
        for column in range(size):
            given[token, column] = stream[token * size + column]
        _normalize(given[token], size, norm, kind)
    both = _linear((tasks[1], tasks[2], none), (biases[1], biases[2], none), kind, given, threads)
    inner = numpy.empty((tokens, both.shape[1] // 2), numpy.float32)
    for token in range(tokens):
        _gate(both[token, : inner.shape[1]], both[token, inner.shape[1] :], inner[token])
    _add(stream, _linear((tasks[3], none, none), (biases[3], none, none), kind, inner, threads).ravel())
    write_floats(stream, outputs, kind, 0)


@numba.njit(cache=True)
def _linear(tasks: Three, biases: Three, kind: int, given: numpy.ndarray, threads: int) -> numpy.ndarray:
    results, offset = products(tasks, given, threads), 0
    for index in range(3):
        if tasks[index]:
            start, stop = rows_of(tasks[index])
            if biases[index]:
                bias = read_floats(biases[index], kind, 0, stop - start)
                for token in range(len(given)):
                    _add(results[token, offset : offset + len(bias)], bias)
            offset += stop - start
    return results


@numba.njit(cache=True)
def _add(total: numpy.ndarray, more: numpy.ndarray) -> None:
    for index in range(len(total)):
        total[index] += more[index]


@numba.njit(cache=True, fastmath={"reassoc"}, error_model="numpy")
def _normalize(values: numpy.ndarray, size: int, norm: Norm, kind: int) -> None:
    """RMSNorm of each run of `size` values, in place."""
    if not norm[0]:
        return
    weights = read_floats(norm[0], kind, 0, size)
    for start in range(0, len(values), size):
        run, squares = values[start : start + size], numpy.float32(0)
        for index in range(size):
            squares += run[index] * run[index]
        scale = numpy.float32(1 / numpy.sqrt(squares / size + norm[1]))
        for index in range(size):
            run[index] *= scale * weights[index]


@numba.njit(cache=True)
def _rotate(heads: numpy.ndarray, cosines: numpy.ndarray, sines: numpy.ndarray) -> None:
    """Rotary positions, in place. A head's first half is paired with its second."""
    half = len(cosines) // 2
    for start in range(0, len(heads), 2 * half):
        low, high = heads[start : start + half], heads[start + half : start + 2 * half]
        for index in range(half):
            first, second = low[index], high[index]
            low[index] = first * cosines[index] - second * sines[index]
            high[index] = second * cosines[half + index] + first * sines[half + index]


@numba.njit(cache=True, error_model="numpy")
def _gate(gates: numpy.ndarray, ups: numpy.ndarray, results: numpy.ndarray) -> None:
    """SiLU(gate) × up."""
    for index in range(len(results)):
        results[index] = -gates[index]
    exponentials(results)
    for index in range(len(results)):
        results[index] = gates[index] * ups[index] / (numpy.float32(1) + results[index])
