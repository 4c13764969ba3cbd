"""Sharing a matrix's rows among threads.

A kernel is a C function that does some rows. It is called by its address, so only the kernels that a model needs are
compiled, and each of them once.
"""

import os
import threading
from collections.abc import Callable
from functools import cache

import numba
import numpy
import torch
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc

from hf_ladder.runtime.codes import ROWS_PER_START
from hf_ladder.runtime.kernels.emitter import I64, Emitter, emitted, pointer

#: Takes the address of a matrix's fields, its first row and the one after its last, the address and the number of the
#: tokens, the address for the first row's result, and the bytes from one token's results to the next's.
Kernel = Callable[[int, int, int, int, int, int, int], None]
_ARGUMENTS = 7


def new_task(kernel: Kernel, rows: range, fields: tuple[int, ...]) -> numpy.ndarray:
    """A kernel and what it is to work on. Compiled code is given this array's address, so it must be kept alive."""
    return numpy.array([_compiled(kernel).address, rows.start, rows.stop, *fields], numpy.int64)


@cache
def _compiled(kernel: Kernel) -> CFunc:
    return numba.cfunc(types.void(*[types.int64] * _ARGUMENTS), cache=True, error_model="numpy")(kernel)


@emitted(each=types.UniTuple(types.int64, 1 + _ARGUMENTS))
def _call(emitter: Emitter, call: ir.Value) -> None:
    """Call a `Kernel`, given a tuple of its address and its arguments."""
    builder, kind = emitter.builder, ir.FunctionType(ir.VoidType(), [I64] * _ARGUMENTS)
    address, *arguments = (builder.extract_value(call, index) for index in range(1 + _ARGUMENTS))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@numba.njit(inline="always")
def rows_of(task: int) -> tuple[int, int]:
    header = numba.carray(pointer(task), 3, numpy.int64)
    return header[1], header[2]


@numba.njit(inline="always")
def run_text(task: int, first: int, last: int, inputs: int, tokens: int, outputs: int, token_bytes: int) -> None:
    kernel = numba.carray(pointer(task), 1, numpy.int64)[0]
    _call((kernel, task + 3 * 8, first, last, inputs, tokens, outputs, token_bytes))


@numba.njit(cache=True, error_model="numpy")
def _run_share(tasks: tuple[int, int, int], job: tuple[int, int, int, int, int], thread: int, threads: int) -> None:
    inputs, tokens, outputs, row_bytes, token_bytes = job
    for task in tasks:
        if task == 0:
            break
        start, stop = rows_of(task)
        # No two threads unpack one block of codes.
        blocks = (stop - start + ROWS_PER_START - 1) // ROWS_PER_START
        first = start + blocks * thread // threads * ROWS_PER_START
        last = min(stop, start + blocks * (thread + 1) // threads * ROWS_PER_START)
        if first < last:
            run_text(task, first, last, inputs, tokens, outputs + (first - start) * row_bytes, token_bytes)
        outputs += (stop - start) * row_bytes


@numba.njit(parallel=True, cache=True)
def run(tasks: tuple[int, int, int], job: tuple[int, int, int, int, int], threads: int) -> None:
    """Run up to three tasks on the same tokens, with 0 for none. Their rows' results follow each other.

    `job` has the tokens' address and number, the results' address, and the bytes between two rows' and two tokens'.
    """
    if threads == 1:
        _run_share(tasks, job, 0, 1)
        return
    first, second, third = tasks
    inputs, tokens, outputs, row_bytes, token_bytes = job
    for thread in numba.prange(threads):
        own = inputs, tokens, outputs, row_bytes, token_bytes
        _run_share((first, second, third), own, numpy.int64(thread), threads)


class _Pool:
    """`with pool as threads` gives as many as torch uses, to one caller at a time.

    Where Numba has no OpenMP, as on a Mac, two callers at once would end the process.
    """

    def __init__(self) -> None:
        self._lock, self._local, self._is_usable = threading.Lock(), threading.local(), True

    def __enter__(self) -> int:
        wanted, local = torch.get_num_threads(), self._local
        # The two libraries share one OpenMP pool, which is slow to change its size.
        if getattr(local, "wanted", None) != wanted:
            local.wanted, local.threads = wanted, min(wanted, numba.config.NUMBA_NUM_THREADS) if self._is_usable else 1
            numba.set_num_threads(local.threads)
            torch.set_num_threads(wanted)  # starting Numba's threads resets it
        self._lock.acquire()
        return local.threads

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def after_fork(self) -> None:
        """GNU OpenMP's threads are lost in a forked child. Numba would end it for using them, and torch would hang."""
        self._lock, self._local, self._is_usable = threading.Lock(), threading.local(), False
        torch.set_num_threads(1)


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.after_fork)
