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

from hf_ladder.calibration.calibration import Calibration
from hf_ladder.calibration.runner import Cursor
from hf_ladder.config import LadderPruningConfig
from hf_ladder.curvature.curvature import Curvature
from hf_ladder.curvature.factoriser import AnyFactoriser
from hf_ladder.family.entries import RepairEntry
from hf_ladder.losses.objective import Objective
from hf_ladder.models.targets import Part, Target
from hf_ladder.rung import Masks, Rung
from hf_ladder.utils.bits import picked, spread
from hf_ladder.utils.linalg import matmul
from hf_ladder.utils.seeds import keyed_generator
from hf_ladder.utils.tensor_store import Resumable, Store, Tensors

#: The most passes over the sequences. A third would cost as much as each of these, and win back little.
_DEFAULT_PASSES = 2
#: A repair's length grows with the root of its KL, so that the time goes where there is most to win back.
_KL_FOR_ONE_PASS = 0.35
#: Below this, a repair would gain too little for its time.
_NEGLIGIBLE_KL = 0.1
#: Each step costs a pass over all the weights, so it takes as many tokens as a full step allows, between these.
_FEWEST_STEP_TOKENS, _MOST_STEP_TOKENS = 256, 2048
#: Steps of up to this many times the rule's own gain more, since the curvature is below what the diagonals give.
_LONGEST_STEP = 2.5
#: But a few directions are far steeper, and overshoot unless: step × tokens ≤ this × survivors.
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


def most_passes(config: LadderPruningConfig, backend: type[AnyFactoriser], count: int) -> int:
    """Choose how long the repair of a pruned rung may be, with a calibration set of `count` sequences."""
    if not backend.can_repair or count < 2:  # one sequence is needed to train on, and one to validate on
        return 0
    if config.repair_passes is not None:
        return config.repair_passes
    # The baselines and the paper's search are as published, unless more is asked for.
    return _DEFAULT_PASSES if config.uses_fast_search else 0


class Repairer(Resumable):
    saved = ("entries",)

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        #: For the report, one for each attempt. They also say where in the sequences the next repair goes on.
        self.entries: list[RepairEntry] = []

    def repair(self, rung: Rung, curvature: Curvature, most: float, project: Projection | None = None) -> None:
        """Take steps for at `most` so many passes, and keep them only if they help on sequences that they never see."""
        calibration, masks = self._calibration, rung.masks
        divergence = calibration.divergence_sampler.sample("judge", masks.masked)
        before = self._validate(divergence)
        if not before > _NEGLIGIBLE_KL:
            return
        passes = min(most, round(math.sqrt(before / _KL_FOR_ONE_PASS), 2))
        scales = self._inverse_curvatures(curvature)
        backup = calibration.workspace.host_store()
        for target in masks.targets:
            backup[target.name] = {"values": picked(target.matrix.to(target.device, target.dtype), masks[target])}
        tokens = self._sequences_per_step(masks) * calibration.length
        step = min(_LONGEST_STEP, max(1.0, _MOST_TOKENS_PER_SURVIVOR * masks.survivors() / tokens))
        for attempt in range(_ATTEMPTS):
            self._descend(masks, scales, passes, step * 3.0**-attempt, project)
            after = self._validate(divergence)
            finite = after if math.isfinite(after) else None
            entry = RepairEntry(masked=masks.masked, passes=passes, before=before, kept=after < before, after=finite)
            self.entries.append(entry)
            if after < before:
                return
            for target in masks.targets:
                target.write(spread(backup[target.name]["values"].to(target.device), masks[target]))

    def _descend(self, masks: Masks, scales: Scales, passes: float, step: float, project: Projection | None) -> None:
        calibration, runner, ranks = self._calibration, self._calibration.runner, self._calibration.ranks
        key = calibration.config.seed, "repair", len(self.entries)
        devices = {target.device for target in masks.targets}
        rounding = {device: keyed_generator(*key, "rounding", device=device) for device in devices}
        last_averaged = calibration.workspace.working_store()
        # A stack of experts asks for its mask many times in a row.
        mask_of = lru_cache(maxsize=4)(masks.__getitem__)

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

        batches = self._own_batches(masks, passes)
        for index, batch in enumerate(batches):
            if ranks.count > 1 and index % _STEPS_BETWEEN_AVERAGES == 0:
                self._average_across_processes(last_averaged, (*key, index))
            rate = step * (1 - index / len(batches)) / masks.survivors()
            taps = runner.taps(calibration.precision)
            hidden = runner.recorded(batch, taps)
            if index % _STEPS_PER_SAMPLE == 0:
                sample = calibration.divergence_sampler.sample(*key, index * ranks.count + ranks.index)
            taps.backward(hidden, sample.kl_gradient(batch, hidden), update)
        if ranks.count > 1:
            self._average_across_processes(last_averaged, key)
        for target in masks.targets:
            target.settle(rounding[target.device])

    def _sequences_per_step(self, masks: Masks) -> int:
        tokens = min(_MOST_STEP_TOKENS, _MOST_TOKENS_PER_SURVIVOR * masks.survivors() / _LONGEST_STEP)
        length, batch_size = self._calibration.length, self._calibration.runner.batch_size
        return max(math.ceil(_FEWEST_STEP_TOKENS / length), min(batch_size, int(tokens / length)))

    def _own_batches(self, masks: Masks, passes: float) -> list[Tensor]:
        """List the sequences of each of this process's steps.

        Two processes take half of the steps each. More take as many, in other orders, which averages out noise.
        """
        calibration, ranks = self._calibration, self._calibration.ranks
        numbers = torch.arange(len(calibration.runner.ids))
        numbers = numbers[~torch.isin(numbers, calibration.validation)]
        # Each repair goes on through the sequences from where the last one stopped.
        first = round(len(numbers) * sum(earlier["passes"] for earlier in self.entries))
        last = first + math.ceil(len(numbers) * passes)
        laps = range(math.ceil(last / len(numbers)))
        generators = (keyed_generator(calibration.config.seed, "repair order", ranks.index // 2, lap) for lap in laps)
        order = torch.cat([torch.randperm(len(numbers), generator=generator) for generator in generators])[first:last]
        batches = numbers[order].split(self._sequences_per_step(masks))
        stride = min(ranks.count, 2)
        # With an odd number of steps, the second process takes the first one again, so that both make as many.
        return [batches[(start + ranks.index % 2) % len(batches)] for start in range(0, len(batches), stride)]

    def _average_across_processes(self, last_averaged: Store[Tensors], key: tuple[int | str, ...]) -> None:
        """Join the changes that the processes have made since they last did so."""
        ranks = self._calibration.ranks
        for target in self._calibration.targets:
            if target.name in last_averaged:
                last = last_averaged[target.name]["weight"]
                change = ranks.sum(target.read() - last).mul_(_JOINT_GAIN / ranks.count)
                target.matrix.copy_(last)
                target.add(change, keyed_generator(*key, target.name, device=target.device))
            last_averaged[target.name] = {"weight": target.matrix.clone()}

    def _inverse_curvatures(self, curvature: Curvature) -> Scales:
        calibration, scales = self._calibration, {}
        cursor = Cursor(calibration.runner, calibration.precision)
        for targets in calibration.runner.targets_by_block():
            if not curvature.keeps_all_blocks:
                curvature.measure_inputs(cursor, targets, advance=True)
            for target in targets:
                by_output, by_input = curvature.factoriser.inverse_curvatures(*curvature.of(target))
                # G's blocks are padded, and H is twice the mean over whole sequences.
                scales[target] = by_output[..., : target.matrix.shape[-2]], 2 * calibration.length * by_input
            if not curvature.keeps_all_blocks:
                curvature.forget_inputs()
        return scales

    def _validate(self, divergence: Objective) -> float:
        calibration = self._calibration
        cursor = Cursor(calibration.runner, calibration.precision, calibration.validation)
        return divergence.mean(cursor.hidden(), calibration.ranks)
