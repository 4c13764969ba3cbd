"""How far a run has come, by a coarse plan and the pace that it keeps, and the bar that shows this."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

from tqdm.auto import tqdm

#: Until a step says how far it is, the clock stands in, up to this share.
_MOST_GUESSED_SHARE = 0.9
#: Before a phase has run, it is taken to have kept its planned pace for this share of a step. With less, the first
#: seconds, which are often the slowest, would swing the time that is left.
_PRIOR_SHARE = 0.1


class Step(NamedTuple):
    #: As users see it. The steps of one phase are taken to run at one pace.
    phase: str
    seconds: float
    #: Tells apart the steps of one phase.
    part: Hashable = None


class Meter:
    """Follows a run through its planned `steps`, each of which must take some time."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = [Step("Starting", 0.0), *steps]
        self._index, self._began = 0, time.monotonic()
        self._share = self._done = 0.0
        #: By phase, the seconds that its finished steps took, and those that were planned for them.
        self._took: Counter[str] = Counter()
        self._planned: Counter[str] = Counter()

    @property
    def phase(self) -> str:
        return self._steps[self._index].phase

    def begin(self, phase: str, part: Hashable = None) -> None:
        """End the current step, and skip to this one. If the plan has no such step, the current one goes on."""
        for index, step in enumerate(self._steps):
            if (step.phase, step.part) == (phase, part):
                self._took.update({self.phase: time.monotonic() - self._began})
                self._planned.update({self.phase: self._steps[self._index].seconds})
                self._began, self._share, self._index = time.monotonic(), 0.0, index

    def advance(self, share: float) -> None:
        """Note that a further `share` of the current step is done."""
        self._share = min(1.0, self._share + share)

    def finish(self) -> None:
        self._share, self._index = 1.0, len(self._steps) - 1

    @property
    def done(self) -> float:
        """The share of the planned work that is done. It never falls."""
        left = sum(step.seconds for step in self._left())
        self._done = max(self._done, 1 - left / sum(step.seconds for step in self._steps))
        return self._done

    @property
    def seconds_left(self) -> float:
        """The plan for what is left, with each phase at the pace that it has kept so far."""
        return sum(step.seconds * self._pace(step, counts_current=True) for step in self._left())

    def _left(self) -> list[Step]:
        current, *later = self._steps[self._index :]
        return [current._replace(seconds=(1 - self._current_share()) * current.seconds), *later]

    def _current_share(self) -> float:
        step = self._steps[self._index]
        if self._share or not step.seconds:
            return self._share
        expected = step.seconds * self._pace(step, counts_current=False)
        return min(_MOST_GUESSED_SHARE, (time.monotonic() - self._began) / expected)

    def _pace(self, step: Step, counts_current: bool) -> float:
        """Divide the time that the step's phase has taken by the time that was planned for that much."""
        prior = _PRIOR_SHARE * max(each.seconds for each in self._steps if each.phase == step.phase) or 1.0
        took, planned = self._took[step.phase] + prior, self._planned[step.phase] + prior
        if counts_current and step.phase == self.phase:
            took += time.monotonic() - self._began
            planned += self._current_share() * self._steps[self._index].seconds
        return took / planned


class ProgressBar:
    """Shows a meter. A thread redraws it every second, so that the clock runs during long operations too."""

    def __init__(self, meter: Meter, enabled: bool, leave: bool = True) -> None:
        self.meter = meter
        #: Shown after the times.
        self.details = ""
        bar_format = "{desc:<20} {percentage:3.0f}%|{bar}| {elapsed} elapsed{postfix}"
        self._bar = tqdm(total=1.0, desc=meter.phase, disable=not enabled, leave=leave, bar_format=bar_format)
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)
        self._clock.start()

    def begin(self, phase: str, part: Hashable = None) -> None:
        """Do as `Meter.begin` does, and show the new phase at once."""
        self.meter.begin(phase, part)
        self._draw()

    def close(self) -> None:
        self._closed.set()
        self._clock.join()
        self._draw()
        self._bar.close()

    def _tick(self) -> None:
        while not self._closed.wait(1.0):
            self._draw()

    def _draw(self) -> None:
        done, left = self.meter.done, tqdm.format_interval(self.meter.seconds_left)
        # The bar rounds to whole percents, and must not say 100 before the end.
        self._bar.n = done if done == 1 else min(done, 0.994)
        self._bar.set_description_str(self.meter.phase, refresh=False)
        self._bar.set_postfix_str(f"{left} left{self.details}")


@contextmanager
def counting_bar(phase: str, total: float, enabled: bool) -> Iterator[Callable[[float], None]]:
    """Show a bar for one step of `total` units, and give the function that counts them. The bar is gone afterwards."""
    with closing(ProgressBar(Meter([Step(phase, 1.0)]), enabled, leave=False)) as bar:
        bar.begin(phase)
        bar.meter.advance(1e-9)  # so that the clock does not stand in
        yield lambda units: bar.meter.advance(units / total)
