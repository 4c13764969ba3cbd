"""Quantizing the embeddings and the head. Their rows have no bearing on each other, so they go a few at a time."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from hf_ladder.calibration.calibration import Calibration
from hf_ladder.curvature.kronecker import Eigenbasis, Kronecker, rotate
from hf_ladder.family.quantized import Quantized, place_dtype
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import find_head, pinned
from hf_ladder.losses.objective import Objective
from hf_ladder.models.modes import holding
from hf_ladder.models.targets import Target
from hf_ladder.quantization.grid import Rounder, as_scales, fit_levels, outer, profile
from hf_ladder.quantization.rounding import ErrorCost, round_matrix
from hf_ladder.utils.distributed import ALONE
from hf_ladder.utils.linalg import Gram, matmul
from hf_ladder.utils.rounding import saturate

#: The KL, in nats a token, that the embeddings and the head may add between them.
TOLERANCE = 0.025
#: Whether a width meets that is measured on so many tokens.
_TRIAL_TOKENS = 1024
_WEIGHTS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 25}
#: The levels and the column scales are fitted to about this many weights.
_SAMPLED_WEIGHTS = 1 << 22
HEAD_ITERATIONS = 12
#: A row's largest weight is at most this many of its steps. The highest level is 127, so it may be clipped a little.
_REACH = 170.0


def quantize_end(calibration: Calibration, end: Target, widths: range, tolerance: float) -> Quantized:
    """Quantize a table at the narrowest of `widths` that adds no more KL than `tolerance`."""
    is_head = end.parameter is calibration.model.get_output_embeddings().weight
    inputs = _head_inputs(calibration) if is_head else None
    for width in widths:
        codes = _at_width(calibration, end, width, inputs)
        if width == widths[-1] or _damage(calibration, end, codes) <= tolerance:
            break
    return codes


def values_of(end: Target, codes: Quantized) -> Tensor:
    return saturate(codes.weights()[0], end.dtype)


def _head_inputs(calibration: Calibration) -> Eigenbasis:
    hidden = calibration.dense.hidden
    gram = Gram(hidden.shape[-1:], hidden.device)
    for batch in hidden.split(calibration.runner.batch_size):
        gram.add(batch.flatten(0, 1))
    # In float32, since these inputs often share an offset that is far larger than their differences.
    return Kronecker().factor_inputs(gram.total())


def _at_width(calibration: Calibration, end: Target, width: int, inputs: Eigenbasis | None) -> Quantized:
    """Round the table so that the head's errors cancel on its `inputs`. With none, take the nearest levels."""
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
        mask, cost = torch.ones_like(weight, dtype=torch.bool), ErrorCost(scale.expand_as(weight), responder)
        codes, _ = round_matrix(weight, mask, steps, levels, nowhere, cost, HEAD_ITERATIONS)
        return {"codes": codes, "rows": rows}

    done = [piece for _, piece in calibration.ranks.compute(dict.fromkeys(range(len(pieces)), 1.0), quantize_piece)]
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
    """Make the solver's function for each penalty. G is the identity, so that is one matrix for all the pieces."""
    basis = rotate(torch.eye(len(inputs["basis"]), device=inputs["basis"].device), inputs["basis"])

    @cache
    def responder(penalty: float) -> Callable[[Tensor], Tensor]:
        gain = (inputs["spectrum"] / penalty + 1).reciprocal()
        return partial(matmul, right=matmul(basis * gain, basis.T))

    return responder


def _damage(calibration: Calibration, end: Target, codes: Quantized) -> float:
    """Measure the KL from the model as it stands to the same with these codes."""
    runner = calibration.runner.changed(ranks=ALONE)
    ids = runner.ids[calibration.shuffled()[: calibration.count_for(_TRIAL_TOKENS)]]
    before = Predictions(pinned(find_head(runner.model)), runner.hidden(ids))
    with holding({end.parameter: values_of(end, codes)}):
        after = [(torch.arange(len(ids)), runner.hidden(ids))]
        damage = Objective(find_head(runner.model), ids, before).mean(after)
    return calibration.ranks.gather(damage)[0]  # the processes must agree
