"""Taking a prepared search up through its rungs, and telling the user how it goes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.pruning.allocation import SearchState, make_allocation
from hf_ladder.pruning.checkpoint import Checkpoint
from hf_ladder.sparsity import masked_count
from hf_ladder.utils.progress import Meter, Progress, ProgressBar


class Reporter:
    """Calls the callbacks, and keeps the bar up to date."""

    def __init__(
        self, meter: Meter, callbacks: Sequence[Callable[[Progress], None]], show_bar: bool, criterion_name: str
    ) -> None:
        self.sparsity, self.loss = 0.0, math.nan
        self._meter, self._callbacks, self._criterion_name = meter, callbacks, criterion_name
        self._bar = ProgressBar(meter, show_bar)

    def notify(self, event: Literal["step", "rung"], criterion: float | None = None) -> None:
        details = [f"sparsity {self.sparsity:.1%}", f"loss {self.loss:.3f}"]
        if criterion is not None:
            details.append(f"{self._criterion_name} {criterion:.3f}")
        self._bar.details = ", ".join(details)
        progress = Progress(event, self.sparsity, self._meter.done, self.loss, criterion)
        for callback in self._callbacks:
            callback(progress)

    def close(self) -> None:
        self._bar.close()


def climb(
    state: SearchState,
    sparsities: Sequence[float],
    builder: FamilyBuilder,
    checkpoint: Checkpoint | None,
    reporter: Reporter,
    describe_rung: Callable[[float, float], dict[str, Any]],
) -> None:
    """`describe_rung` makes the report's entry from a finished rung's sparsity and loss."""
    if checkpoint:
        checkpoint.restore(state, builder)
    rungs, meter = state.ledger.rungs, state.meter
    for _ in range(1 + len(rungs)):
        meter.end_stage()
    reporter.loss = rungs[-1]["calibration_loss"] if rungs else state.initial_loss
    reporter.sparsity = state.masked / state.total
    allocation = make_allocation(state)
    reporter.notify("step")
    for sparsity in sparsities[len(rungs) :]:
        if (budget := masked_count(sparsity, state.total)) > state.masked:
            masked = state.masked
            if not state.config.uses_fast_search:
                meter.count("remove")
            for criterion in allocation.advance(budget):
                # After the last step, the rung's own checkpoint is near, and its repair is still to come.
                if checkpoint and checkpoint.is_due and allocation.resumes_between_steps and state.masked < budget:
                    checkpoint.save(state, builder)
                if not state.config.uses_fast_search:  # which counts its own work
                    meter.count("remove", state.masked - masked)
                masked = state.masked
                reporter.sparsity = masked / state.total
                reporter.notify("step", criterion)
            reporter.loss = state.calibration_loss(allocation.cursor())
        for target in state.targets:
            weight = target.parameter.data.to(target.dtype)
            builder.add(sparsity, target.name, weight, target.stored(state.mask(target)).to(weight.device))
        rungs.append(describe_rung(sparsity, reporter.loss))
        if checkpoint:
            checkpoint.save(state, builder)
        meter.end_stage()
        reporter.notify("rung")
