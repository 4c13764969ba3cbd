"""N:M patterns, which leave every matrix the same share of its weights."""

from collections.abc import Callable, Sequence

from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.allocation.baselines.fixed import Uniform
from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.sparsity import Pattern
from hf_ladder.utils.bits import pieces


class Patterned(Uniform):
    def cursor(self) -> Cursor:
        """The one that pruned the blocks goes over the seeded rows too, which are not scored."""
        return Allocation.cursor(self)

    def _counts(self, budget: int) -> dict[Target, int]:
        state = self._state
        left = state.total - budget
        return {target: state.survivors(target) - target.size * left // state.total for target in state.targets}


def check_masks(targets: Sequence[Target], mask: Callable[[Target], Tensor], pattern: Pattern) -> None:
    """`mask` gives what a target keeps at the start, in its parameter's layout."""
    for target in targets:
        groups = target.orient(mask(target)).reshape(-1, pattern.group)
        if any(piece.sum(1).min() < pattern.kept for piece in pieces(groups)):
            raise LadderError(
                f"{target.name} keeps fewer than {pattern.kept} of some {pattern.group} consecutive weights already, "
                f"and zeros are kept, so it cannot take the pattern {pattern}. Start from the dense model."
            )
