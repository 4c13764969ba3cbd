"""The grid and the choice of widths, against plain oracles."""

import itertools
import random

import pytest
import torch

from hf_ladder.quantization.grid import Rounder, fit_levels, profile, rounding_error
from hf_ladder.quantization.widths import Option, choose_widths
from hf_ladder.utils.bits import pack_codes, unpack_codes


@pytest.mark.parametrize("width", range(2, 9))
def test_codes_are_packed_lowest_bit_first_with_no_gaps(width):
    codes = torch.randint(2**width, (43,), dtype=torch.uint8, generator=torch.Generator().manual_seed(width))
    packed = pack_codes(codes, width)
    assert int.from_bytes(bytes(packed.tolist()), "little") == sum(
        code << width * n for n, code in enumerate(codes.tolist())
    )
    assert torch.equal(unpack_codes(packed, width, 11, 30), codes[11:41])


@pytest.mark.parametrize(("count", "error"), [(4, 0.1175), (8, 0.03454), (16, 0.009497), (32, 0.002499)])
def test_the_levels_for_normal_weights_are_as_good_as_maxs(count, error):
    """The mean squared errors of the best quantizers of a normal variable (Max, 1960)."""
    weight = torch.randn(1, 600, 600, generator=torch.Generator().manual_seed(0))
    histogram = profile(weight, weight != 0, torch.ones_like(weight), 3, keeps_outliers=False)["histogram"]
    levels, unit = fit_levels(histogram, count)
    measured = (Rounder(levels).nearest(weight / unit) * unit - weight).square().mean()
    assert measured == pytest.approx(error, rel=0.04)
    assert rounding_error(histogram, count) / weight.numel() == pytest.approx(error, rel=0.04)


@pytest.mark.parametrize("seed", range(10))
def test_widths_meet_the_budget_and_are_as_good_as_any_that_do(seed):
    draws = random.Random(seed)
    options = {}
    for name in "abcd":
        damage = 10 ** draws.uniform(0, 3)
        options[name] = {width: Option(100 * width, damage / 4**width) for width in range(2, 9)}
    budget = draws.randint(800, 3200)

    def totals(widths):
        return [sum(each) for each in zip(*(options[n][w] for n, w in zip(options, widths, strict=True)), strict=True)]

    best = min(damage for cost, damage in map(totals, itertools.product(range(2, 9), repeat=4)) if cost <= budget)
    cost, damage = totals(choose_widths(options, budget).values())
    assert cost <= budget
    assert damage == pytest.approx(best)
