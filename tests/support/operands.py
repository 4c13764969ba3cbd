"""Counting what the operations with hidden costs are given, so that no test needs a tensor of gigabytes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_ladder.utils import bits


class LargestOperands(TorchDispatchMode):
    """`indices` has, for each such operation, the most int64 values that one call could make on CUDA."""

    def __init__(self, monkeypatch, at_once):
        super().__init__()
        monkeypatch.setattr(bits, "ELEMENTS_AT_ONCE", at_once)
        self.indices = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, count = func.overloadpacket.__name__, 0
        if name in ("masked_select", "nonzero"):
            count = args[0].numel() * args[0].ndim
        elif name in ("count_nonzero", "cumsum") or (name == "sum" and args[0].dtype == torch.bool):
            count = args[0].numel()
        if count:
            self.indices[name] = max(count, self.indices.get(name, 0))
        return func(*args, **(kwargs or {}))
