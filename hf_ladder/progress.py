"""What a run tells its callbacks, and the bar that shows it."""

import math
from dataclasses import dataclass
from typing import Literal

from tqdm.auto import tqdm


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


class ProgressBar:
    def __init__(self, criterion: str, enabled: bool) -> None:
        self._criterion = criterion
        self._started = False
        self._bar = tqdm(
            total=1.0,
            desc="Calibrating",
            disable=not enabled,
            smoothing=0,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left{postfix}",
        )

    def show(self, progress: Progress) -> None:
        if not self._started:
            self._started = True
            # Restart the clock, so that the time left is judged by this process's pruning alone.
            self._bar.set_description_str("Pruning", refresh=False)
            self._bar.reset()
            self._bar.initial = progress.done
        text = f"sparsity {progress.sparsity:.1%}, loss {progress.loss:.3f}"
        if progress.criterion is not None:
            text += f", {self._criterion} {progress.criterion:.3f}"
        self._bar.n = progress.done
        self._bar.set_postfix_str(text)

    def close(self) -> None:
        self._bar.close()


def share_done(masked: int, start: int, end: int, total: int, geometric: bool) -> float:
    """Fast search is `geometric`: each sweep removes a share of what is left."""
    if masked >= end:
        return 1.0
    if geometric:
        return math.log((total - start) / (total - masked)) / math.log((total - start) / (total - end))
    return (masked - start) / (end - start)
