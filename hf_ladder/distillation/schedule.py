"""Which rungs and which tensors each update trains."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import harmonic_mean
from typing import Literal

import torch
from transformers import get_scheduler

from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.rung_names import RungName
from hf_ladder.utils.linalg import apportion
from hf_ladder.utils.seeds import keyed_generator

#: With shared values, the share of the updates that goes to each rung's own norms and biases. The matrices lose it.
_VECTOR_SHARE = 1 / 3
#: A stage is validated at its end, and on the way at most this often, this far apart. More often would
#: catch its best state more closely, but each time costs a pass for each rung.
_MAX_CHECKS = 4
_MIN_STEPS_BETWEEN_CHECKS = 50
#: Added to each KL. With less, a rung that is almost the teacher takes all the weight; with more, all count alike.
_KL_FLOOR = 0.02
#: A higher rate gains more on a damaged rung in a long stage, and harms a rung that is close or a stage that is short.
#: So a stage gets all of it only from this KL, and this length, upwards.
DEFAULT_RATE = 3e-4
_KL_FOR_FULL_RATE = 1.5
_STEPS_FOR_FULL_RATE = 150
#: A shorter stage is over before Adam's averages are of any use.
_MIN_STAGE_STEPS = 8


@dataclass(frozen=True)
class Stage:
    """Updates `start` to `end`, with an optimiser and a schedule that begin afresh."""

    #: "shared": the values of all the rungs. "rung": one rung's values. "vectors": its norms and biases alone.
    kind: Literal["shared", "rung", "vectors"]
    rungs: tuple[RungName, ...]
    start: int
    end: int


class Schedule:
    """A run's stages. Rungs with their own values take turns, so the memory is that of one fine-tuning."""

    def __init__(
        self,
        args: LadderDistillationArguments,
        shared: bool,
        divergences: Mapping[RungName, float],
        updates: int,
        scales_rate: bool,
    ) -> None:
        """`divergences` has the KL from the teacher of each rung to train. A rung's share of the updates follows it."""
        self._args = args
        self._divergences = divergences
        self._scales_rate = scales_rate
        self.stages: list[Stage] = []
        done = 0
        if shared:
            done = updates - int(updates * _VECTOR_SHARE) if args.per_rung_vectors else updates
            self.stages.append(Stage("shared", tuple(divergences), 0, done))
        for rung, count in _shares(divergences, updates - done).items():
            if count:
                self.stages.append(Stage("vectors" if shared else "rung", (rung,), done, done + count))
                done += count
        self._rates = {stage: self._rates_of(stage) for stage in self.stages}

    def stage(self, update: int) -> Stage:
        return [stage for stage in self.stages if stage.start <= update][-1]

    def is_validated_after(self, update: int) -> bool:
        """Whether this update ends one of the equal parts into which its stage is cut for validation."""
        stage = self.stage(update)
        length, done = stage.end - stage.start, update - stage.start
        parts = min(_MAX_CHECKS, max(1, length // _MIN_STEPS_BETWEEN_CHECKS)) if self._args.keep_best else 1
        return any(done + 1 == math.ceil(part * length / parts) for part in range(1, parts + 1))

    def weights(self, update: int) -> dict[RungName, float]:
        """The rungs of an update, and the weights of their losses. Samples go round all the rungs in turn."""
        rungs, count = self.stage(update).rungs, self._args.rungs_per_step
        relative = self._args.rung_weights == "relative"
        weights = {rung: 1 / (self._divergences[rung] + _KL_FLOOR) if relative else 1.0 for rung in rungs}
        chosen = rungs
        if 0 < count < len(rungs):
            order = torch.randperm(len(rungs), generator=keyed_generator(self._args.seed, "rungs")).tolist()
            chosen = tuple(rungs[order[(update * count + index) % len(rungs)]] for index in range(count))
        scale = len(rungs) / len(chosen) / sum(weights.values())
        return {rung: weights[rung] * scale for rung in chosen}

    def rate(self, update: int) -> float:
        """The learning rate, as a share of its peak."""
        stage = self.stage(update)
        return self._rates[stage](update - stage.start) * self._peak(stage)

    def _peak(self, stage: Stage) -> float:
        """The stage's share of the full rate. Adam's steps have one size, however little there is left to gain."""
        if not self._scales_rate:
            return 1.0
        divergence = harmonic_mean([max(self._divergences[rung], 0) + _KL_FLOOR for rung in stage.rungs])
        return min(1, divergence / _KL_FOR_FULL_RATE) * min(1, (stage.end - stage.start) / _STEPS_FOR_FULL_RATE) ** 0.5

    def _rates_of(self, stage: Stage) -> Callable[[int], float]:
        """The user's kind of schedule, fitted to a stage: from the updates done in it to a share of its peak rate."""
        args, length = self._args, stage.end - stage.start
        warm_up = min(length, args.get_warmup_steps(length))
        stand_in = torch.optim.SGD([torch.zeros(1)], lr=args.learning_rate or DEFAULT_RATE)
        # transformers' warm-up begins at zero, which would waste an update in every stage.
        skipped = 1 if warm_up else 0
        schedule = get_scheduler(args.lr_scheduler_type, stand_in, warm_up, length + skipped, args.lr_scheduler_kwargs)
        return lambda done: schedule.lr_lambdas[0](done + skipped)


def _shares(divergences: Mapping[RungName, float], updates: int) -> dict[RungName, int]:
    """Each rung's updates, in proportion to its KL. One that would get too few to gain from gets none."""
    least = min(_MIN_STAGE_STEPS, updates // (2 * len(divergences)))
    needs = {rung: 1 + int(1e6 * max(divergence, 0)) for rung, divergence in divergences.items()}
    while min(needs.values()) * updates < least * sum(needs.values()):
        del needs[min(needs, key=needs.__getitem__)]
    return dict(zip(needs, apportion(updates, torch.tensor(list(needs.values()))).tolist(), strict=True))
