"""Random compressed matrices, and checks of their products. Other processes and processors run these too."""

import math
import random
from dataclasses import replace

import torch

from hf_ladder.family.quantized import Quantized
from hf_ladder.runtime.bitmask import compress
from hf_ladder.runtime.codes import compress_codes
from hf_ladder.runtime.compressed import Compressed
from hf_ladder.runtime.kernels import gpu
from hf_ladder.runtime.weights import Weight
from hf_ladder.utils.bits import pack

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: Independent errors add up to more than this many times the root of their bounds' squares under once in ten million
#: times, by Hoeffding's inequality.
SPREAD = 6
#: cuBLAS may split a sum among its blocks of threads. A part is taken to have at least this many columns.
SPLIT_COLUMNS = 32


def unit(dtype):
    """The most by which one rounding changes a number, as a share of it."""
    return torch.finfo(dtype).eps / 2


def term_norms(inputs, matrix):
    """For each output, the root of its terms' squares. Their signs are random, so that is its typical size."""
    return (inputs.double().square() @ matrix.double().square().T).sqrt()


def short_sum_error(inputs, matrix):
    """What cuBLAS's default adds: the parts of a split sum, and their running total, may be held in 16 bits.

    The parts' squares add up to the whole's, and those of n running totals to (n + 1) / 2 times as much.
    """
    if inputs.dtype == torch.float32:
        return 0
    parts = math.ceil(inputs.shape[1] / SPLIT_COLUMNS)
    return SPREAD * unit(inputs.dtype) * math.sqrt(1 + (parts + 1) / 2) * term_norms(inputs, matrix)


def code_product_error(inputs, codes, expert):
    """The most that rounding can change the products with one expert, where the sums are in float32."""
    dtype, matrix = inputs.dtype, codes.weights()[expert].double()
    # At an exact weight, a kernel first counts a level, which is under 2 here, and then corrects that.
    counted = replace(codes, exact_values=codes.exact_values.abs().clamp(min=2)).weights()[expert]
    of_weights = unit(dtype) * term_norms(inputs, matrix.abs().clamp(min=torch.finfo(dtype).smallest_normal))
    of_sums = unit(torch.float32) * math.sqrt(matrix.shape[1] + 2) * term_norms(inputs, counted)
    # The CPU rounds inputs times column scales to int16. The scales here differ by a factor of three at most.
    of_inputs = 3 * 2**-16 * inputs.double().abs().amax(1, keepdim=True) * counted.double().norm(dim=1)
    of_result = unit(dtype) * (inputs.double() @ matrix.T).abs().clamp(min=torch.finfo(dtype).smallest_normal)
    return of_result + SPREAD * (of_weights**2 + of_sums**2 + of_inputs**2).sqrt()


def random_codes(shape, width, density, dtype, has_zero_level=False, place_dtype=torch.int32):
    mask = torch.rand(shape) < density
    levels = (torch.randint(1, 128, (2**width,)) * (torch.randint(2, (2**width,)) * 2 - 1)).to(torch.int8)
    levels[0] *= not has_zero_level
    places = (mask & (torch.rand(shape) < 0.01)).flatten().nonzero()[:, 0]
    return Quantized(
        mask=mask,
        codes=torch.randint(int(has_zero_level), 2**width, shape, dtype=torch.uint8) * mask,
        levels=levels,
        row_scales=(torch.rand(shape[0], shape[1]) / 100).bfloat16(),
        column_scales=(torch.rand(shape[0], shape[2]) + 0.5).bfloat16(),
        exact_places=places.to(place_dtype),
        exact_values=torch.randn(len(places)).to(dtype),
    )


def held_codes(codes, dtype):
    compressed = Compressed(codes.codes.shape, False, len(codes.codes))
    compressed.hold(compress_codes(codes.packed(), pack(codes.mask)), dtype)
    return compressed


def held_values(matrix):
    compressed = Compressed(matrix.shape, False, None)
    compressed.hold(compress(matrix[matrix != 0], pack(matrix != 0), *matrix.shape), matrix.dtype)
    return compressed


def check_codes(trials, heights=(1, 7, 16, 65), device="cpu", has_short_sums=False):
    """Every width and layout, odd shapes, empty matrices, and experts that begin inside a block of rows."""
    draws, seen = random.Random(0), set()
    torch.manual_seed(0)
    for trial in range(trials):
        shape = draws.choice([1, 3]), draws.choice(heights), draws.choice([1, 15, 63, 64, 65, 513])
        width, dtype, density = 2 + trial % 7, draws.choice(DTYPES), draws.choice([0, 0.1, 0.5, 0.9, 1])
        codes = random_codes(
            shape, width, density, dtype, draws.random() < 0.3, draws.choice([torch.int32, torch.long])
        )
        compressed, expert = held_codes(codes, dtype).to(device), draws.randrange(shape[0])
        seen.add((width, "mask" in compressed.products.parts))
        matrix = codes.weights()[expert].double()
        for tokens in (0, 1, 2, 5, 40):
            inputs = torch.randn(shape[2], tokens).to(dtype).T
            got = torch.nn.functional.linear(inputs.to(device), Weight.of(compressed)[expert]).cpu()
            allowed = code_product_error(inputs, codes, expert)
            if has_short_sums:
                allowed += short_sum_error(inputs, matrix)
            assert ((got - inputs.double() @ matrix.T).abs() <= allowed).all(), (trial, tokens)
    return seen


def check_values(trials, heights=(1, 2, 7, 65, 130), device="cpu", has_short_sums=False):
    """Odd shapes, empty rows and matrices, and every layout, against float64."""
    draws, layouts = random.Random(0), set()
    torch.manual_seed(0)
    for _ in range(trials):
        rows, columns = draws.choice(heights), draws.choice([1, 15, 63, 64, 65, 513, 1100])
        dtype, density = draws.choice(DTYPES), draws.choice([0, 0.02, 0.1, 0.5, 0.9, 1])
        matrix = (torch.randn(rows, columns) * (torch.rand(rows, columns) < density)).to(dtype)
        matrix[draws.randrange(rows)] *= draws.random() < 0.5
        compressed = held_values(matrix.to(device))
        layouts.add((len(compressed.products.parts), dtype))
        assert torch.equal(Weight.of(compressed).dense().cpu(), matrix)
        assert sum(part.nbytes for part in compressed.buffers()) <= matrix.nbytes
        for tokens in (0, 1, 3, 6, 20):
            inputs = torch.randn(columns, tokens).to(dtype).T
            got = torch.nn.functional.linear(inputs.to(device), Weight.of(compressed)).cpu()
            exact = inputs.double() @ matrix.double().T
            allowed = torch.finfo(dtype).eps * exact.abs() + 2e-4
            if has_short_sums:
                allowed += short_sum_error(inputs, matrix)
            assert got.shape == exact.shape
            assert ((got - exact).abs() <= allowed).all(), (rows, columns, dtype, tokens)
    return layouts


def check_triton():
    """For a process in which Triton interprets its kernels, which then take tensors on the CPU."""
    Compressed._kernels = lambda self: gpu.GpuProducts
    gpu.GpuProducts.tile_bytes = 1
    assert {parts for parts, _ in check_values(12, heights=(1, 3))} == {2, 4, 6}
    assert {has_mask for _, has_mask in check_codes(7, heights=(1, 3))} == {True, False}
    assert set(gpu._verdicts.values()) == {True}
