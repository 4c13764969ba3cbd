"""The default search: the paper's greedy rule, with every candidate's damage estimated by the same passes."""

import math
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor

from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation.base import Allocation, priority
from hf_ladder.pruning.allocation.candidates import as_candidate, change_of
from hf_ladder.pruning.curvature.refresh import refresh_statistics
from hf_ladder.pruning.curvature.sensitivity import estimate_damage
from hf_ladder.pruning.curvature.slices import SLICE_SHARE, SLICE_TOKENS, slice_of_rows
from hf_ladder.pruning.state import SearchState, solve_cost
from hf_ladder.pruning.stores import FastCandidate
from hf_ladder.sparsity import masked_count
from hf_ladder.utils.bits import unpack
from hf_ladder.utils.heap import release_freed_memory

#: A sweep commits about this share of the weights that its candidates would remove. With less, the search is choosier,
#: and needs more sweeps.
ACCEPTED_SHARE = 0.43
#: The statistics are measured again once this share of the survivors is left. They change slowly, so the time is
#: better spent on more rows than on more refreshes.
REFRESH_AT_SHARE = 0.55
#: Until this share is left, a backend that can will only update its factors.
FACTORISE_AT_SHARE = 0.4

#: Older estimates of a candidate were made on a model that has changed too much since.
_AVERAGED_SWEEPS = 3


class FastSearch(Allocation):
    def __init__(self, state: SearchState) -> None:
        super().__init__(state)

        self._sweep_fraction = ACCEPTED_SHARE * state.settings.step_fraction

        self._candidates = state.stores.fast_candidates

    def advance(self, budget: int) -> Iterator[float | None]:
        state = self._state
        while state.masked < budget:
            if self._share_left(state.log.refreshed_at) <= REFRESH_AT_SHARE:
                are_near = self._share_left(state.log.factorised_at) > FACTORISE_AT_SHARE
                refresh_statistics(state, updates=are_near and state.backend.updates_factors)
                release_freed_memory()
            yield self._sweep(budget)
        if budget == masked_count(state.settings.sparsities[-1], state.total):
            self._candidates.clear()  # no sweep follows, and the repair can use the room
        release_freed_memory()

    def _sweep(self, budget: int) -> float:
        state = self._state
        steps = {target: self._step(target) for target in state.targets if state.survivors(target)}
        missing = {target: solve_cost(target) for target in steps if target.name not in self._candidates}
        state.meter.count("solve")
        for target, candidate in state.runner.ranks.compute(missing, self._candidate):
            self._candidates[target.name] = candidate
            state.meter.count("solve", missing[target])
        release_freed_memory()
        criterion, damages = estimate_damage(state, slice_of_rows(state, SLICE_SHARE, SLICE_TOKENS), self._change)
        release_freed_memory()
        damages = {target: self._averaged(target, damages.get(target, 0)) for target in steps}

        goal = self._goal(budget)
        for target in sorted(steps, key=lambda target: priority(damages[target], steps[target])):
            self._commit(target, min(steps[target], budget - state.masked), damages[target])
            if state.masked >= goal:
                break
        state.log.round += 1
        return criterion

    def _change(self, target: Target) -> Tensor | None:
        if target.name not in self._candidates:
            return None
        return change_of(self._candidates[target.name], self._state.precision.backward or torch.float32)

    def _averaged(self, target: Target, damage: float) -> float:
        """One slice's estimate is noisy, and a candidate that waits gets another with each sweep."""
        estimates = self._state.log.estimates.setdefault(target.name, [])
        estimates.append(damage)
        return fmean(estimates[-_AVERAGED_SWEEPS:])

    def _goal(self, budget: int) -> int:
        """The sweeps that are left before the rung share the way evenly, so none is spent on a remainder."""
        state = self._state
        now, then = state.total - state.masked, state.total - budget
        sweeps = round(math.log(then / now) / math.log1p(-self._sweep_fraction))
        if sweeps <= 1:
            return budget
        return state.total - math.floor(now * (then / now) ** (1 / sweeps))

    def _step(self, target: Target) -> int:
        return self._state.step(target, self._state.survivors(target))

    def _candidate(self, target: Target) -> FastCandidate:
        weight, mask = self._state.propose(target, self._step(target))
        return as_candidate(weight.sub_(target.read()), mask, in_bytes=self._state.precision.backward is not None)

    def _commit(self, target: Target, count: int, damage: float) -> None:
        candidate = self._candidates.pop(target.name)
        del self._state.log.estimates[target.name]
        if count < self._step(target):  # the rung's boundary cuts the step short
            self._state.prune({target: count})
        else:
            mask = unpack(candidate["bits"], target.matrix.shape)
            self._state.commit(target, (target.read() + change_of(candidate, torch.float32)) * mask, mask, damage)

    def _share_left(self, masked_then: int | None) -> float:
        """Of the weights that had survived at some time, or 0 if that was never."""
        state = self._state
        return 0 if masked_then is None else (state.total - state.masked) / (state.total - masked_then)
