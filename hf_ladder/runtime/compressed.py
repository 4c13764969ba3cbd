"""The module that holds one compressed matrix."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_ladder.errors import INFERENCE_ONLY, LadderError
from hf_ladder.family.family import Family
from hf_ladder.family.quantized import width_of
from hf_ladder.rung_names import RungName
from hf_ladder.runtime.bitmask import compress
from hf_ladder.runtime.codes import compress_codes
from hf_ladder.runtime.kernels.gpu import GpuProducts
from hf_ladder.runtime.layout import Layout
from hf_ladder.runtime.products import Products
from hf_ladder.utils.bits import pack, picked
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

    def load(self, family: Family, rung: RungName, name: str, device: torch.device, dtype: torch.dtype) -> None:
        """Hold a rung's tensor. Files keep survivors in the runtime's own order, so most are never made dense."""
        if name in family.quantized:
            self.hold(self._parts_of_codes(family, rung, name, device), dtype)
            return
        if family.shared_values or self.transposed:
            kept = self._oriented(family.mask(rung, name, device)).contiguous()
            values, mask = picked(self._oriented(family.tensor(rung, name, device)), kept), pack(kept)
        else:
            values, mask = family.section(rung, name, "values"), family.packed_mask(rung, name, device)
        self.hold(compress(values.to(device, dtype), mask, self.rows, self.columns), dtype)

    def _oriented(self, tensor: Tensor) -> Tensor:
        return tensor.view(self.experts or 1, -1, tensor.shape[-1]).mT if self.transposed else tensor

    def _parts_of_codes(self, family: Family, rung: RungName, name: str, device: torch.device) -> Tensors:
        stored = family.packed(rung, name)
        if len(stored["row_scales"]) != (self.experts or 1):
            raise LadderError("The family is damaged: its scales do not fit the model's experts.")
        if self.transposed:
            codes = family.codes(rung, name, device).transposed()
            return compress_codes(codes.packed(), pack(codes.mask))
        return compress_codes(stored, family.packed_mask(rung, name, device))

    def hold(self, parts: Tensors, dtype: torch.dtype) -> None:
        """Take these parts as the buffers. `dtype` is that of the products."""
        like = torch.empty(0, dtype=dtype, device=next(iter(parts.values())).device)
        self._buffers, self._products = parts | {"like": like}, None
        self._non_persistent_buffers_set.add("like")

    @property
    def like(self) -> Tensor:
        return self._buffers["like"]

    @property
    def products(self) -> Products:
        """The kernels for the present buffers. They use addresses, so they are made anew once those are replaced."""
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
        """Move the parts, and convert only the values: the kernels take every other part's dtype on trust."""
        self._products = None  # which would keep the old parts alive
        for name, part in self._buffers.items():
            follows = name in ("values", "like")
            self._buffers[name] = convert(part) if follows else part.to(convert(part[:0]).device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *options: object) -> None:
        """Refuse other parts. torch would copy only those that fit, and the kernels would then read out of bounds."""
        for name, part in self._buffers.items():
            if prefix + name in state and not torch.equal(state[prefix + name].to(part.device), part):
                raise LadderError(f"A compressed weight cannot be loaded over. Use ladder.select. {INFERENCE_ONLY}")

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_products": None}  # they hold addresses

    def extra_repr(self) -> str:
        parts = self._buffers
        layout = Layout.of(parts)
        bits = f"{width_of(parts['levels'])}-bit " if layout.is_quantized else ""
        return f"{tuple(self.shape)}, {bits}{layout.name.lower().replace('_', ' ')}"
