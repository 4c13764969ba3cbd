from functools import cache

import pytest
import torch

from hf_ladder.utils import linalg


def gone(left, right):
    raise AttributeError("'_OpNamespace' 'mkldnn' object has no attribute '_linear_pointwise'")


@pytest.mark.parametrize("operator", [None, gone, lambda left, right: (left @ right).flip(0)])
def test_products_are_right_whatever_becomes_of_the_private_operator(operator, monkeypatch, caplog):
    monkeypatch.setattr(linalg, "_onednn_works", cache(linalg._onednn_works.__wrapped__))
    if operator:
        monkeypatch.setattr(linalg, "_onednn_matmul", operator)
    left, right = torch.randn(2, 200, 200, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(linalg.matmul(left, right).double(), left.double() @ right.double(), rtol=0, atol=1e-3)
    assert ("may run slower" in caplog.text) == (operator is not None and torch.backends.mkldnn.is_available())


def test_shares_of_a_stack_with_billions_of_weights():
    survivors = torch.full((256,), 4096 * 7168)  # DeepSeek-V3's experts
    assert linalg.apportion(int(survivors.sum()) // 2, survivors).tolist() == [2048 * 7168] * 256
