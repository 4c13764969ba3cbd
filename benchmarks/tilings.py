"""Time the Triton kernel's tilings for one token, beside a dense product, at Llama-3.1-8B's shapes."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from triton.testing import do_bench

from hf_ladder.runtime.bitmask import compress
from hf_ladder.runtime.codes import compress_codes
from hf_ladder.runtime.kernels.gpu import GpuProducts, Tiling
from hf_ladder.utils.bits import pack

from .decoding.families import random_codes

SHAPES = ((14336, 4096), (4096, 14336), (4096, 4096), (1024, 4096))
#: The width of a code, which is 0 for 16-bit values, the share of survivors, and of exact weights.
LAYOUTS = ((0, 0.5, 0), (3, 0.4, 0.002), (4, 1, 0))
#: So that no matrix is found in the cache.
COPIES = 4


def random_matrix(shape: tuple[int, int], width: int, density: float, exact_share: float) -> dict[str, torch.Tensor]:
    mask, like = torch.rand(1, *shape) < density, {"like": torch.empty(0, dtype=torch.bfloat16)}
    if width:
        return compress_codes(random_codes(mask, width, exact_share).packed(), pack(mask)) | like
    return compress(torch.randn(int(mask.sum())).bfloat16(), pack(mask), *shape) | like


def microseconds(calls: list[Callable[[], object]]) -> str:
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return f"{1e3 * do_bench(graph.replay, warmup=1, rep=5, return_mode='median') / len(calls):.0f}"


def main() -> None:
    torch.set_default_device("cuda")
    for rows, columns in SHAPES:
        inputs, outputs = torch.randn(1, columns).bfloat16(), torch.empty(1, rows).bfloat16()
        dense = [
            partial(torch.nn.functional.linear, inputs, torch.randn(rows, columns).bfloat16()) for _ in range(COPIES)
        ]
        print(f"{rows} × {columns}: dense {microseconds(dense)}")
        for layout in LAYOUTS:
            matrices, times = [random_matrix((rows, columns), *layout) for _ in range(COPIES)], {}
            for sequences_at_once, run_bytes in product((2, 4, 8), (2, 4)):
                held = [GpuProducts(parts, columns) for parts in matrices]
                for each in held:
                    each.tiling = Tiling(
                        sequences_at_once, run_bytes, 1 << (columns // 8 // run_bytes - 1).bit_length()
                    )
                calls = [partial(each.multiply_directly, inputs, outputs, 1, range(rows)) for each in held]
                times[sequences_at_once, run_bytes] = microseconds(calls)
            print(f"  {layout}: {times}")


if __name__ == "__main__":
    main()
