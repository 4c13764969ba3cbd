"""Repairing a quantized rung. The codes stay, and gradient steps move each row's and each column's scale."""

from dataclasses import replace

import torch
from torch import Tensor

from hf_ladder.family.quantized import Quantized
from hf_ladder.quantization.grid import as_scales
from hf_ladder.utils.rounding import saturate

#: The most passes of such a repair. Scales need few sequences to fit.
REPAIR_PASSES = 0.4
#: There are hundreds of times fewer scales than survivors, so each can take a longer step. Three times this overshoots.
STEP_FACTOR = 30.0
_TINY = 1e-30


def along_scales(step: Tensor, weight: Tensor, by_output: Tensor, by_input: Tensor) -> Tensor:
    """Find the change of scales that comes nearest to `step`, where a weight's error costs G_ii·H_jj."""
    overlap, squares = step.mul_(weight), weight.square()
    of_inputs, of_outputs = by_input.reciprocal(), by_output.reciprocal()
    rows = (overlap @ of_inputs) / (squares @ of_inputs).clamp_(min=_TINY)
    columns = (of_outputs @ overlap) / (of_outputs @ squares).clamp_(min=_TINY)
    return torch.add(STEP_FACTOR * rows[:, None], STEP_FACTOR * columns, out=overlap).mul_(weight)


def rescaled(codes: Quantized, weight: Tensor) -> Quantized:
    """Give the same codes the scales and the exact values of `weight`, which a repair has moved."""
    before = saturate(codes.weights(), codes.exact_values.dtype).float()
    overlap, squares = before * weight, before.square_()
    # One pass would do if a row's weights were all alike in size.
    columns = torch.ones_like(codes.column_scales, dtype=torch.float32)
    for _ in range(4):
        rows = _best_factors(overlap, squares, columns)
        columns = _best_factors(overlap.mT, squares.mT, rows)
    return replace(
        codes,
        row_scales=as_scales(codes.row_scales * rows),
        column_scales=as_scales(codes.column_scales * columns),
        exact_values=saturate(weight.take(codes.exact_places.long()), codes.exact_values.dtype),
    )


def _best_factors(overlap: Tensor, squares: Tensor, others: Tensor) -> Tensor:
    """Fit a factor for each row, by least squares, given the factors of the columns."""
    wanted, norms = overlap @ others[:, :, None], squares @ others.square()[:, :, None]
    return torch.where(norms > 0, wanted / norms, 1.0)[:, :, 0]
