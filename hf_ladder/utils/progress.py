"""Counting a run's work, and the bar that shows how far it has come."""

import threading
from collections.abc import Callable, Mapping, Sequence

from tqdm.auto import tqdm

#: Each kind of work, and the phase that users see it as.
PHASES = {
    "write": "Writing text",
    "scan": "Finding rare tokens",
    "predict": "Running the dense model",
    "inputs": "Gathering statistics",
    "outputs": "Gathering statistics",
    "factor": "Gathering statistics",
    "solve": "Pruning",
    "sweep": "Pruning",
    "remove": "Pruning",
    "round": "Quantizing",
    "repair": "Repairing",
    "score": "Scoring",
}


class Meter:
    """Turns counts of work into a share of the whole.

    Args:
        stages: the planned cost of each stage. A stage may take less or more, and the share is then corrected.
        costs: the cost of one unit of each kind of work, on the same scale.
    """

    def __init__(self, stages: Sequence[float] = (), costs: Mapping[str, float] | None = None) -> None:
        self._stages, self._costs = list(stages), costs or {}
        #: Each is called when another phase begins.
        self.listeners: list[Callable[[], None]] = []
        self._spent = 0.0
        self.phase = "Starting"

    @property
    def done(self) -> float:
        return self._spent / (self._spent + sum(self._stages)) if any(self._stages) else 1.0

    def count(self, work: str, units: float = 0) -> None:
        """Note that `units` of some work are done. With none, that this work has begun."""
        if self._stages:
            cost = units * self._costs.get(work, 0)
            self._spent += cost
            # A stage that outlasts its plan must not seem to be over.
            self._stages[0] -= min(cost, self._stages[0] / 2)
        if PHASES[work] != self.phase:
            self.phase = PHASES[work]
            for listener in self.listeners:
                listener()

    def end_stage(self) -> None:
        del self._stages[:1]


class ProgressBar:
    """Shows a meter. A thread redraws it every second, so that the clock runs during long operations too."""

    def __init__(self, meter: Meter, enabled: bool, leave: bool = True) -> None:
        self.meter = meter
        #: Shown after the times.
        self.details = ""
        self._bar = tqdm(
            total=1.0,
            desc=meter.phase,
            disable=not enabled,
            leave=leave,
            smoothing=0,
            bar_format="{desc:<23} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left{postfix}",
        )
        meter.listeners.append(self._draw)
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)
        self._clock.start()

    def close(self) -> None:
        self._closed.set()
        self._clock.join()
        self.meter.listeners.remove(self._draw)
        self._draw()
        self._bar.close()

    def _tick(self) -> None:
        while not self._closed.wait(1.0):
            self._draw()

    def _draw(self) -> None:
        done = self.meter.done
        # The bar rounds to whole percents, and must not say 100 before the end.
        self._bar.n = done if done == 1 else min(done, 0.994)
        self._bar.set_description_str(self.meter.phase, refresh=False)
        self._bar.set_postfix_str(self.details)
