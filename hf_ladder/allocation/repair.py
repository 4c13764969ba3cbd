"""Letting all matrices make up for each other's errors: a pass of gradient steps on the KL to the dense model.

The steps need no optimiser state and no learning rate. Dividing a weight's gradient by G_ii·H_jj gives each
survivor unit curvature, so a step of 1 / survivors times the summed gradient about fits the tokens that it
was taken on, whatever the model: this is the normalised least-mean-squares rule. Each matrix is updated as
the backward pass leaves it, so no gradient is stored either.
"""

import math

import torch
from torch import Tensor

from ..access.objective import Objective
from ..access.targets import Target
from ..linalg import matmul
from ..seeds import keyed_generator
from .state import SearchState

#: A repair takes one more pass for each this many nats of KL, and none where there is little to win back.
_KL_PER_PASS = 0.4
_NEGLIGIBLE_KL = 0.1
_STEP_TOKENS = 256
_ATTEMPTS = 3


def repair(state: SearchState) -> None:
    """Take the steps, and keep them only if they help on rows that they never see."""
    judge, undo = state.divergence.sample("judge", state.masked), state.stores["undo"]
    before = _divergence(state, judge)
    if not before > _NEGLIGIBLE_KL:
        return
    passes = min(state.config.repair_passes, math.ceil(before / _KL_PER_PASS))
    for target in state.targets:
        undo[target.name] = {"weight": target.matrix.to(target.dtype, copy=True)}
    for attempt in range(_ATTEMPTS):
        _descend(state, passes, 3.0**-attempt)
        after = _divergence(state, judge)
        entry = {"masked": state.masked, "passes": passes, "before": before, "kept": after < before}
        state.ledger.repairs.append(entry | {"after": after if math.isfinite(after) else None})
        if after < before:
            break
        for target in state.targets:
            target.write(undo[target.name]["weight"])
    undo.clear()


def _descend(state: SearchState, passes: int, step: float) -> None:
    runner, key = state.runner, (state.config.seed, "repair", len(state.ledger.repairs))
    rounding = keyed_generator(*key, "rounding", device=runner.rows.device)
    numbers = torch.arange(len(runner.rows))
    numbers = numbers[~torch.isin(numbers, state.held_out)]
    order = torch.cat([torch.randperm(len(numbers), generator=keyed_generator(*key, lap)) for lap in range(passes)])
    steps = numbers[order].split(math.ceil(_STEP_TOKENS / runner.rows.shape[1]))
    scales = {target: _inverse_curvatures(state, target) for target in state.targets}

    def update(target: Target, inputs: Tensor, gradient: Tensor) -> None:
        dtype = torch.float32 if inputs.dtype == torch.float16 else inputs.dtype
        by_output, by_input = scales[target]
        left, right = gradient * by_output, inputs * by_input
        # A token far outside what G and H expect has more curvature than the step allows for.
        energy = (left * gradient).mean(1, keepdim=True) * (right * inputs).mean(1, keepdim=True)
        left *= -rate / energy.clamp_(min=1)
        change = matmul(left.to(dtype).T, right.to(dtype))
        target.add(change.float().mul_(state.mask(target).view(torch.uint8).float()), rounding)

    for index, batch in enumerate(steps):
        rate = step * (1 - index / len(steps)) / (state.total - state.masked)
        taps = runner.taps(state.precision)
        with torch.enable_grad():
            hidden = runner.hidden(runner.rows[batch], taps)
        _, slope, _ = state.divergence.sample(*key, index).gradients(batch, hidden)
        taps.backward(hidden, slope, update)
    for target in state.targets:
        target.settle(rounding)


def _inverse_curvatures(state: SearchState, target: Target) -> tuple[Tensor, Tensor]:
    """1 / G_ii and 1 / H_jj, for G and H as means over tokens."""
    factors = state.factors(target)
    by_output = factors["output_scale"][: len(target.matrix)] ** -2
    return by_output, 2 * state.runner.rows.shape[1] * factors["input_scale"] ** -2


def _divergence(state: SearchState, judge: Objective) -> float:
    runner = state.runner
    return judge.mean(
        (batch, runner.hidden(runner.rows[batch], runner.taps(state.precision)))
        for batch in runner.batches(state.held_out)
    )
