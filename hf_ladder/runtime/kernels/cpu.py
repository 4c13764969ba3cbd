"""Products with a compressed matrix on a CPU. Numba compiles the kernels on first use, and caches the result."""

import threading

import numba
import torch
from torch import Tensor

from hf_ladder.runtime.bitmask import padded
from hf_ladder.runtime.kernels import codes, values
from hf_ladder.utils.linalg import matmul
from hf_ladder.utils.tensor_store import Tensors

#: Rows are expanded this many bytes at a time, so that the product finds them in the cache.
_TILE_BYTES = 4 << 20

_local = threading.local()


@torch.compiler.disable
def multiply(inputs: Tensor, parts: Tensors, rows: range) -> Tensor:
    """`inputs` (tokens, columns) times the transpose of some rows of the matrix."""
    tokens, columns = inputs.shape
    kernels, threads = codes if "codes" in parts else values, _threads()
    if tokens <= kernels.DIRECT_TOKENS:
        return kernels.multiply(inputs, parts, rows, threads)
    width = padded(columns)
    inputs = torch.nn.functional.pad(inputs, (0, width - columns)) if width > columns else inputs
    step = padded(max(_TILE_BYTES // (width * inputs.element_size()), tokens))
    tile, outputs = inputs.new_empty(min(step, len(rows)), width), inputs.new_empty(tokens, len(rows))
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        kernels.expand(tile, parts, some, threads)
        outputs[:, first : first + step] = matmul(inputs, tile[: len(some)].T)
    return outputs


def _threads() -> int:
    """As many as torch uses: the two share a pool, which is slow to change its size."""
    wanted = torch.get_num_threads()
    if getattr(_local, "wanted", None) != wanted:
        _local.wanted, _local.threads = wanted, min(wanted, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(_local.threads)
        torch.set_num_threads(wanted)  # starting Numba's threads resets it
    return _local.threads
