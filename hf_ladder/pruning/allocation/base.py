"""What every allocation offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.pruning.state import SearchState


class Allocation(ABC):
    #: Whether `advance`, called afresh on the state after any step, goes on as it would have.
    resumes_between_steps = True

    def __init__(self, state: SearchState) -> None:
        self._state = state

    @abstractmethod
    def advance(self, budget: int) -> Iterator[float | None]:
        """Prune until exactly `budget` weights are masked.

        Yields after each step, with the latest value of the criterion if there is one.
        """

    def after_repair(self) -> None:  # noqa: B027  # most have nothing to do
        """Forget whatever no longer holds now that all the survivors have moved."""

    def cursor(self) -> Cursor:
        """A place from which the committed model can be run, once `advance` has ended."""
        state = self._state
        return Cursor(state.runner, state.precision, state.scored_rows)


def priority(damage: float, removed: int) -> tuple[float, float, int]:
    """The paper's order of candidates: the least damage for each weight, then in all, then the longest step."""
    return damage / removed, damage, -removed
