"""What every allocation offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from hf_ladder.calibration.runner import Cursor
from hf_ladder.config import LadderPruningConfig
from hf_ladder.models.targets import Target
from hf_ladder.pruning.pruning import Pruning
from hf_ladder.utils.tensor_store import Resumable


class Work(NamedTuple):
    """Roughly what it takes to go from one rung to the next, for the estimate of a run's time."""

    #: Over all the sequences, with a pass forward and back counting as three.
    passes: float
    #: How often every H is measured and factorised, and how often every matrix is solved.
    refreshes: float
    solves: float


class Allocation(Resumable, ABC):
    """Decides how many weights each matrix loses, and has `self.pruning` remove them. A subclass needs only `advance`.

    One object makes all the rungs of a run. If it keeps anything between them, it names that in `saved`.
    """

    #: Whether `advance`, called afresh after any of its steps, goes on as it would have. If not, only rungs resume.
    resumes_between_steps: ClassVar[bool] = False
    #: Whether it calls `Curvature.refresh`, and so holds the H of every block at once.
    keeps_all_blocks: ClassVar[bool] = False

    def __init__(self, pruning: Pruning) -> None:
        self.pruning = pruning
        #: If `advance` leaves one, the rung's loss is measured from there, which saves running the blocks before it.
        self.cursor: Cursor | None = None

    @abstractmethod
    def advance(self, budget: int) -> Iterator[float | None] | None:
        """Prune until exactly `budget` weights are masked, counting those that are already.

        It may yield after each step, with the latest value of the criterion if there is one, to move the bar.
        """

    def after_repair(self) -> None:
        """Forget whatever no longer holds now that all the survivors have moved."""

    def finish(self) -> None:
        """Free what it holds, once the last rung is reached. That rung's repair can use the room."""

    @classmethod
    def work(cls, config: LadderPruningConfig, targets: int, start: float, end: float, is_first: bool) -> Work:
        """Guess at the work between two sparsities, for a model with so many `targets`."""
        return Work(passes=1, refreshes=1, solves=1)

    @classmethod
    def candidate_bytes(cls, target: Target, is_approximate: bool) -> int:
        """Count what it holds for a target between steps, for the estimate of a run's memory."""
        return 0


def priority(damage: float, removed: int) -> tuple[float, float, int]:
    """Order candidates as the paper does: by the damage for each weight, then in all, then the longest step first."""
    return damage / removed, damage, -removed
