"""From float32 to a checkpoint's dtype."""

import torch
from torch import Tensor


def saturate(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest finite value. Only float16 ends where a weight that makes up for others can reach."""
    limit = torch.finfo(dtype).max
    return (weight.clamp(-limit, limit) if dtype == torch.float16 else weight).to(dtype)


def round_at_random(weight: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Right on average, where rounding to the nearest would drop every small change. Zeros stay zero."""
    spacing = weight.abs().log2_().floor_().exp2_().mul_(torch.finfo(dtype).eps)
    noise = torch.rand(weight.shape, generator=generator, device=weight.device).sub_(0.5)
    return saturate(weight.addcmul(noise, spacing), dtype)
