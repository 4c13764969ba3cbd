"""Random compressed matrices, and checks of their products. Other processes and processors run these too."""

import random

import torch

from hf_ladder.family.quantized import Quantized
from hf_ladder.runtime.bitmask import compress
from hf_ladder.runtime.codes import compress_codes
from hf_ladder.runtime.compressed import Compressed
from hf_ladder.runtime.kernels import gpu
from hf_ladder.runtime.weights import Weight
from hf_ladder.utils.bits import pack

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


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


def check_codes(trials, heights=(1, 7, 16, 65), device="cpu"):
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
            # Both the weights and the result may be rounded to the dtype, and the inputs to 16 bits.
            allowed = 2 * max(torch.finfo(dtype).eps, 1e-4) * (inputs.double().abs() + 1) @ (matrix.abs() + 0.01).T
            assert ((got - inputs.double() @ matrix.T).abs() <= allowed).all(), (trial, tokens)
    return seen


def check_values(trials, heights=(1, 2, 7, 65, 130), device="cpu"):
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
            torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-4)
    return layouts


def check_triton():
    """For a process in which Triton interprets its kernels, which then take tensors on the CPU."""
    Compressed._kernels = lambda self: gpu.GpuProducts
    gpu.GpuProducts.tile_bytes = 1
    assert {parts for parts, _ in check_values(12, heights=(1, 3))} == {2, 4, 6}
    assert {has_mask for _, has_mask in check_codes(7, heights=(1, 3))} == {True, False}
    assert set(gpu._verdicts.values()) == {True}
