"""Quantizing one target matrix, or one stack of experts, at a given width."""

import math
from functools import partial
from typing import cast

import torch

from hf_ladder.curvature.curvature import Curvature
from hf_ladder.curvature.factoriser import of_expert
from hf_ladder.curvature.kronecker import Eigenbasis, responder
from hf_ladder.family.quantized import Quantized, place_dtype
from hf_ladder.models.targets import Target
from hf_ladder.quantization.grid import Profile, as_scales, fit_levels, outer, profile
from hf_ladder.quantization.rounding import ErrorCost, round_matrix
from hf_ladder.rung import Masks
from hf_ladder.runtime.codes import code_bytes
from hf_ladder.utils.linalg import require_finite
from hf_ladder.utils.rounding import saturate

#: Giving up a level also makes the others lopsided, so it costs about this many times its share of a bit.
_LOST_LEVEL_FACTOR = 2


def level_count(target: Target, survivors: int, width: int) -> int:
    """Count the levels that survivors may take. With few zeros, it pays to give those a code, and hold no mask."""
    if survivors == target.size:
        return 2**width
    with_mask, without = (code_bytes(target.stack_shape, survivors, width, has_mask) for has_mask in (True, False))
    lost_bits = -_LOST_LEVEL_FACTOR * math.log2(1 - 2**-width) * survivors
    return 2**width - 1 if without + lost_bits / 8 < with_mask else 2**width


def bytes_at(target: Target, survivors: int, width: int) -> int:
    """Count the target's bytes at this `width`, without its exact weights."""
    has_mask = survivors < target.size and level_count(target, survivors, width) == 2**width
    return code_bytes(target.stack_shape, survivors, width, has_mask)


def profile_of(target: Target, masks: Masks, curvature: Curvature, width: int) -> Profile:
    """Find the target's scales, its outliers at this `width`, and how its other survivors are spread."""
    shape, (inputs, outputs) = target.stack_shape, curvature.of(target)
    importance = outer(outputs["scale"][..., : shape[1]].square(), inputs["scale"].square())
    return profile(target.read().view(shape), masks[target].view(shape), importance.view(shape), width)


def quantize_matrix(
    target: Target, masks: Masks, curvature: Curvature, found: Profile, width: int, iterations: int
) -> Quantized:
    """Fit levels to the profile that was `found`, and choose one for each survivor. The model is not changed."""
    shape = target.stack_shape
    weight, mask, size = target.read().view(shape), masks[target].view(shape), shape[1] * shape[2]
    levels, unit = fit_levels(found["histogram"], level_count(target, masks.survivors(target), width))
    levels, places = levels.to(weight.device), found["outliers"].sort().values
    rows, columns = as_scales(found["row_scales"] * unit), as_scales(found["column_scales"])
    codes, exact_values = torch.empty_like(mask, dtype=torch.uint8), []
    for expert in range(shape[0]):
        exact = places[places // size == expert] - expert * size
        steps, cost = outer(rows[expert], columns[expert]), _error_cost(target, curvature, expert)
        codes[expert], values = round_matrix(weight[expert], mask[expert], steps, levels, exact, cost, iterations)
        exact_values.append(values)
    zeros = 2**width - len(levels)  # one or none
    require_finite(torch.cat([*exact_values, rows.flatten(), columns.flatten()]), f"The scales of {target.name}")
    return Quantized(
        mask=mask,
        codes=codes.add_(zeros).mul_(mask),
        levels=torch.nn.functional.pad(levels, (zeros, 0)),
        row_scales=rows,
        column_scales=columns,
        exact_places=places.to(place_dtype(target.size)),
        exact_values=saturate(torch.cat(exact_values), target.dtype),
    )


def _error_cost(target: Target, curvature: Curvature, expert: int) -> ErrorCost:
    factors = curvature.of(target)
    inputs, outputs = (
        cast(Eigenbasis, each if target.experts is None else of_expert(each, expert)) for each in factors
    )
    scale = torch.outer(outputs["scale"][: target.stack_shape[1]], inputs["scale"])
    return ErrorCost(scale, partial(responder, inputs, outputs))
