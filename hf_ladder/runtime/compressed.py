"""The module that holds one compressed matrix."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_ladder.family.quantized import width_of
from hf_ladder.runtime.kernels.gpu import GpuProducts
from hf_ladder.runtime.products import Products
from hf_ladder.utils.tensor_store import Tensors


class Compressed(nn.Module):
    """The buffers of one target, as (outputs, inputs). A stack of experts is one tall matrix.

    The buffer `like` is empty. It has the dtype and the device that the model has been given.
    """

    _buffers: Any

    def __init__(self, shape: torch.Size, transposed: bool, experts: int | None) -> None:
        """`shape` is the parameter's own."""
        super().__init__()
        self.shape, self.transposed, self.experts = shape, transposed, experts
        self.columns = shape.numel() // (experts or 1) // shape[-1] if transposed else shape[-1]
        self.rows = shape.numel() // self.columns
        self._products: Products | None = None

    def hold(self, parts: Tensors, dtype: torch.dtype) -> None:
        """`dtype` is that of the products."""
        self._buffers, self._products = {}, None
        for name, part in parts.items():
            self.register_buffer(name, part)
        self._buffers["like"] = torch.empty(0, dtype=dtype, device=part.device)
        self._non_persistent_buffers_set.add("like")

    @property
    def like(self) -> Tensor:
        return self._buffers["like"]

    @property
    def products(self) -> Products:
        if self._products is None:
            self._products = self._kernels()(self._buffers, self.columns, self.like.dtype)
        return self._products

    def _kernels(self) -> type[Products]:
        if any(part.dtype == torch.float64 for part in self.buffers()):
            return Products
        if self.like.is_cpu:
            from hf_ladder.runtime.kernels.cpu import CpuProducts  # Numba is optional

            return CpuProducts
        return GpuProducts if self.like.is_cuda else Products

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Only values follow the model's dtype. The kernels take that of every other part on trust."""
        self._products = None
        for name, part in self._buffers.items():
            follows = name in ("values", "like")
            self._buffers[name] = convert(part) if follows else part.to(convert(part[:0]).device)
        return self

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_products": None}  # they hold addresses

    def extra_repr(self) -> str:
        parts = self._buffers
        layout = "nested bitmask" if "outer" in parts else "bitmask" if "mask" in parts else "dense"
        width = f", {width_of(parts['levels'])} bits" if "codes" in parts else ""
        return f"{tuple(self.shape)}, {layout}{width}"
