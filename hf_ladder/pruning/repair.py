"""Letting all matrices make up for each other's errors: a pass of gradient steps on the KL to the dense model.

The steps need no optimiser state and no learning rate. Dividing a weight's gradient by G_ii·H_jj gives each
survivor unit curvature, so a step of 1 / survivors times the summed gradient about fits the tokens that it
was taken on, whatever the model: this is the normalised least-mean-squares rule. Each matrix is updated as
the backward pass leaves it, so no gradient is stored either.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from hf_ladder.family.entries import RepairEntry
from hf_ladder.losses.objective import Objective
from hf_ladder.models.targets import Part, Target
from hf_ladder.pruning.backends.base import RepairingBackend
from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.pruning.settings import Settings
from hf_ladder.pruning.state import SearchState
from hf_ladder.utils.bits import picked, spread
from hf_ladder.utils.linalg import matmul
from hf_ladder.utils.seeds import keyed_generator

#: A repair's length grows with the root of its KL, so that the time goes where there is most to win back.
_KL_FOR_ONE_PASS = 0.35
#: Below this, a repair would gain too little for its time.
_NEGLIGIBLE_KL = 0.1
#: Each step costs a pass over all the weights, so it takes as many tokens as a full step allows, between these.
_FEWEST_STEP_TOKENS, _MOST_STEP_TOKENS = 256, 2048
#: Steps of up to this size gain more, since the curvature is below what the diagonals give. But a few directions are
#: far steeper, and overshoot once a step times its tokens passes the share of the survivors that is given below.
_LONGEST_STEP = 2.5
_MOST_TOKENS_PER_SURVIVOR = 1.2e-4
#: So many steps share a sample of the vocabulary, which takes as long to draw as its products do.
_STEPS_PER_SAMPLE = 4
#: Each attempt after a failed one takes a third of its step.
_ATTEMPTS = 3
#: More would save traffic between the processes, but let their weights drift apart.
_STEPS_BETWEEN_AVERAGES = 4
#: Times the mean of the processes' changes. Where they all made the same full correction, 2 would undo its worth.
_JOINT_GAIN = 1.5


#: For each target, 1 / G_ii and 1 / H_jj, with G and H as means over tokens.
Scales = dict[Target, tuple[Tensor, Tensor]]
#: Turns the step that a matrix would take if its survivors were free into one that it may take. It is given the
#: step, the weights, 1 / G_ii and 1 / H_jj.
Projection = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def repair(state: SearchState, project: Projection | None = None) -> None:
    """Take the steps, and keep them only if they help on rows that they never see."""
    state.meter.count("repair")
    validation = state.divergence.sample("judge", state.masked)
    before = _validate(state, validation)
    if not before > _NEGLIGIBLE_KL:
        return
    passes = min(state.settings.repair_passes, round(math.sqrt(before / _KL_FOR_ONE_PASS), 2))
    scales = _inverse_curvatures(state)
    backup = state.stores.before_repair
    for target in state.targets:
        backup[target.name] = {"values": picked(target.matrix.to(target.device, target.dtype), state.mask(target))}
    for attempt in range(_ATTEMPTS):
        _descend(state, scales, passes, _first_step(state) * 3.0**-attempt, project)
        after = _validate(state, validation)
        finite = after if math.isfinite(after) else None
        state.log.repairs.append(
            RepairEntry(masked=state.masked, passes=passes, before=before, kept=after < before, after=finite)
        )
        if after < before:
            break
        for target in state.targets:
            target.write(spread(backup[target.name]["values"].to(target.device), state.mask(target)))
    backup.clear()


def rows_per_step(settings: Settings, survivors: int) -> int:
    tokens = min(_MOST_STEP_TOKENS, _MOST_TOKENS_PER_SURVIVOR * survivors / _LONGEST_STEP)
    fewest = math.ceil(_FEWEST_STEP_TOKENS / settings.seq_len)
    return max(fewest, min(settings.batch_size, int(tokens / settings.seq_len)))


def _first_step(state: SearchState) -> float:
    tokens = rows_per_step(state.settings, state.total - state.masked) * state.settings.seq_len
    return min(_LONGEST_STEP, max(1.0, _MOST_TOKENS_PER_SURVIVOR * (state.total - state.masked) / tokens))


def _descend(state: SearchState, scales: Scales, passes: float, step: float, project: Projection | None) -> None:
    runner, key = state.runner, (state.settings.seed, "repair", len(state.log.repairs))
    devices = {target.device for target in state.targets}
    rounding = {device: keyed_generator(*key, "rounding", device=device) for device in devices}

    # A stack of experts asks for its mask many times in a row.
    mask_of = lru_cache(maxsize=4)(state.mask)

    def update(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        by_output, by_input = scales[target]
        left, right = gradient * by_output[part].to(gradient.dtype), inputs * by_input[part].to(inputs.dtype)
        # A token far outside what G and H expect has more curvature than the step allows for.
        energy = (left * gradient).mean(1, keepdim=True) * (right * inputs).mean(1, keepdim=True)
        left *= -rate / energy.clamp_(min=1)
        change = matmul(left.T, right)
        if project:
            weight = target.matrix[part].to(change.device, torch.float32)
            change = project(change.float(), weight, by_output[part], by_input[part])
        else:
            # Bytes convert far more quickly than booleans.
            change *= mask_of(target)[part].view(torch.uint8).to(change.dtype)
        target.add(change, rounding[target.device], part)

    steps = _own_steps(state, passes)
    for index, batch in enumerate(steps):
        if runner.ranks.count > 1 and index % _STEPS_BETWEEN_AVERAGES == 0:
            _average_across_processes(state, (*key, index))
        rate = step * (1 - index / len(steps)) / (state.total - state.masked)
        taps = runner.taps(state.precision)
        hidden = runner.recorded(batch, taps)
        if index % _STEPS_PER_SAMPLE == 0:
            sample = state.divergence.sample(*key, index * runner.ranks.count + runner.ranks.index)
        taps.backward(hidden, sample.kl_gradient(batch, hidden), update)
        runner.count("repair", batch)
    if runner.ranks.count > 1:
        _average_across_processes(state, key)
        state.stores.last_averaged.clear()
    for target in state.targets:
        target.settle(rounding[target.device])


def _own_steps(state: SearchState, passes: float) -> list[Tensor]:
    """Two processes take half of the steps each. More take as many, in other orders, which averages out noise."""
    runner, ranks = state.runner, state.runner.ranks
    numbers = torch.arange(len(runner.rows))
    numbers = numbers[~torch.isin(numbers, state.validation_rows)]
    # Each repair goes on through the rows from where the last one stopped.
    first = round(len(numbers) * sum(earlier["passes"] for earlier in state.log.repairs))
    last = first + math.ceil(len(numbers) * passes)
    laps = range(math.ceil(last / len(numbers)))
    generators = (keyed_generator(state.settings.seed, "repair order", ranks.index // 2, lap) for lap in laps)
    order = torch.cat([torch.randperm(len(numbers), generator=generator) for generator in generators])[first:last]
    steps = numbers[order].split(rows_per_step(state.settings, state.total - state.masked))
    stride = min(ranks.count, 2)
    # With an odd number of steps, the second process takes the first one again, so that both make as many.
    return [steps[(start + ranks.index % 2) % len(steps)] for start in range(0, len(steps), stride)]


def _average_across_processes(state: SearchState, key: tuple[int | str, ...]) -> None:
    """Join the changes that the processes have made since they last did so."""
    ranks, last_averaged = state.runner.ranks, state.stores.last_averaged
    for target in state.targets:
        if target.name in last_averaged:
            last = last_averaged[target.name]["weight"]
            change = ranks.sum(target.read() - last)
            target.matrix.copy_(last)
            target.add(change.mul_(_JOINT_GAIN / ranks.count), keyed_generator(*key, target.name, device=target.device))
        last_averaged[target.name] = {"weight": target.matrix.clone()}


def _inverse_curvatures(state: SearchState) -> Scales:
    backend, runner = state.backend, state.runner
    assert isinstance(backend, RepairingBackend)
    # Only fast search keeps the factors of every block. For the others they are made here, one block at a time.
    cursor = None if state.stores.input_factors else Cursor(runner, state.precision)
    scales = {}
    for block in range(state.targets[-1].block + 1):
        targets = runner.targets_in(block)
        if cursor:
            state.factor_inputs(state.measure_inputs(cursor, targets, advance=True), runner.ranks)
        for target in targets:
            by_output, by_input = backend.inverse_curvatures(*state.factors(target))
            # G's blocks are padded, and H is twice the mean over whole rows.
            scales[target] = by_output[..., : target.matrix.shape[-2]], 2 * runner.rows.shape[1] * by_input
        if cursor:
            state.stores.input_factors.clear()
    return scales


def _validate(state: SearchState, divergence: Objective) -> float:
    cursor = Cursor(state.runner, state.precision, state.validation_rows)
    return divergence.mean(cursor.hidden(), state.runner.ranks)
