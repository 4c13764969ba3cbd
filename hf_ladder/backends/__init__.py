"""Local pruning rules: (weights, statistics, mask, count) to (weights, mask). They know tensors only."""

import torch

from .admm import Admm
from .base import Backend, Factors
from .experts import PerExpert
from .fisher import Fisher
from .magnitude import Magnitude
from .sparsegpt import SparseGpt
from .wanda import Wanda

__all__ = ["Admm", "Backend", "Factors", "Fisher", "Magnitude", "PerExpert", "SparseGpt", "Wanda", "make_backend"]


def make_backend(name: str, product_dtype: torch.dtype = torch.float32) -> Backend:
    if name == "fisher":
        return Fisher(product_dtype=product_dtype)
    return {"admm": Admm, "sparsegpt": SparseGpt, "wanda": Wanda, "magnitude": Magnitude}[name]()
