import pytest
import torch

from hf_ladder.utils.bits import picked


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("share", [0, 0.5])
def test_picking_is_masked_select_in_any_layout(dtype, share):
    torch.manual_seed(0)
    tensor, places = torch.randint(3, (2, 7, 5)).to(dtype).mT, torch.rand(2, 5, 7) < share
    assert torch.equal(picked(tensor, places).view(torch.uint8), tensor.masked_select(places).view(torch.uint8))
