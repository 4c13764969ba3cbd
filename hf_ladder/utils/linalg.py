"""Matrix products, on the fastest kernel that each device has for a precision."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_GRAM_STRIP = 512
_ONEDNN_MIN_MULTIPLIES = 1 << 22
_NARROW_MIN_MULTIPLIES = 1 << 26


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, outside autograd."""
    if (
        left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * right.shape[1] >= _ONEDNN_MIN_MULTIPLIES
        and torch.backends.mkldnn.is_available()
    ):
        # The same float32 arithmetic, but torch's default BLAS leaves half of an AMD core idle.
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


class Gram:
    """The running sum XᵀX in float32, or a stack of them. Only the upper triangle is multiplied out."""

    def __init__(self, diagonal: Sequence[int], device: torch.device) -> None:
        self._upper = torch.zeros(*diagonal, diagonal[-1], device=device)

    def add(self, rows: Tensor, part: int | EllipsisType = ...) -> None:
        upper = self._upper[part]
        if rows.is_cuda and rows.element_size() == 2 and has_fast_bfloat16(rows.device):
            upper += torch.mm(rows.T, rows, out_dtype=torch.float32)
            return
        columns = rows.T.float().contiguous()
        for start in range(0, len(columns), _GRAM_STRIP):
            strip = slice(start, start + _GRAM_STRIP)
            upper[strip, start:] += matmul(columns[strip], columns[start:].T)

    def total(self) -> Tensor:
        """The sum is used up."""
        return self._upper.triu_().add_(self._upper.triu(1).mT)


class _QuickProducts(TorchDispatchMode):
    def __init__(self, narrow: bool) -> None:
        super().__init__()
        self._narrow = narrow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default and args[0].dtype == torch.float32:
            left, right = args
            if self._narrow and left.numel() * right.shape[1] >= _NARROW_MIN_MULTIPLIES:
                return (left.bfloat16() @ right.bfloat16()).float()
            return matmul(left, right)
        if func is torch.ops.aten.addmm.default and not kwargs and args[0].dtype == torch.float32:
            return matmul(*args[1:]).add_(args[0])
        return func(*args, **(kwargs or {}))


def quick_products(device: torch.device, narrow: bool = False) -> AbstractContextManager[Any]:
    """Have a model on a CPU take its float32 products with `matmul` or, if `narrow`, the large ones in bfloat16."""
    return _QuickProducts(narrow and has_fast_bfloat16(device)) if device.type == "cpu" else nullcontext()
