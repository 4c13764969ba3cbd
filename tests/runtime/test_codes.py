"""The kernels for quantized matrices, against float64."""

import random

import pytest
import torch

from hf_ladder.family.quantized import Quantized
from hf_ladder.runtime.kernels import cpu as kernels
from hf_ladder.runtime.weights import Compressed

pytestmark = pytest.mark.slow  # the kernels take long to compile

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


def held(codes, dtype):
    compressed = Compressed(codes.codes.shape, False, len(codes.codes))
    compressed.fill_codes(codes, dtype)
    return compressed


def check_products(trials):
    """Every width and layout, odd shapes, empty matrices, and experts that begin inside a block of rows."""
    draws, seen = random.Random(0), set()
    torch.manual_seed(0)
    for trial in range(trials):
        shape = draws.choice([1, 3]), draws.choice([1, 7, 16, 65]), draws.choice([1, 15, 63, 64, 65, 513])
        width, dtype, density = 2 + trial % 7, draws.choice(DTYPES), draws.choice([0, 0.1, 0.5, 0.9, 1])
        codes = random_codes(
            shape, width, density, dtype, draws.random() < 0.3, draws.choice([torch.int32, torch.long])
        )
        compressed, expert = held(codes, dtype), draws.randrange(shape[0])
        seen.add((width, "mask" in compressed.parts))
        matrix = codes.weights()[expert].double()
        for tokens in (0, 1, 2, 5, 40):
            inputs = torch.randn(shape[2], tokens).to(dtype).T
            got = torch.nn.functional.linear(inputs, compressed.whole()[expert])
            # Both the weights and the result may be rounded to the dtype, and the inputs to 16 bits.
            allowed = 2 * max(torch.finfo(dtype).eps, 1e-4) * (inputs.double().abs() + 1) @ (matrix.abs() + 0.01).T
            assert ((got - inputs.double() @ matrix.T).abs() <= allowed).all(), (trial, tokens)
    assert len(seen) == 14


@pytest.mark.parametrize("threads", [1, 2])
def test_products(threads, monkeypatch):
    monkeypatch.setattr(kernels, "_TILE_BYTES", 1)
    torch.set_num_threads(threads)
    try:
        check_products(200)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("columns", [576, 8192])
def test_an_outlier_in_the_inputs_does_not_coarsen_the_rest(columns):
    torch.manual_seed(0)
    codes, inputs = random_codes((1, 64, columns), 3, 0.4, torch.float32), torch.randn(1, columns)
    inputs[0, 5] = 1e5
    got, wanted = (
        torch.nn.functional.linear(inputs, held(codes, torch.float32).whole()[0]),
        inputs @ codes.weights()[0].T,
    )
    unreached = ~codes.mask[0, :, 5]
    assert (got - wanted)[0, unreached].norm() < 1e-3 * wanted[0, unreached].norm()


def test_the_largest_levels_and_inputs_do_not_overflow():
    codes = random_codes((1, 2, 30_000), 2, 1, torch.float32)
    codes.levels.fill_(-127)
    inputs = 1 / codes.column_scales.float()
    got = torch.nn.functional.linear(inputs, held(codes, torch.float32).whole()[0])
    torch.testing.assert_close(got, inputs @ codes.weights()[0].T, rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_gives_results_that_are_not(bad, dtype):
    inputs = torch.tensor([[1, bad, 1], [1, 1, 1], [0, 0, 0]], dtype=dtype)
    got = torch.nn.functional.linear(inputs, held(random_codes((1, 4, 3), 3, 1, dtype), dtype).whole()[0])
    assert got.isfinite().tolist() == [[False] * 4, [True] * 4, [True] * 4]
    assert not got[2].any()
