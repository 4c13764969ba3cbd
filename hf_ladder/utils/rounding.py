"""From float32 to a checkpoint's dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor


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
    """Right on average, where rounding to the nearest would drop every small change. Zeros stay zero."""
    if dtype == torch.bfloat16:
        return _truncated_with_noise(weight, generator)
    spacing = weight.abs().log2_().floor_().exp2_().mul_(torch.finfo(dtype).eps)
    noise = torch.rand(weight.shape, generator=generator, device=weight.device).sub_(0.5)
    return saturate(weight.addcmul(noise, spacing), dtype)


def _truncated_with_noise(weight: Tensor, generator: torch.Generator) -> Tensor:
    """A bfloat16 is the upper half of a float32, so random bits in the lower half carry over with the right chance."""

    def random_bits(shape: Sequence[int]) -> Tensor:
        return torch.randint(1 << 16, shape, generator=generator, dtype=torch.int32, device=weight.device)

    # Any two weights get independent bits this way, and drawing for each would take longer than all the rest.
    noise = random_bits((*weight.shape[:-1], 1)) ^ random_bits(weight.shape[-1:])
    return noise.add_(weight.view(torch.int32)).view(torch.bfloat16)[..., 1::2]
