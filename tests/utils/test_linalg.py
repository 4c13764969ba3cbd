from importlib.util import module_from_spec

import pytest
import torch

from hf_ladder.utils import linalg


def gone(*arguments):
    raise AttributeError("'_OpNamespace' 'mkldnn' object has no attribute '_linear_pointwise'")


@pytest.mark.parametrize("operator", [None, gone, lambda left, right, *rest: (left @ right.T).flip(0)])
def test_products_are_right_whatever_becomes_of_the_private_operator(operator, monkeypatch, caplog):
    fresh = module_from_spec(linalg.__spec__)  # which has not tried the operator yet
    linalg.__spec__.loader.exec_module(fresh)
    if operator:
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    left, right = torch.randn(2, 200, 200, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(fresh.matmul(left, right).double(), left.double() @ right.double(), rtol=0, atol=1e-3)
    assert ("may run slower" in caplog.text) == (operator is not None and torch.backends.mkldnn.is_available())


def test_shares_of_a_stack_with_billions_of_weights():
    survivors = torch.full((256,), 4096 * 7168)  # DeepSeek-V3's experts
    assert linalg.apportion(int(survivors.sum()) // 2, survivors).tolist() == [2048 * 7168] * 256
