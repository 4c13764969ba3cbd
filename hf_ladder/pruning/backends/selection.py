"""Selections: which weights go, given a backend's scores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.utils.bits import count_nonzero
from hf_ladder.utils.linalg import apportion

#: How many survivors a rough selection takes its threshold from. More are slower, and hardly more exact.
_THRESHOLD_SAMPLE = 1 << 14
#: The true threshold seldom lies more places than this from the sample's: four standard deviations.
_SAMPLE_MARGIN = 256

#: Takes scores, which it may overwrite, and the share of the removal to make. Gives a mask of 1.0 and 0.0.
RoughSelection = Callable[[Tensor, float], Tensor]


class Selection(ABC):
    """A rule such as "the 1,000 lowest". One that holds for every part of a matrix alike needs only `__call__`."""

    #: The rule looks at runs of this many columns, which must not be split. None if it takes any part as a whole.
    group: int | None = None

    @abstractmethod
    def __call__(self, scores: Tensor, mask: Tensor) -> Tensor:
        """The new mask. It is False wherever `mask` is."""

    @property
    def is_empty(self) -> bool:
        """Whether it is known to remove nothing."""
        return False

    def within_rows(self, scores: Tensor, mask: Tensor) -> Tensor:
        """The same, for scores that can be compared only within a row."""
        return self(scores, mask)

    def split(self, masks: Sequence[Tensor]) -> list["Selection"]:
        """A selection for each of some parts of the matrix, such as groups of columns, that together do this one."""
        return [self for _ in masks]

    def rough(self, mask: Tensor, dtype: torch.dtype) -> RoughSelection:
        """For a solver's provisional masks, which may be quick rather than exact. They have the scores' `dtype`."""
        return lambda scores, share: self(scores, mask).to(dtype)


@dataclass(frozen=True)
class Lowest(Selection):
    """Exactly `count` more weights. Rows and other parts share them in proportion to their survivors."""

    count: int

    def __call__(self, scores: Tensor, mask: Tensor) -> Tensor:
        return drop_lowest(scores, mask, self.count)

    @property
    def is_empty(self) -> bool:
        return self.count == 0

    def within_rows(self, scores: Tensor, mask: Tensor) -> Tensor:
        return drop_lowest(scores, mask, apportion(self.count, mask.sum(1)))

    def split(self, masks: Sequence[Tensor]) -> list[Selection]:
        survivors = torch.stack([mask.sum() for mask in masks])
        return [Lowest(share) for share in apportion(self.count, survivors).tolist()]

    def rough(self, mask: Tensor, dtype: torch.dtype) -> RoughSelection:
        survivors = count_nonzero(mask)
        alive, sample = mask.view(torch.uint8).to(dtype), _sample_survivors(mask, survivors)

        def select(scores: Tensor, share: float) -> Tensor:
            rank = int(self.count * share) * len(sample) // max(1, survivors)
            threshold = scores.take(sample).sort().values[min(rank, len(sample) - 1)]
            return scores.ge_(threshold).mul_(alive)

        return select


class PerGroup(Selection):
    """Keeps the `kept` highest of every `group` consecutive columns, in each row."""

    group: int

    def __init__(self, kept: int, group: int) -> None:
        self.kept, self.group = kept, group

    def __call__(self, scores: Tensor, mask: Tensor) -> Tensor:
        runs = mask.reshape(-1, self.group)
        return drop_lowest(scores.reshape(runs.shape), runs, runs.sum(1) - self.kept).view(mask.shape)

    def rough(self, mask: Tensor, dtype: torch.dtype) -> RoughSelection:
        count = count_nonzero(mask) - mask.numel() // self.group * self.kept
        if count == 0:
            return super().rough(mask, dtype)

        def select(scores: Tensor, share: float) -> Tensor:
            """Of those that the rule would remove, the lowest go first."""
            kept = self(scores, mask)
            return Lowest(count).rough(mask & ~kept, dtype)(scores, share).add_(kept)

        return select


def drop_lowest(scores: Tensor, mask: Tensor, count: int | Tensor) -> Tensor:
    """Return `mask` less its `count` lowest-scoring survivors. Ties go to the lower index, on every device.

    A tensor `count` gives one count for each row; an integer is a count for the whole matrix.
    """
    if scores.shape != mask.shape or scores.isnan().any():
        raise LadderError(f"A backend's scores must have the mask's shape, {list(mask.shape)}, and hold no NaN.")
    if not isinstance(count, Tensor):
        return _drop_lowest_of_all(scores.flatten(), mask.flatten(), count).view(mask.shape)
    scores, count = scores.masked_fill(~mask, torch.inf), count[:, None]
    threshold = scores.sort(dim=1).values.gather(1, (count - 1).clamp_(min=0))
    below = scores < threshold
    tied = (scores == threshold) & mask
    tied &= tied.cumsum(1, dtype=torch.int32) <= count - below.sum(1, keepdim=True)
    return mask & ~(below | tied)


def _drop_lowest_of_all(scores: Tensor, mask: Tensor, count: int) -> Tensor:
    """A sample tells where the threshold lies, so that only the few scores near it need sorting."""
    if count == 0:
        return mask.clone()
    survivors = count_nonzero(mask)
    assert count <= survivors
    sample = scores[_sample_survivors(mask, survivors)].sort().values
    middle, margin = count * len(sample) // survivors, _SAMPLE_MARGIN
    while True:
        low, high = middle - margin, middle + margin
        kept = mask & ~(scores < sample[low]) if low > 0 else mask.clone()
        near = (kept & (scores <= sample[high]) if high < len(sample) else kept).nonzero()[:, 0]
        left = count - (survivors - count_nonzero(kept))
        if 0 <= left <= len(near):
            return kept.index_fill_(0, near[scores[near].argsort(stable=True)[:left]], False)
        margin *= 4


def _sample_survivors(mask: Tensor, survivors: int) -> Tensor:
    """Flat positions of some survivors, or of all of them if they are few."""
    if survivors > 4 * _THRESHOLD_SAMPLE:
        # Steps of the golden ratio cannot fall into step with the row length, as a fixed stride could.
        steps = torch.arange(_THRESHOLD_SAMPLE * mask.numel() // survivors, dtype=torch.float64, device=mask.device)
        places = (steps * 0.6180339887498949 % 1 * mask.numel()).long()
        return places[mask.take(places)]
    return mask.flatten().nonzero()[:, 0][:: math.ceil(survivors / _THRESHOLD_SAMPLE) or 1]
