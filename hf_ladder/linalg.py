"""Matrix products, on the fastest kernel that each device has for a precision."""

import torch
from torch import Tensor

_GRAM_STRIP = 512
_ONEDNN_MIN_MULTIPLIES = 1 << 22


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
    """The running sum XᵀX in float32. Only the upper triangle is multiplied out."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)

    def add(self, rows: Tensor) -> None:
        if rows.is_cuda and rows.element_size() == 2 and has_fast_bfloat16(rows.device):
            self._upper += torch.mm(rows.T, rows, out_dtype=torch.float32)
            return
        columns = rows.T.float().contiguous()
        for start in range(0, len(columns), _GRAM_STRIP):
            strip = slice(start, start + _GRAM_STRIP)
            self._upper[strip, start:] += matmul(columns[strip], columns[start:].T)

    def total(self) -> Tensor:
        return self._upper.triu().add_(self._upper.triu(1).T)
