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

K = {"c": 0.8, "tok": 256, "decay": 1}
_HELD_OUT_SHARE = 1 / 8


def repair(state: SearchState) -> None:
    """Take the steps, and undo them unless they help on rows that they never see."""
    ledger, count = state.ledger, len(state.runner.rows)
    order = torch.randperm(count, generator=keyed_generator(state.config.seed, "held out"))
    held_out, training = order.tensor_split([math.ceil(count * _HELD_OUT_SHARE)])
    judge = state.divergence.sample("judge", len(ledger.repairs))
    before = _divergence(state, judge, held_out)
    undo = state.stores["undo"]
    for target in state.targets:
        undo[target.name] = {"weight": target.matrix.to(target.dtype, copy=True)}
    _descend(state, training)
    after = _divergence(state, judge, held_out)
    kept = after < before
    if not kept:
        for target in state.targets:
            target.write(undo[target.name]["weight"])
    undo.clear()
    ledger.repairs.append(
        {
            "round": ledger.round,
            "rate": ledger.repair_rate,
            "before": before,
            "after": after if math.isfinite(after) else None,
            "kept": kept,
        }
    )
    ledger.repair_rate = min(1.0, ledger.repair_rate * (1.25 if kept else 0.5))


def _descend(state: SearchState, numbers: Tensor) -> None:
    runner, key = state.runner, (state.config.seed, "repair", len(state.ledger.repairs))
    rounding = keyed_generator(*key, "rounding", device=runner.rows.device)
    steps = numbers[torch.randperm(len(numbers), generator=keyed_generator(*key))].split(
        math.ceil(K["tok"] / runner.rows.shape[1])
    )
    scales = {target: _inverse_curvatures(state, target) for target in state.targets}

    def update(target: Target, inputs: Tensor, gradient: Tensor) -> None:
        dtype = torch.float32 if inputs.dtype == torch.float16 else inputs.dtype
        by_output, by_input = scales[target]
        change = matmul((gradient * (-rate * by_output)).to(dtype).T, (inputs * by_input).to(dtype))
        target.add(change.float().mul_(state.mask(target).view(torch.uint8).float()), rounding)

    for index, batch in enumerate(steps):
        rate = K["c"] * state.ledger.repair_rate * (1 - K["decay"] * index / len(steps)) / (state.total - state.masked)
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


def _divergence(state: SearchState, judge: Objective, numbers: Tensor) -> float:
    runner = state.runner
    return judge.mean(
        (batch, runner.hidden(runner.rows[batch], runner.taps(state.precision))) for batch in runner.batches(numbers)
    )
