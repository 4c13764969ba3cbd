"""From float32 to a checkpoint's dtype."""

import torch
from torch import Tensor

#: Each row reads the draws this much further on than the last. More makes rows less alike, but needs more draws.
_ROW_SHIFT = 16


def saturate(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest finite value. Only float16 ends where a weight that makes up for others can reach."""
    limit = torch.finfo(dtype).max
    return (weight.clamp(-limit, limit) if dtype == torch.float16 else weight).to(dtype)


def is_cast_of(tensor: Tensor, source: Tensor) -> bool:
    """Whether `tensor` is `source` after conversions of its dtype alone, such as `.half().float()`."""
    half, bfloat = torch.float16, torch.bfloat16
    for conversions in ((), (half,), (bfloat,), (half, bfloat), (bfloat, half)):
        converted = source
        for dtype in (*conversions, tensor.dtype):
            converted = converted.to(dtype)
        if torch.equal(converted, tensor):
            return True
    return False


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def round_at_random(weight: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round stochastically, since rounding to the nearest would drop every small change. Zeros stay zero.

    Random bits are added to those of the float32 `weight` that `dtype` lacks, and carry over with the right chance.
    """
    gap = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    # Drawing for each weight would take longer than all the rest, so the rows read one run of draws, each further on.
    rows, columns = weight.shape[:-1].numel(), weight.shape[-1:].numel()
    draws = torch.randint(
        gap, (_ROW_SHIFT * rows + columns,), generator=generator, dtype=torch.int32, device=weight.device
    )
    noise = draws.as_strided((rows, columns), (_ROW_SHIFT, 1)).view(weight.shape)
    return saturate(weight.view(torch.int32).add(noise).bitwise_and_(-gap).view(torch.float32), dtype)
