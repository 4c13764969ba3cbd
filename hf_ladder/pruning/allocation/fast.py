"""The default search: the paper's greedy rule, with every candidate's damage estimated by the same passes."""

import math
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import Tensor

from hf_ladder.config import LadderPruningConfig
from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation.base import Allocation, Work, priority
from hf_ladder.pruning.pruning import Pruning
from hf_ladder.utils.bits import pack, unpack
from hf_ladder.utils.heap import release_freed_memory
from hf_ladder.utils.tensor_store import Tensors

#: A sweep commits about this share of the weights that its candidates would remove. With less, the search is choosier,
#: and needs more sweeps.
_ACCEPTED_SHARE = 0.43
#: A sweep reads this many tokens, or this share of the sequences if that is more. More would rank with less noise.
_SWEEP_TOKENS, _SWEEP_SHARE = 2048, 1 / 10
#: The statistics are measured again once this share of the survivors is left. They change slowly, so the time is
#: better spent on more sequences than on more refreshes.
_REFRESH_AT_SHARE = 0.55
#: Until this share is left, a backend that can will only update its factors.
_FACTORISE_AT_SHARE = 0.4
#: Older estimates of a candidate were made on a model that has changed too much since.
_AVERAGED_SWEEPS = 3


class FastSearch(Allocation):
    """Holds a candidate for every matrix. Each sweep estimates all their damages, and commits the least harmful."""

    resumes_between_steps = keeps_all_blocks = True
    saved = ("_candidates", "_estimates")

    def __init__(self, pruning: Pruning) -> None:
        super().__init__(pruning)
        self._calibration, self._masks = pruning.calibration, pruning.masks
        self._candidates = pruning.calibration.workspace.working_store()
        #: The damage that each sweep has estimated for a matrix's waiting candidate.
        self._estimates: dict[str, list[float]] = {}

    def advance(self, budget: int) -> Iterator[float | None]:
        curvature = self.pruning.curvature
        while self._masks.masked < budget:
            if self._share_left(curvature.refreshed_at) <= _REFRESH_AT_SHARE:
                are_near = self._share_left(curvature.factorised_at) > _FACTORISE_AT_SHARE
                curvature.refresh(self._masks.survivors(), updates=are_near and self.pruning.backend.updates_factors)
                release_freed_memory()
            yield self._sweep(budget)

    def finish(self) -> None:
        self._candidates.clear()

    @classmethod
    def work(cls, config: LadderPruningConfig, targets: int, start: float, end: float, is_first: bool) -> Work:
        strides = math.log((1 - start) / (1 - end)) / config.stride
        return Work(passes=strides + is_first, refreshes=max(is_first, end - start), solves=strides + is_first)

    @classmethod
    def candidate_bytes(cls, target: Target, is_approximate: bool) -> int:
        experts, outputs, inputs = target.stack_shape
        change = target.size + 4 * experts * (outputs + inputs) if is_approximate else 4 * target.size
        return change + target.size // 8

    def _sweep(self, budget: int) -> float:
        calibration, masks = self._calibration, self._masks
        steps = {target: self._step(target) for target in masks.targets if masks.survivors(target)}
        missing = {target: target.solve_cost for target in steps if target.name not in self._candidates}
        for target, candidate in calibration.ranks.compute(missing, self._candidate):
            self._candidates[target.name] = candidate
        release_freed_memory()
        numbers = calibration.slice(_SWEEP_TOKENS, _SWEEP_SHARE)
        criterion, damages = self.pruning.curvature.estimate_damage(numbers, self._change)
        release_freed_memory()
        damages = {target: self._averaged(target, damages.get(target, 0)) for target in steps}

        goal = self._goal(budget)
        for target in sorted(steps, key=lambda target: priority(damages[target], steps[target])):
            self._commit(target, min(steps[target], budget - masks.masked), damages[target])
            if masks.masked >= goal:
                break
        calibration.round += 1
        return criterion

    def _change(self, target: Target) -> Tensor | None:
        if target.name not in self._candidates:
            return None
        return change_of(self._candidates[target.name], self._calibration.product_dtype)

    def _averaged(self, target: Target, damage: float) -> float:
        """Average a candidate's latest estimates. Each is noisy, and one that waits gets another with each sweep."""
        estimates = self._estimates.setdefault(target.name, [])
        estimates.append(damage)
        return fmean(estimates[-_AVERAGED_SWEEPS:])

    def _goal(self, budget: int) -> int:
        """Find where this sweep ends. Those before the rung share the way evenly, so none is spent on a remainder."""
        total = self._masks.total
        now, then = self._masks.survivors(), total - budget
        sweeps = round(math.log(then / now) / math.log1p(-_ACCEPTED_SHARE * self._calibration.config.stride))
        if sweeps <= 1:
            return budget
        return total - math.floor(now * (then / now) ** (1 / sweeps))

    def _step(self, target: Target) -> int:
        return self.pruning.step_size(target, self._masks.survivors(target))

    def _candidate(self, target: Target) -> Tensors:
        weight, mask = self.pruning.propose(target, self._step(target))
        in_bytes = self._calibration.product_dtype != torch.float32
        return as_candidate(weight.sub_(target.read()), mask, in_bytes)

    def _commit(self, target: Target, count: int, damage: float) -> None:
        candidate = self._candidates.pop(target.name)
        del self._estimates[target.name]
        if count < self._step(target):  # the rung's boundary cuts the step short
            self.pruning.remove({target: count})
        else:
            mask = unpack(candidate["bits"], target.matrix.shape)
            self.pruning.commit(target, (target.read() + change_of(candidate, torch.float32)) * mask, mask, damage)

    def _share_left(self, survivors_then: int | None) -> float:
        """Find the share that is left of the survivors of some earlier time, or 0 if there was no such time."""
        return self._masks.survivors() / survivors_then if survivors_then else 0


def as_candidate(change: Tensor, mask: Tensor, in_bytes: bool) -> Tensors:
    """Pack a proposal as its `change`, which is used up, so that it outlives small changes to the weights under it.

    Together the candidates have as many numbers as the model. A byte for each errs by about 1% of the change.
    """
    if not in_bytes:
        return {"change": change, "bits": pack(mask)}
    columns = _divide_by_largest(change, -2)
    rows = _divide_by_largest(change, -1) / 127
    return {"change": change.mul_(127).round_().to(torch.int8), "rows": rows, "columns": columns, "bits": pack(mask)}


def change_of(candidate: Tensors, dtype: torch.dtype) -> Tensor:
    change = candidate["change"].to(dtype)
    if "rows" in candidate:
        change.mul_(candidate["rows"].to(dtype)).mul_(candidate["columns"].to(dtype))
    return change


def _divide_by_largest(change: Tensor, axis: int) -> Tensor:
    """Divide in place by the largest size along `axis`, and return those sizes."""
    largest = change.abs().amax(axis, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    change /= largest
    return largest
