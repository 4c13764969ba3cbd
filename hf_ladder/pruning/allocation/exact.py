"""The paper's Algorithm 1: measure every matrix's next step, and commit the one that hurts least."""

import math
from collections.abc import Iterator

import torch

from hf_ladder.calibration.runner import Cursor
from hf_ladder.config import LadderPruningConfig
from hf_ladder.errors import LadderError
from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation.base import Allocation, Work, priority
from hf_ladder.pruning.pruning import Pruning
from hf_ladder.utils.bits import pack, unpack
from hf_ladder.utils.distributed import ALONE
from hf_ladder.utils.rounding import saturate


class ExactSearch(Allocation):
    resumes_between_steps = True
    saved = ("_candidates",)

    def __init__(self, pruning: Pruning) -> None:
        super().__init__(pruning)
        self._calibration, self._curvature = pruning.calibration, pruning.curvature
        #: Each has its "weight", the "bits" of its mask, and the "count" of weights that it removes.
        self._candidates = pruning.calibration.workspace.working_store()
        # Each process builds, keeps and measures its own candidates, on all the sequences.
        self._ranks, self._runner = pruning.calibration.ranks, pruning.calibration.runner.changed(ranks=ALONE)
        self._owners = self._ranks.deal({target: target.solve_cost for target in pruning.targets})

    def advance(self, budget: int) -> Iterator[float | None]:
        masks = self.pruning.masks
        self._curvature.measure_outputs(again=False)
        sign = -1 if self._calibration.config.greater_is_better else 1
        base = self._ranks.gather(self._measure(Cursor(self._runner)))[0]
        while (remaining := budget - masks.masked) > 0:
            alive = [target for target in masks.targets if masks.survivors(target)]
            steps = {target: min(remaining, self.pruning.step_size(target, target.size)) for target in alive}
            measured = self._try_all(steps)
            damage = {target: sign * (value - base) for target, value in measured.items()}
            # `steps` is in the model's order, and min returns the first of equals.
            best = min(steps, key=lambda target: priority(damage[target], steps[target]))
            if not math.isfinite(damage[best]):
                raise LadderError("The criterion is not finite, so the candidates cannot be ranked.")
            self._commit(best, damage[best])
            base = measured[best]
            self._calibration.round += 1
            yield base

    def after_repair(self) -> None:
        self._candidates.clear()

    @classmethod
    def work(cls, config: LadderPruningConfig, targets: int, start: float, end: float, is_first: bool) -> Work:
        rounds = (end - start) * targets / config.stride
        # On average, the passes start half-way up the model, and half of the candidates are made again.
        return Work(passes=rounds * targets / 2, refreshes=rounds / 2, solves=rounds / 2)

    @classmethod
    def candidate_bytes(cls, target: Target, is_approximate: bool) -> int:
        return target.parameter.nbytes + target.size // 8

    def _try_all(self, steps: dict[Target, int]) -> dict[Target, float]:
        own = {target: count for target, count in steps.items() if self._owners[target] == self._ranks.index}
        values = {target.name: value for target, value in self._try_each(own)}
        for theirs, damping in self._ranks.gather((values, self._curvature.extra_damping)):
            values = values | theirs
            for name, extra in damping.items():
                self._curvature.note_damping(name, extra)
        return {target: values[target.name] for target in steps}

    def _try_each(self, steps: dict[Target, int]) -> Iterator[tuple[Target, float]]:
        """Measure the criterion with each candidate alone in place. Blocks before a candidate's are run once."""
        cursor = Cursor(self._runner)
        for block in range(max((target.block for target in steps), default=-1) + 1):
            here = {target: count for target, count in steps.items() if target.block == block}
            self._build_missing(cursor, here)
            for target in here:
                committed = target.matrix.clone()
                target.write(self._candidates[target.name]["weight"])
                value = self._measure(cursor)
                target.write(committed)
                yield target, value
            cursor.run_block(advance=True)

    def _build_missing(self, cursor: Cursor, steps: dict[Target, int]) -> None:
        candidates = self._candidates
        missing = [
            target
            for target, count in steps.items()
            if target.name not in candidates or candidates[target.name]["count"] != count
        ]
        if missing:
            self._curvature.measure_inputs(cursor, missing)
        for target in missing:
            weight, mask = self.pruning.propose(target, steps[target])
            count = mask.new_tensor(steps[target], dtype=torch.long)
            candidates[target.name] = {"weight": saturate(weight, target.dtype), "bits": pack(mask), "count": count}
        self._curvature.forget_inputs()

    def _commit(self, target: Target, damage: float) -> None:
        calls = self._runner.calls
        candidate = self._ranks.send(self._candidates.pop(target.name, None), self._owners[target])
        self.pruning.commit(target, candidate["weight"], unpack(candidate["bits"], target.matrix.shape), damage)
        if self.pruning.backend.input_statistic != "none":
            # A candidate stays valid if its matrix's input is computed before the changed matrix runs.
            for other in self.pruning.targets:
                if calls.last[calls.input_owner[other]] > calls.first[target]:
                    self._candidates.pop(other.name, None)

    def _measure(self, cursor: Cursor) -> float:
        criterion, model = self._calibration.config.criterion, self._calibration.model
        if not callable(criterion):
            loss = self._calibration.objective.mean(cursor.hidden())
            value = torch.tensor(loss, dtype=torch.float64).exp().item() if criterion == "perplexity" else loss
        else:
            result = criterion(model)
            model.eval()
            try:
                value = float(result)
            except (TypeError, ValueError):
                raise LadderError(f"The criterion must return one number, got {type(result).__name__}.") from None
        if math.isnan(value):
            raise LadderError("The criterion is NaN, so the candidates cannot be ranked.")
        return value
