"""The paper's Algorithm 1: measure every matrix's next step, and commit the one that hurts least."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation.base import Allocation, priority
from hf_ladder.pruning.curvature.refresh import factor_outputs
from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.pruning.state import SearchState, solve_cost
from hf_ladder.utils.bits import pack, unpack
from hf_ladder.utils.distributed import ALONE
from hf_ladder.utils.rounding import saturate


class ExactSearch(Allocation):
    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._candidates = state.stores.exact_candidates
        # Each process builds, keeps and measures its own candidates, on all the rows.
        self._ranks, self._runner = state.runner.ranks, state.runner.changed(ranks=ALONE)
        self._owners = self._ranks.deal({target: solve_cost(target) for target in state.targets})

    def advance(self, budget: int) -> Iterator[float | None]:
        state = self._state
        if not state.stores.output_factors:
            factor_outputs(state, measure=True)
        sign = -1 if state.settings.greater_is_better else 1
        base = self._ranks.gather(self._measure(Cursor(self._runner)))[0]
        while (remaining := budget - state.masked) > 0:
            alive = [target for target in state.targets if state.survivors(target)]
            steps = {target: min(remaining, state.step(target, target.size)) for target in alive}
            measured = self._try_all(steps)
            damage = {target: sign * (value - base) for target, value in measured.items()}
            # `steps` is in the model's order, and min returns the first of equals.
            best = min(steps, key=lambda target: priority(damage[target], steps[target]))
            if not math.isfinite(damage[best]):
                raise LadderError("The criterion is not finite, so the candidates cannot be ranked.")
            self._commit(best, damage[best])
            base = measured[best]
            state.log.round += 1
            yield base

    def after_repair(self) -> None:
        self._candidates.clear()

    def _try_all(self, steps: dict[Target, int]) -> dict[Target, float]:
        own = {target: count for target, count in steps.items() if self._owners[target] == self._ranks.index}
        values = {target.name: value for target, value in self._try_each(own)}
        for theirs, damping in self._ranks.gather((values, self._state.log.extra_damping)):
            values = values | theirs
            for name, extra in damping.items():
                self._state.note_damping(name, extra)
        return {target: values[target.name] for target in steps}

    def _try_each(self, steps: dict[Target, int]) -> Iterator[tuple[Target, float]]:
        """The criterion with each candidate alone in place. Blocks before a candidate's are run once."""
        cursor = Cursor(self._runner)
        for block in range(max((target.block for target in steps), default=-1) + 1):
            here = {target: count for target, count in steps.items() if target.block == block}
            self._build_missing(cursor, here)
            for target in here:
                with _in_place(target, self._candidates[target.name]["weight"]):
                    value = self._measure(cursor)
                yield target, value
            cursor.run_block(advance=True)

    def _build_missing(self, cursor: Cursor, steps: dict[Target, int]) -> None:
        state, candidates = self._state, self._candidates
        missing = [
            target
            for target, count in steps.items()
            if target.name not in candidates or candidates[target.name]["count"] != count
        ]
        if missing:
            state.factor_inputs(state.measure_inputs(cursor, missing), ALONE)
        for target in missing:
            weight, mask = state.propose(target, steps[target])
            count = mask.new_tensor(steps[target], dtype=torch.long)
            candidates[target.name] = {"weight": saturate(weight, target.dtype), "bits": pack(mask), "count": count}
        state.stores.input_factors.clear()

    def _commit(self, target: Target, damage: float) -> None:
        state, calls = self._state, self._runner.calls
        candidate = self._ranks.send(self._candidates.pop(target.name, None), self._owners[target])
        state.commit(target, candidate["weight"], unpack(candidate["bits"], target.matrix.shape), damage)
        if state.backend.input_statistic != "none":
            # A candidate stays valid if its matrix's input is computed before the changed matrix runs.
            for other in state.targets:
                if calls.last[calls.input_owner[other]] > calls.first[target]:
                    self._candidates.pop(other.name, None)

    def _measure(self, cursor: Cursor) -> float:
        state = self._state
        criterion = state.settings.criterion
        if not callable(criterion):
            loss = state.objective.mean(cursor.hidden())
            value = torch.tensor(loss, dtype=torch.float64).exp().item() if criterion == "perplexity" else loss
        else:
            result = criterion(state.runner.model)
            state.runner.model.eval()
            try:
                value = float(result)
            except (TypeError, ValueError):
                raise LadderError(f"The criterion must return one number, got {type(result).__name__}.") from None
        if math.isnan(value):
            raise LadderError("The criterion is NaN, so the candidates cannot be ranked.")
        return value


@contextmanager
def _in_place(target: Target, weight: Tensor) -> Iterator[None]:
    committed = target.matrix.clone()
    target.write(weight)
    yield
    target.write(committed)
