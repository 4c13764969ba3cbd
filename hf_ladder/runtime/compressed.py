"""The module that holds one compressed matrix."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_ladder.errors import INFERENCE_ONLY, LadderError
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
        like = torch.empty(0, dtype=dtype, device=next(iter(parts.values())).device)
        self._buffers, self._products = parts | {"like": like}, None
        self._non_persistent_buffers_set.add("like")

    @property
    def like(self) -> Tensor:
        return self._buffers["like"]

    @property
    def products(self) -> Products:
        """They keep the tensors whose addresses they use, and are made anew once those have been replaced."""
        products, parts = self._products, self._buffers
        if (
            products is None
            or parts.get(products.largest) is not products.largest_part
            or parts["like"] is not products.like
        ):
            products = self._products = self._kernels()(dict(parts), self.columns)
        return products

    def _kernels(self) -> type[Products]:
        if any(part.dtype == torch.float64 for part in self.buffers()):
            return Products
        if self.like.is_cpu:
            from hf_ladder.runtime.kernels.cpu import CpuProducts  # Numba is optional

            return CpuProducts
        return GpuProducts if self.like.is_cuda else Products

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Only values follow the model's dtype. The kernels take that of every other part on trust."""
        self._products = None  # which would keep the old parts alive
        for name, part in self._buffers.items():
            follows = name in ("values", "like")
            self._buffers[name] = convert(part) if follows else part.to(convert(part[:0]).device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *options: object) -> None:
        """torch would copy the parts that fit and skip the others, and the kernels would then read out of bounds."""
        for name, part in self._buffers.items():
            if prefix + name in state and not torch.equal(state[prefix + name].to(part.device), part):
                raise LadderError(f"A compressed weight cannot be loaded over. Use ladder.select. {INFERENCE_ONLY}")

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_products": None}  # they hold addresses

    def extra_repr(self) -> str:
        parts = self._buffers
        if "codes" in parts:
            layout = f"{width_of(parts['levels'])}-bit codes" + " and a bitmask" * ("mask" in parts)
        else:
            layout = "nested bitmask" if "outer" in parts else "bitmask" if "mask" in parts else "dense"
        return f"{tuple(self.shape)}, {layout}"
