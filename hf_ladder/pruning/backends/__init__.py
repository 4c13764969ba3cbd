"""Local pruning rules: (weights, statistics, mask, count) to (weights, mask). They know tensors only."""

import torch

from hf_ladder.pruning.backends.admm import Admm
from hf_ladder.pruning.backends.base import Backend, Factors
from hf_ladder.pruning.backends.experts import PerExpert
from hf_ladder.pruning.backends.fisher import Fisher
from hf_ladder.pruning.backends.magnitude import Magnitude
from hf_ladder.pruning.backends.sparsegpt import SparseGpt
from hf_ladder.pruning.backends.wanda import Wanda

__all__ = ["Admm", "Backend", "Factors", "Fisher", "Magnitude", "PerExpert", "SparseGpt", "Wanda", "make_backend"]


def make_backend(name: str, product_dtype: torch.dtype = torch.float32) -> Backend:
    if name == "fisher":
        return Fisher(product_dtype=product_dtype)
    return {"admm": Admm, "sparsegpt": SparseGpt, "wanda": Wanda, "magnitude": Magnitude}[name]()
