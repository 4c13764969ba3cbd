"""N:M patterns, which leave every matrix the same share of its weights."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.sparsity import Pattern
from hf_ladder.utils.bits import pieces


class Patterned(Allocation):
    def advance(self, budget: int) -> Iterator[float | None]:
        masks = self.pruning.masks
        left = masks.total - budget
        counts = {target: masks.survivors(target) - target.size * left // masks.total for target in masks.targets}
        yield from self.pruning.remove_by_block(counts)


def check_masks(targets: Sequence[Target], mask: Callable[[Target], Tensor], pattern: Pattern) -> None:
    """Refuse a start that has too many zeros in some group. `mask` gives a target's, in its parameter's layout."""
    for target in targets:
        groups = target.orient(mask(target)).reshape(-1, pattern.group)
        if any(piece.sum(1).min() < pattern.kept for piece in pieces(groups)):
            raise LadderError(
                f"{target.name} keeps fewer than {pattern.kept} of some {pattern.group} consecutive weights already, "
                f"and zeros are kept, so it cannot take the pattern {pattern}. Start from the dense model."
            )
