"""From float32 to a checkpoint's dtype."""

import torch
from torch import Tensor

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
    """Right on average, where rounding to the nearest would drop every small change. Zeros stay zero."""
    return saturate(weight.addcmul(*_rounding_noise(weight, dtype, generator)), dtype)


def add_at_random(weight: Tensor, change: Tensor, generator: torch.Generator) -> Tensor:
    """Their sum, rounded at random to `weight`'s 16-bit dtype. `change` is used up."""
    if change.dtype != weight.dtype or weight.dtype != torch.bfloat16:
        return round_at_random(weight.float().add_(change), weight.dtype, generator)
    # The addition's own rounding will do, with no float32 copy, whose passes would take most of a repair.
    return change.addcmul_(*_rounding_noise(weight, weight.dtype, generator)).add_(weight)


def _rounding_noise(weight: Tensor, dtype: torch.dtype, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Two factors whose product is uniform over the gap between two values of `dtype`, at each float32 or bfloat16."""
    as_integers, exponent_bits = (torch.int32, 0x7F800000) if weight.dtype == torch.float32 else (torch.int16, 0x7F80)
    powers_of_two = (weight.view(as_integers) & exponent_bits).view(weight.dtype)
    # Drawing for each weight would take longer than all the rest, so the rows read one run of draws, each further on.
    rows, columns = weight.shape[:-1].numel(), weight.shape[-1:].numel()
    draws = torch.rand(_ROW_SHIFT * rows + columns, generator=generator, device=weight.device)
    draws = draws.sub_(0.5).mul_(torch.finfo(dtype).eps).to(weight.dtype)
    return powers_of_two, draws.as_strided((rows, columns), (_ROW_SHIFT, 1)).view(weight.shape)
