"""Letting all matrices make up for each other's errors: a pass of gradient steps on the KL to the dense model.

The steps need no optimiser state and no learning rate. Dividing a weight's gradient by G_ii·H_jj gives each
survivor unit curvature, so a step of 1 / survivors times the summed gradient about fits the tokens that it
was taken on, whatever the model: this is the normalised least-mean-squares rule. Each matrix is updated as
the backward pass leaves it, so no gradient is stored either.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from hf_ladder.losses.objective import Objective
from hf_ladder.models.targets import Part, Target
from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.pruning.state import SearchState
from hf_ladder.utils.linalg import matmul
from hf_ladder.utils.seeds import keyed_generator

#: A repair's length grows with the root of its KL. There is none where there is little to win back.
_KL_FOR_ONE_PASS = 0.35
_NEGLIGIBLE_KL = 0.1
_STEP_TOKENS = 256
#: Steps of up to this size gain more, since the curvature is below what the diagonals give. But a few directions are
#: far steeper, and overshoot once a step times its tokens passes the share of the survivors that is given below.
_LONGEST_STEP = 2.5
_MOST_TOKENS_PER_SURVIVOR = 1.2e-4
_ATTEMPTS = 3
_STEPS_PER_MEETING = 4
#: Times the mean of the processes' changes. Where they all made the same full correction, 2 would undo its worth.
_JOINT_GAIN = 1.5


def repair(state: SearchState) -> None:
    """Take the steps, and keep them only if they help on rows that they never see."""
    state.meter.count("repair")
    judge, undo = state.divergence.sample("judge", state.masked), state.stores["undo"]
    before = _divergence(state, judge)
    if not before > _NEGLIGIBLE_KL:
        return
    passes = min(state.config.repair_passes, round(math.sqrt(before / _KL_FOR_ONE_PASS), 2))
    for target in state.targets:
        undo[target.name] = {"weight": target.matrix.to(target.dtype, copy=True)}
    for attempt in range(_ATTEMPTS):
        _descend(state, passes, _first_step(state) * 3.0**-attempt)
        after = _divergence(state, judge)
        entry = {"masked": state.masked, "passes": passes, "before": before, "kept": after < before}
        state.ledger.repairs.append(entry | {"after": after if math.isfinite(after) else None})
        if after < before:
            break
        for target in state.targets:
            target.write(undo[target.name]["weight"])
    undo.clear()


def _first_step(state: SearchState) -> float:
    tokens = max(_STEP_TOKENS, state.runner.rows.shape[1])
    return min(_LONGEST_STEP, max(1.0, _MOST_TOKENS_PER_SURVIVOR * (state.total - state.masked) / tokens))


def _descend(state: SearchState, passes: float, step: float) -> None:
    runner, key = state.runner, (state.config.seed, "repair", len(state.ledger.repairs))
    devices = {target.device for target in state.targets}
    rounding = {device: keyed_generator(*key, "rounding", device=device) for device in devices}
    scales = {target: _inverse_curvatures(state, target) for target in state.targets}
    # A stack of experts asks for its mask many times in a row.
    mask_of = lru_cache(maxsize=4)(state.mask)

    def update(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        by_output, by_input = scales[target]
        left, right = gradient * by_output[part], inputs * by_input[part]
        # A token far outside what G and H expect has more curvature than the step allows for.
        energy = (left * gradient).mean(1, keepdim=True) * (right * inputs).mean(1, keepdim=True)
        left *= -rate / energy.clamp_(min=1)
        change = matmul(left.to(inputs.dtype).T, right.to(inputs.dtype))
        target.add(change.float().mul_(mask_of(target)[part].view(torch.uint8).float()), rounding[target.device], part)

    steps = _own_steps(state, passes)
    for index, batch in enumerate(steps):
        if runner.ranks.count > 1 and index % _STEPS_PER_MEETING == 0:
            _meet(state, (*key, index))
        rate = step * (1 - index / len(steps)) / (state.total - state.masked)
        taps = runner.taps(state.precision)
        hidden = runner.recorded(batch, taps)
        sample = state.divergence.sample(*key, index * runner.ranks.count + runner.ranks.index)
        taps.backward(hidden, sample.gradients(batch, hidden)[1], update)
        runner.count("repair", batch)
    if runner.ranks.count > 1:
        _meet(state, key)
        state.stores["meeting"].clear()
    for target in state.targets:
        target.settle(rounding[target.device])


def _own_steps(state: SearchState, passes: float) -> list[Tensor]:
    """Two processes take half of the steps each. More take as many, in other orders, which averages out noise."""
    runner, ranks = state.runner, state.runner.ranks
    numbers = torch.arange(len(runner.rows))
    numbers = numbers[~torch.isin(numbers, state.judged_rows)]
    # Each repair goes on through the rows from where the last one stopped.
    first = round(len(numbers) * sum(earlier["passes"] for earlier in state.ledger.repairs))
    last = first + math.ceil(len(numbers) * passes)
    laps = range(-(-last // len(numbers)))
    generators = (keyed_generator(state.config.seed, "repair order", ranks.index // 2, lap) for lap in laps)
    order = torch.cat([torch.randperm(len(numbers), generator=generator) for generator in generators])[first:last]
    steps = numbers[order].split(math.ceil(_STEP_TOKENS / runner.rows.shape[1]))
    stride = min(ranks.count, 2)
    return [steps[(first + ranks.index % 2) % len(steps)] for first in range(0, len(steps), stride)]


def _meet(state: SearchState, key: tuple[int | str, ...]) -> None:
    """Join the changes that the processes have made since they last met."""
    ranks, meeting = state.runner.ranks, state.stores["meeting"]
    for target in state.targets:
        if target.name in meeting:
            last = meeting[target.name]["weight"]
            change = ranks.sum(target.read() - last)
            target.matrix.copy_(last)
            target.add(change.mul_(_JOINT_GAIN / ranks.count), keyed_generator(*key, target.name, device=target.device))
        meeting[target.name] = {"weight": target.matrix.clone()}


def _inverse_curvatures(state: SearchState, target: Target) -> tuple[Tensor, Tensor]:
    """1 / G_ii and 1 / H_jj, for G and H as means over tokens."""
    factors = state.factors(target)
    by_output = factors["output_scale"][..., : target.matrix.shape[-2]] ** -2
    return by_output, 2 * state.runner.rows.shape[1] * factors["input_scale"] ** -2


def _divergence(state: SearchState, judge: Objective) -> float:
    runner = state.runner
    return judge.mean(Cursor(runner, state.precision, state.judged_rows).hidden(), runner.ranks)
