import pytest
import torch

from hf_ladder.utils.rounding import round_at_random


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [1.0, -1.0, 1.5])
@pytest.mark.parametrize("gaps", [-0.3, 0, 0.002, 0.3])
def test_rounding_at_random_is_right_on_average_and_picks_a_neighbour(gaps, start, dtype):
    gap = torch.finfo(dtype).eps
    weight = torch.full((2, 20_000, 16), start + gaps * gap)
    found = round_at_random(weight, dtype, torch.Generator().manual_seed(0))
    assert found.dtype == dtype
    assert (found.double().mean().item() - start) / gap == pytest.approx(gaps, rel=0.1, abs=0)
    assert ((found.float() - weight).abs() < gap).all()
