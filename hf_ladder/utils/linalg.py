"""Matrix products, on the fastest kernel that each device has for a precision, and other small tensor helpers."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from itertools import accumulate, pairwise
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hf_ladder.errors import LadderError

logger = logging.getLogger(__name__)


#: The functions by which a model may multiply two tensors, besides `linear` and `addmm`.
MATMULS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm}

#: Narrower strips skip more of the lower triangle, but each is a less efficient product.
_GRAM_STRIP = 512
#: Below these sizes, setting up oneDNN's kernel, or converting to bfloat16, costs more than it saves.
_ONEDNN_MIN_MULTIPLIES = 1 << 22
_BFLOAT16_MIN_MULTIPLIES = 1 << 26


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_instructions = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and has_instructions


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right` for two matrices, outside autograd."""
    is_large = left.numel() * right.shape[1] >= _ONEDNN_MIN_MULTIPLIES
    if left.is_cpu and left.dtype == torch.float32 and is_large and _onednn_works():
        return _onednn_matmul(left, right) if out is None else out.copy_(_onednn_matmul(left, right))
    return left @ right if out is None else torch.mm(left, right, out=out)


def _onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    """A float32 product by oneDNN, since torch's default BLAS leaves half of an AMD core idle."""
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache
def _onednn_works() -> bool:
    """Whether oneDNN's product is there and right. It is private to torch, so any release may drop or change it."""
    if not torch.backends.mkldnn.is_available():
        return False
    left = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
    right = torch.arange(12, dtype=torch.float32, device="cpu").view(3, 4)
    try:
        works = _onednn_matmul(left, right).tolist() == [[20, 23, 26, 29], [56, 68, 80, 92]]
    except (AttributeError, RuntimeError, TypeError):
        works = False
    if not works:
        logger.warning("This version of torch lacks a fast float32 product that hf_ladder uses, so it may run slower.")
    return works


def block_size(size: int, largest: int | None) -> int:
    """The columns of each of the fewest diagonal blocks that have at most `largest`. The last may have fewer."""
    return math.ceil(size / math.ceil(size / (largest or size)))


def square_blocks(stacked: Tensor) -> list[Tensor]:
    """Views of a matrix's diagonal blocks, if it is held as those alone, one under the other."""
    return [block[..., : block.shape[-2]] for block in stacked.split(stacked.shape[-1], -2)]


class Gram:
    """The running sum XᵀX in float32, or a stack of them. With `largest_block`, only its `square_blocks` are held."""

    def __init__(self, diagonal: Sequence[int], device: torch.device, largest_block: int | None = None) -> None:
        self._upper = torch.zeros(*diagonal, block_size(diagonal[-1], largest_block), device=device)

    def add(self, rows: Tensor, part: int | EllipsisType = ...) -> None:
        for upper, columns in zip(square_blocks(self._upper[part]), rows.split(self._upper.shape[-1], 1), strict=True):
            self._add_upper_triangle(upper, columns)

    @staticmethod
    def _add_upper_triangle(upper: Tensor, rows: Tensor) -> None:
        if rows.is_cuda and rows.element_size() == 2 and has_fast_bfloat16(rows.device):
            upper += torch.mm(rows.T, rows, out_dtype=torch.float32)
            return
        columns = rows.T.contiguous().float()
        for start in range(0, len(columns), _GRAM_STRIP):
            strip = slice(start, start + _GRAM_STRIP)
            upper[strip, start:] += matmul(columns[strip], columns[start:].T)

    def total(self) -> Tensor:
        """Mirror the upper triangle and return the sum. Nothing can be added afterwards."""
        for upper in square_blocks(self._upper):
            upper.triu_().add_(upper.triu(1).mT)
        return self._upper


class _FastMatmuls(TorchDispatchMode):
    def __init__(self, in_bfloat16: bool) -> None:
        super().__init__()
        self._in_bfloat16 = in_bfloat16

    def __torch_dispatch__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is torch.ops.aten.mm.default and args[0].dtype == torch.float32:
            return self._product(*args)
        if func is torch.ops.aten.addmm.default and not kwargs and args[0].dtype == torch.float32:
            return self._product(*args[1:]).add_(args[0])
        return func(*args, **(kwargs or {}))

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        if self._in_bfloat16 and left.numel() * right.shape[1] >= _BFLOAT16_MIN_MULTIPLIES:
            return (left.bfloat16() @ right.bfloat16()).float()
        return matmul(left, right)


def fast_matmuls(device: torch.device, in_bfloat16: bool = False) -> AbstractContextManager[object]:
    """Have a model on a CPU take its float32 products with `matmul`, and if asked, the large ones in bfloat16."""
    return _FastMatmuls(in_bfloat16 and has_fast_bfloat16(device)) if device.type == "cpu" else nullcontext()


def nonzero_quantile(values: Tensor, share: float) -> Tensor:
    """A quantile of what is not zero. Some models run every expert on every token, mostly with no gradient."""
    # Among a few values, a point between two would be drawn far up by an outlier.
    return values.masked_fill(values == 0, torch.nan).nanquantile(share, interpolation="lower").nan_to_num()


def is_finite(tensor: Tensor) -> bool:
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def require_finite(tensor: Tensor, what: str) -> None:
    if not is_finite(tensor):
        raise LadderError(f"{what} hold NaN or infinite values.")


def apportion(count: int, survivors: Tensor) -> Tensor:
    """Split `count` among groups in proportion to their survivors. The shares add up exactly."""
    # In Python's integers: for a stack of billions of weights, the products would overflow int64.
    totals = list(accumulate(survivors.tolist(), initial=0))
    reached = [total * count // max(1, totals[-1]) for total in totals]
    return torch.tensor([after - before for before, after in pairwise(reached)], device=survivors.device)
