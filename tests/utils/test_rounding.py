import pytest
import torch

from hf_ladder.utils.rounding import add_at_random


@pytest.mark.parametrize("change_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gaps", [-3, -0.2, 0.2, 3])
def test_a_sum_rounded_at_random_is_right_on_average_and_stays_near(gaps, dtype, change_dtype):
    generator = torch.Generator().manual_seed(0)
    weight = (0.05 * torch.randn(2, 512, 256, generator=generator)).to(dtype)
    weight[:, ::2] = 0
    gap = weight.float().abs() * torch.finfo(dtype).eps
    change = (gaps * gap).to(change_dtype)
    found = add_at_random(weight, change.clone(), generator)
    moved = found.float() - weight.float()
    assert found.dtype == dtype
    assert not found[:, ::2].any()
    assert moved.sum().item() == pytest.approx(change.float().sum().item(), rel=0.05)
    assert ((moved - change).abs() <= 2 * gap + 1e-7).all()
