"""Quantizing the embeddings and the head. Their rows have no bearing on each other, so they go a few at a time."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from hf_ladder.family.quantized import Quantized, place_dtype
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import find_head, pinned
from hf_ladder.losses.objective import Objective
from hf_ladder.models.modes import holding
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends.fisher import Eigenbasis, Fisher, rotate
from hf_ladder.pruning.curvature.slices import SLICE_TOKENS, sweep_order
from hf_ladder.pruning.quantization.grid import Rounder, as_scales, fit_levels, outer, profile
from hf_ladder.pruning.quantization.rounding import Curvature, round_matrix
from hf_ladder.pruning.state import SearchState
from hf_ladder.utils.distributed import ALONE
from hf_ladder.utils.linalg import Gram, matmul
from hf_ladder.utils.rounding import saturate

#: The KL, in nats a token, that the embeddings and the head may add between them.
TOLERANCE = 0.025
_WEIGHTS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 25}
#: The levels and the column scales are fitted to about this many weights.
_SAMPLED_WEIGHTS = 1 << 22
HEAD_ITERATIONS = 12
#: A row's largest weight is at most this many of its steps. The highest level is 127, so it may be clipped a little.
_REACH = 170.0


def quantize_end(state: SearchState, end: Target, widths: range, tolerance: float) -> Quantized:
    """At the narrowest of `widths` that adds no more KL than `tolerance`."""
    is_head = end.parameter is state.runner.model.get_output_embeddings().weight
    inputs = _head_inputs(state) if is_head else None
    for width in widths:
        codes = _at_width(state, end, width, inputs)
        if width == widths[-1] or _damage(state, end, codes) <= tolerance:
            break
    return codes


def values_of(end: Target, codes: Quantized) -> Tensor:
    return saturate(codes.weights()[0], end.dtype)


def _head_inputs(state: SearchState) -> Eigenbasis:
    hidden = state.dense.hidden
    gram = Gram(hidden.shape[-1:], hidden.device)
    for rows in hidden.split(state.settings.batch_size):
        gram.add(rows.flatten(0, 1))
    # In float32, since these inputs often share an offset that is far larger than their differences.
    return Fisher().factor_inputs(gram.total())


def _at_width(state: SearchState, end: Target, width: int, inputs: Eigenbasis | None) -> Quantized:
    """With no `inputs`, each weight takes the nearest level."""
    table, device = end.matrix, end.device
    scale = torch.ones(table.shape[1], device=device) if inputs is None else inputs["scale"]
    sample = table[:: math.ceil(end.size / _SAMPLED_WEIGHTS)].to(device, torch.float32)[None]
    found = profile(sample, torch.ones_like(sample, dtype=torch.bool), scale.square(), width, keeps_outliers=False)
    levels, unit = fit_levels(found["histogram"], 2**width)
    levels, columns = levels.to(device), as_scales(found["column_scales"])
    nowhere = torch.empty(0, dtype=torch.long, device=device)
    responder = None if inputs is None else _responders(inputs)
    pieces = table.split(max(1, _WEIGHTS_AT_ONCE[device.type] // table.shape[1]))

    def quantize_piece(number: int) -> dict[str, Tensor]:
        weight = pieces[number].to(device, torch.float32)
        relative = weight / columns
        # No weight is kept exact here, so a row with an outlier gets a step that reaches it.
        rows = as_scales(torch.maximum(relative.square().mean(1).sqrt() * unit, relative.abs().amax(1) / _REACH))
        steps = outer(rows, columns[0])
        if responder is None:
            return {"codes": Rounder(levels).indices(weight * steps.reciprocal_()), "rows": rows}
        mask, curvature = torch.ones_like(weight, dtype=torch.bool), Curvature(scale.expand_as(weight), responder)
        codes, _ = round_matrix(weight, mask, steps, levels, nowhere, curvature, HEAD_ITERATIONS)
        # An iteration here is one product, and a target's is four.
        state.meter.count("round", weight.numel() * state.runner.ranks.count * HEAD_ITERATIONS / 4)
        return {"codes": codes, "rows": rows}

    done = [piece for _, piece in state.runner.ranks.compute(dict.fromkeys(range(len(pieces)), 1.0), quantize_piece)]
    codes = torch.cat([piece["codes"] for piece in done])[None]
    return Quantized(
        mask=torch.ones((), dtype=torch.bool, device=device).expand_as(codes),
        codes=codes,
        levels=levels,
        row_scales=torch.cat([piece["rows"] for piece in done])[None],
        column_scales=columns,
        exact_places=nowhere.to(place_dtype(end.size)),
        exact_values=nowhere.to(end.dtype),
    )


def _responders(inputs: Eigenbasis) -> Callable[[float], Callable[[Tensor], Tensor]]:
    """G is the identity, so each is one matrix, which serves all the pieces."""
    basis = rotate(torch.eye(len(inputs["basis"]), device=inputs["basis"].device), inputs["basis"])

    @cache
    def responder(penalty: float) -> Callable[[Tensor], Tensor]:
        gain = (inputs["spectrum"] / penalty + 1).reciprocal()
        return partial(matmul, right=matmul(basis * gain, basis.T))

    return responder


def _damage(state: SearchState, end: Target, codes: Quantized) -> float:
    """The KL from the model as it stands to the same with these codes, on a few of the rows."""
    runner = state.runner.changed(ranks=ALONE)
    rows = runner.rows[sweep_order(state)[: math.ceil(SLICE_TOKENS / 2 / runner.rows.shape[1])]]
    before = Predictions(pinned(find_head(runner.model)), runner.hidden(rows))
    with holding({end.parameter: values_of(end, codes)}):
        after = [(torch.arange(len(rows)), runner.hidden(rows))]
        damage = Objective(find_head(runner.model), rows, before).mean(after)
    return state.runner.ranks.gather(damage)[0]  # the processes must agree
