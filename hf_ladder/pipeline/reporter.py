"""Telling the user how a run goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from hf_ladder.utils.progress import Meter, ProgressBar


@dataclass(frozen=True)
class Progress:
    #: "step" after each sweep, round or block; "rung" when the model stands on a finished rung.
    event: Literal["step", "rung"]
    sparsity: float
    #: The share of the work that is done, from 0 to 1.
    done: float
    #: The calibration loss of the last finished rung, or of the input model.
    loss: float
    #: The search's latest value of its criterion.
    criterion: float | None = None


class Reporter(ProgressBar):
    """A run's bar, which also calls the user's callbacks."""

    def __init__(
        self, meter: Meter, enabled: bool, callbacks: Sequence[Callable[[Progress], None]], criterion: object
    ) -> None:
        super().__init__(meter, enabled)
        self._callbacks = callbacks
        self._criterion_name = criterion if isinstance(criterion, str) else "criterion"

    def notify(
        self, event: Literal["step", "rung"], sparsity: float, loss: float, criterion: float | None = None
    ) -> None:
        measured = "" if criterion is None else f", {self._criterion_name} {criterion:.3f}"
        self.details = f", sparsity {sparsity:.1%}, loss {loss:.3f}{measured}"
        progress = Progress(event, sparsity, self.meter.done, loss, criterion)
        for callback in self._callbacks:
            callback(progress)
