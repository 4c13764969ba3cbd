"""Taking a prepared search up through its rungs: allocate, repair, score, and keep each."""

from collections.abc import Callable, Sequence

from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import RungEntry
from hf_ladder.pruning.allocation import make_allocation
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.checkpoint import Checkpoint
from hf_ladder.pruning.repair import repair
from hf_ladder.pruning.reporter import Reporter
from hf_ladder.pruning.state import SearchState
from hf_ladder.sparsity import masked_count


def climb(
    state: SearchState,
    sparsities: Sequence[float],
    builder: FamilyBuilder,
    checkpoint: Checkpoint | None,
    reporter: Reporter,
    describe_rung: Callable[[SearchState, float, float], RungEntry],
) -> None:
    """`describe_rung` makes the report's entry from a finished rung's state, sparsity and loss."""
    if checkpoint:
        checkpoint.restore(state, builder)
    finished = state.log.rungs
    for _ in range(1 + len(finished)):  # the preparation is a stage too
        state.meter.end_stage()
    reporter.loss = (finished[-1]["calibration_loss"] if finished else None) or state.initial_loss
    reporter.sparsity = state.masked / state.total
    allocation = make_allocation(state)
    reporter.notify("step")

    for sparsity in sparsities[len(finished) :]:
        budget = masked_count(sparsity, state.total)
        if budget > state.masked:
            _prune_to(budget, state, allocation, builder, checkpoint, reporter)
            if state.settings.repair_passes:
                repair(state)
                allocation.after_repair()
            reporter.loss = state.calibration_loss(allocation.cursor())
        for target in state.targets:
            weight = target.parameter.data.to(target.dtype)
            builder.add(sparsity, target.name, weight, target.stored(state.mask(target)).to(weight.device))
        finished.append(describe_rung(state, sparsity, reporter.loss))
        if checkpoint:
            checkpoint.save(state, builder)
        state.meter.end_stage()
        reporter.notify("rung")


def _prune_to(
    budget: int,
    state: SearchState,
    allocation: Allocation,
    builder: FamilyBuilder,
    checkpoint: Checkpoint | None,
    reporter: Reporter,
) -> None:
    counts_removals = not state.settings.uses_fast_search  # which counts its own work
    if counts_removals:
        state.meter.count("remove")
    masked = state.masked
    for criterion in allocation.advance(budget):
        # After the last step, the rung's own checkpoint is near, and its repair is still to come.
        if checkpoint and checkpoint.is_due and allocation.resumes_between_steps and state.masked < budget:
            checkpoint.save(state, builder)
        if counts_removals:
            state.meter.count("remove", state.masked - masked)
        masked = state.masked
        reporter.sparsity = masked / state.total
        reporter.notify("step", criterion)
