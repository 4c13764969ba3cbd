"""Quantizing one target matrix, or one stack of experts, at a given width."""

import math
from functools import partial
from typing import cast

import torch

from hf_ladder.family.quantized import Quantized, place_dtype
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends.experts import of_expert
from hf_ladder.pruning.backends.fisher import Eigenbasis, responder
from hf_ladder.pruning.quantization.grid import Profile, as_scales, fit_levels, outer, profile
from hf_ladder.pruning.quantization.rounding import Curvature, round_matrix
from hf_ladder.pruning.state import SearchState
from hf_ladder.runtime.codes import code_bytes
from hf_ladder.utils.linalg import require_finite
from hf_ladder.utils.rounding import saturate

#: Giving up a level also makes the others lopsided, so it costs about this many times its share of a bit.
_LOST_LEVEL_FACTOR = 2


def level_count(target: Target, survivors: int, width: int) -> int:
    """The levels that survivors may take. With few zeros, it pays to give them one of the codes and hold no mask."""
    if survivors == target.size:
        return 2**width
    with_mask, without = (code_bytes(target.stack_shape, survivors, width, has_mask) for has_mask in (True, False))
    lost_bits = -_LOST_LEVEL_FACTOR * math.log2(1 - 2**-width) * survivors
    return 2**width - 1 if without + lost_bits / 8 < with_mask else 2**width


def bytes_at(target: Target, survivors: int, width: int) -> int:
    """Without the exact weights."""
    has_mask = survivors < target.size and level_count(target, survivors, width) == 2**width
    return code_bytes(target.stack_shape, survivors, width, has_mask)


def profile_of(state: SearchState, target: Target, width: int) -> Profile:
    shape, (inputs, outputs) = target.stack_shape, state.factors(target)
    importance = outer(outputs["scale"][..., : shape[1]].square(), inputs["scale"].square())
    return profile(target.read().view(shape), state.mask(target).view(shape), importance.view(shape), width)


def quantize_matrix(state: SearchState, target: Target, found: Profile, width: int, iterations: int) -> Quantized:
    shape = target.stack_shape
    weight, mask, size = target.read().view(shape), state.mask(target).view(shape), shape[1] * shape[2]
    levels, unit = fit_levels(found["histogram"], level_count(target, state.survivors(target), width))
    levels, places = levels.to(weight.device), found["outliers"].sort().values
    rows, columns = as_scales(found["row_scales"] * unit), as_scales(found["column_scales"])
    codes, exact_values = torch.empty_like(mask, dtype=torch.uint8), []
    for expert in range(shape[0]):
        exact = places[places // size == expert] - expert * size
        steps, curvature = outer(rows[expert], columns[expert]), _curvature(state, target, expert)
        codes[expert], values = round_matrix(weight[expert], mask[expert], steps, levels, exact, curvature, iterations)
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


def _curvature(state: SearchState, target: Target, expert: int) -> Curvature:
    factors = state.factors(target)
    inputs, outputs = (
        cast(Eigenbasis, each if target.experts is None else of_expert(each, expert)) for each in factors
    )
    scale = torch.outer(outputs["scale"][: target.stack_shape[1]], inputs["scale"])
    return Curvature(scale, partial(responder, inputs, outputs))
