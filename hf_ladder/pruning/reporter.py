"""Telling the user how a run goes."""

import math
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


class Reporter:
    """Calls the callbacks, and keeps the bar up to date."""

    def __init__(
        self, meter: Meter, callbacks: Sequence[Callable[[Progress], None]], show_bar: bool, criterion_name: str
    ) -> None:
        self.sparsity, self.loss = 0.0, math.nan
        self._meter = meter
        self._callbacks = callbacks
        self._criterion_name = criterion_name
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
