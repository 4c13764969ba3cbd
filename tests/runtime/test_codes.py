"""The kernels for quantized matrices, against float64."""

import pytest
import torch

from hf_ladder.runtime.weights import Weight
from tests.support.matrices import DTYPES, held_codes, random_codes

pytestmark = pytest.mark.slow  # the kernels take long to compile


def product(inputs, codes, dtype=torch.float32):
    return torch.nn.functional.linear(inputs, Weight.of(held_codes(codes, dtype))[0])


@pytest.mark.parametrize("columns", [576, 8192])
def test_an_outlier_in_the_inputs_does_not_coarsen_the_rest(columns):
    torch.manual_seed(0)
    codes, inputs = random_codes((1, 64, columns), 3, 0.4, torch.float32), torch.randn(1, columns)
    inputs[0, 5] = 1e5
    got, wanted = product(inputs, codes), inputs @ codes.weights()[0].T
    unreached = ~codes.mask[0, :, 5]
    assert (got - wanted)[0, unreached].norm() < 1e-3 * wanted[0, unreached].norm()


def test_the_largest_levels_and_inputs_do_not_overflow():
    codes = random_codes((1, 2, 30_000), 2, 1, torch.float32)
    codes.levels.fill_(-127)
    inputs = 1 / codes.column_scales.float()
    got = product(inputs, codes)
    torch.testing.assert_close(got, inputs @ codes.weights()[0].T, rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_gives_results_that_are_not(bad, dtype):
    inputs = torch.tensor([[1, bad, 1], [1, 1, 1], [0, 0, 0]], dtype=dtype)
    got = product(inputs, random_codes((1, 4, 3), 3, 1, dtype), dtype)
    assert got.isfinite().tolist() == [[False] * 4, [True] * 4, [True] * 4]
    assert not got[2].any()
