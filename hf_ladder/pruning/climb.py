"""Taking a prepared search through its rungs: allocate, repair, quantize if asked, score, and keep each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from transformers import PreTrainedModel

from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import RungEntry
from hf_ladder.family.family import Family
from hf_ladder.models.modes import holding
from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation import make_allocation
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.checkpoint import Checkpoint
from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.pruning.quantization.budgets import Budget
from hf_ladder.pruning.quantization.rung import QuantizedRung, quantized
from hf_ladder.pruning.repair import repair
from hf_ladder.pruning.reporter import Reporter
from hf_ladder.pruning.state import SearchState
from hf_ladder.rung_names import RungName, Rungs
from hf_ladder.sparsity import masked_count
from hf_ladder.utils.heap import release_freed_memory


@dataclass(frozen=True)
class Climb:
    state: SearchState
    builder: FamilyBuilder
    checkpoint: Checkpoint | None
    reporter: Reporter
    #: Makes the report's entry from a finished rung's state, sparsity, loss and codes.
    describe_rung: Callable[[SearchState, RungName, float, float | None, QuantizedRung | None], RungEntry]
    ends: Sequence[Target]
    budgets: Mapping[RungName, Budget]

    def prune(self, rungs: Rungs) -> None:
        state, reporter = self.state, self.reporter
        self._resume()
        allocation = make_allocation(state)
        for name, sparsity in self._unfinished(rungs):
            budget = masked_count(sparsity, state.total)
            is_new = budget > state.masked
            if is_new:
                self._prune_to(budget, allocation)
                if state.settings.repair_passes:
                    repair(state)
                    allocation.after_repair()
            if self.budgets:
                # The next rung is pruned from these weights, and not from the rounded ones.
                with state.restoring_weights():
                    self._keep_quantized(name, sparsity, is_scored=True)
                continue
            if is_new:
                reporter.loss = state.calibration_loss(allocation.cursor())
            for target in state.targets:
                weight = target.parameter.data.to(target.dtype)
                self.builder.add(name, target.name, weight, target.stored(state.mask(target)).to(weight.device))
            state.log.rungs.append(self.describe_rung(state, name, sparsity, reporter.loss, None))

    def quantize(self, family: Family) -> None:
        state = self.state
        self._resume()
        for name, sparsity in self._unfinished(family.rungs):
            for target in state.targets:
                state.set_mask(target, target.orient(family.mask(name, target.name, target.device)))
            for each in family.overrides:
                self.builder.add(name, each, family.tensor(name, each), None)
            self.reporter.sparsity = sparsity
            with standing_on(state.runner.model, state.targets, family, name):
                # A calibration loss on these rows would not compare with those in the report.
                self._keep_quantized(name, sparsity, is_scored=False)
            state.stores.forget_statistics()

    def _resume(self) -> None:
        state, reporter = self.state, self.reporter
        if self.checkpoint:
            self.checkpoint.restore(state, self.builder)
        finished = state.log.rungs
        for _ in range(1 + len(finished)):  # the preparation is a stage too
            state.meter.end_stage()
        reporter.loss = (finished[-1]["calibration_loss"] if finished else None) or state.initial_loss
        reporter.sparsity = state.masked / state.total
        reporter.notify("step")

    def _unfinished(self, rungs: Rungs) -> Iterator[tuple[RungName, float]]:
        """Each rung that is still to be made. When the next is asked for, the last is taken as finished."""
        for name, sparsity in list(rungs.items())[len(self.state.log.rungs) :]:
            yield name, sparsity
            if self.checkpoint and (self.checkpoint.is_due_after_a_rung or name == list(rungs)[-1]):
                self.checkpoint.save(self.state, self.builder)
            release_freed_memory()
            self.state.meter.end_stage()
            self.reporter.notify("rung")

    def _prune_to(self, budget: int, allocation: Allocation) -> None:
        state, checkpoint = self.state, self.checkpoint
        counts_removals = not state.settings.uses_fast_search  # which counts its own work
        if counts_removals:
            state.meter.count("remove")
        masked = state.masked
        for criterion in allocation.advance(budget):
            # After the last step, the rung's own checkpoint is near, and its repair is still to come.
            if checkpoint and checkpoint.is_due and allocation.resumes_between_steps and state.masked < budget:
                checkpoint.save(state, self.builder)
            if counts_removals:
                state.meter.count("remove", state.masked - masked)
            masked = state.masked
            self.reporter.sparsity = masked / state.total
            self.reporter.notify("step", criterion)

    def _keep_quantized(self, name: RungName, sparsity: float, is_scored: bool) -> None:
        with quantized(self.state, self.ends, self.budgets[name]) as rung:
            state, loss = rung.state, None
            for target, codes in rung.tensors():
                self.builder.add_quantized(name, target.name, codes.transposed() if target.transposed else codes)
            if is_scored:
                loss = state.calibration_loss(Cursor(state.runner, state.precision, state.scored_rows))
                self.reporter.loss = loss
            state.log.rungs.append(self.describe_rung(state, name, sparsity, loss, rung))


def standing_on(
    model: PreTrainedModel, targets: Sequence[Target], family: Family, rung: RungName
) -> AbstractContextManager[None]:
    """Write a rung's targets into a model in its working mode, and hold the rung's overrides for a while."""
    for target in targets:
        target.write(target.orient(family.tensor(rung, target.name, target.device)))
    tensors = model.state_dict(keep_vars=True)
    return holding({tensors[name]: family.tensor(rung, name) for name in family.overrides})
