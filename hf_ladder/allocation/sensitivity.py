"""One forward and two backward passes that tell how the loss depends on every matrix at once."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..access.statistics import output_moments, require_finite
from ..access.targets import Target
from ..linalg import matmul
from ..seeds import keyed_uniforms
from .state import SearchState

#: What is left of the earlier rows' weight in G each time a probe adds to it.
_FADE = 0.8


def probe(
    state: SearchState, numbers: Tensor, change: Callable[[Target], Tensor | None] | None = None
) -> tuple[float, dict[Target, float]]:
    """Return the criterion on the numbered rows, and the estimated damage of each target's `change`.

    With δ = ΔW·x at each token, the damage is mean(g·δ) + ½·mean((f·δ)²): g is the criterion's gradient
    at the matrix's outputs, and f that of the log-loss of labels drawn from the model. If the backend
    wants G = Σ f·fᵀ, these rows are added to it.
    """
    runner, seed, fisher = state.runner, state.config.seed, state.stores["fisher"]
    objective = state.sampler.sample("probe", state.ledger.round)
    predicted_tokens = runner.rows.shape[1] - 1
    shifts: dict[Target, Tensor] = {}
    damages: dict[Target, Tensor] = {}
    faded: set[Target] = set()

    def first_order(target: Target, inputs: Tensor, gradient: Tensor) -> None:
        if change is not None and (delta := change(target)) is not None:
            shifts[target] = matmul(inputs, delta.to(inputs.dtype).T)
            damages[target] = damages.get(target, 0) + _row_dots(gradient, shifts[target]).sum()

    def second_order(target: Target, inputs: Tensor, gradient: Tensor) -> None:
        if target in shifts:
            damages[target] += _row_dots(gradient, shifts.pop(target)).square().sum() / 2
        if state.backend.needs_output_statistic:
            sums = {"blocks": output_moments(gradient), "tokens": torch.tensor(float(len(gradient)))}
            for key, earlier in fisher.get(target.name, {}).items():
                sums[key] = sums[key] + earlier * (1 if target in faded else _FADE)
            fisher[target.name] = sums
            faded.add(target)

    total = torch.zeros((), dtype=torch.float64, device=runner.rows.device)
    for batch in runner.batches(numbers):
        taps = runner.taps(state.precision)
        with torch.enable_grad():
            hidden = runner.hidden(runner.rows[batch], taps)
        uniforms = keyed_uniforms(seed, "labels", state.ledger.round, rows=batch, length=predicted_tokens)
        value, slope, score = objective.gradients(batch, hidden, uniforms)
        total += value
        if change is not None:
            taps.backward(hidden, slope, first_order, again=True)
        taps.backward(hidden, score, second_order)
    means = torch.stack([total, *damages.values()]) / (len(numbers) * predicted_tokens)
    require_finite(means, "The model's gradients")
    criterion, *estimates = means.tolist()
    return criterion, dict(zip(damages, estimates, strict=True))


def factor_outputs(state: SearchState, measure: bool) -> None:
    """Refresh the backend's view of G; with `measure`, from a new pass over the calibration rows."""
    if not state.backend.needs_output_statistic:
        return
    if measure:
        state.stores["fisher"].clear()
        probe(state, torch.arange(state.calibration_rows))
    for target in state.targets:
        sums = state.stores["fisher"][target.name]
        blocks = sums["blocks"] / sums["tokens"]
        require_finite(blocks, f"The gradients at {target.name}")
        state.stores["outputs"][target.name] = state.backend.factor_outputs(blocks)


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float16:  # the products would underflow
        left = left.float()
    return (left * right).sum(1).double()
