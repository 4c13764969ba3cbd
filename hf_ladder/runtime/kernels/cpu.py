"""Products with a compressed matrix on a CPU. Numba compiles the kernels on first use, and caches the result."""

import numba
import numpy
from torch import Tensor

from hf_ladder.runtime.bitmask import padded
from hf_ladder.runtime.kernels import codes, values
from hf_ladder.runtime.kernels.emitter import KINDS, pointer
from hf_ladder.runtime.kernels.floats import address_of, read_floats, write_floats
from hf_ladder.runtime.kernels.threads import new_task, pool, rows_of, run, run_text
from hf_ladder.runtime.products import KernelProducts
from hf_ladder.utils.tensor_store import Tensors


class CpuProducts(KernelProducts):
    tile_bytes = 2 << 20

    def __init__(self, parts: Tensors, columns: int) -> None:
        super().__init__(parts, columns)
        self._kernels = codes if self.layout.is_quantized else values
        self.direct_tokens = self._kernels.direct_tokens(columns)
        self._address = 0
        self._tasks: dict[tuple[range, bool], tuple[int, numpy.ndarray]] = {}

    def task(self, rows: range, expands: bool = False) -> int:
        """The address of the task that multiplies by some rows, or expands them."""
        # torch moves the parts' memory when a model or its state is sent to another process.
        if (address := self.largest_part.data_ptr()) != self._address:
            self._address, self._tasks = address, {}
        if (rows, expands) not in self._tasks:
            kernel = self._kernels.expand if expands else self._kernels.multiply
            task = new_task(kernel, rows, self._kernels.fields(self.parts, rows, self.columns, KINDS[self.dtype]))
            self._tasks.setdefault((rows, expands), (task.ctypes.data, task))
        return self._tasks[rows, expands][0]

    def multiply_directly(self, inputs: Tensor, outputs: Tensor, tokens: int, rows: range) -> None:
        task, kind = self.task(rows), KINDS[self.dtype]
        with pool as threads:
            _multiply(task, kind, inputs.data_ptr(), tokens, self.columns, outputs.data_ptr(), threads)

    def expand(self, tile: Tensor, rows: range) -> None:
        task = self.task(rows, expands=True)
        no_tokens, row_bytes = (0, 0), tile.nbytes // len(tile)
        with pool as threads:
            run((task, 0, 0), (*no_tokens, tile.data_ptr(), row_bytes, 0), threads)

    def look_up(self, numbers: Tensor) -> Tensor:
        numbers, task = numbers.long().contiguous(), self.task(range(self.parts["row_scales"].numel()), expands=True)
        rows = numbers.new_empty((len(numbers), padded(self.columns)), dtype=self.dtype)
        _look_up(task, numbers.data_ptr(), len(numbers), rows.data_ptr(), rows.shape[1] * rows.element_size())
        return rows[:, : self.columns].contiguous()


@numba.njit(cache=True)
def products(tasks: tuple[int, int, int], given: numpy.ndarray, threads: int) -> numpy.ndarray:
    """The products of float32 (tokens, columns) with up to three matrices, side by side."""
    total = 0
    for task in tasks:
        if task:
            start, stop = rows_of(task)
            total += stop - start
    results = numpy.empty((len(given), total), numpy.float32)
    run(tasks, (address_of(given), len(given), address_of(results), numpy.int64(4), 4 * total), threads)
    return results


@numba.njit(cache=True)
def _multiply(task: int, kind: int, inputs: int, tokens: int, columns: int, outputs: int, threads: int) -> None:
    given, none = read_floats(inputs, kind, 0, tokens * columns).reshape(tokens, columns), numpy.int64(0)
    write_floats(products((task, none, none), given, threads).ravel(), outputs, kind, 0)


@numba.njit(cache=True)
def _look_up(task: int, numbers: int, count: int, outputs: int, row_bytes: int) -> None:
    start, stop = rows_of(task)
    for index, row in enumerate(numba.carray(pointer(numbers), count, numpy.int64)):
        if not start <= row < stop:
            raise IndexError("A token's id is out of the embeddings' range.")
        run_text(task, row, row + 1, 0, 0, outputs + index * row_bytes, 0)
