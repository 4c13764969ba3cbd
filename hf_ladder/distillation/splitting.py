"""Going on after a GPU runs out of memory, with the same updates made from fewer sequences at a time."""

import gc
import logging
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from hf_ladder.losses.scores import counted_positions
from hf_ladder.rung_names import RungName

logger = logging.getLogger(__name__)

#: Token ids and, unless every position counts, which of them are prompts.
Batch = tuple[Tensor, Tensor | None]
Losses = dict[RungName, Tensor]
#: Adds a batch's gradients, times a share, and returns each rung's loss on it.
Backward = Callable[[Batch, float], Losses]


class BatchSplitter:
    """Takes whole batches until one does not fit. From then on, it takes them in pieces."""

    def __init__(self, may_split: bool) -> None:
        self._may_split = may_split
        self._piece_size: int | None = None
        self._update = -1
        #: All those of the current update, which has several if gradients are accumulated.
        self._batches: list[Batch] = []

    def run(self, update: int, batch: Batch, backward: Backward, zero_grad: Callable[[], None]) -> Losses:
        self._batches = [*self._batches, batch] if update == self._update else [batch]
        self._update, earlier = update, list[Batch]()
        while True:
            try:
                for each in earlier:
                    self._in_pieces(each, backward)
                return self._in_pieces(batch, backward)
            except torch.OutOfMemoryError:
                size = self._piece_size or max(len(ids) for ids, _ in self._batches)
                if size == 1 or not self._may_split:
                    raise
            # Some parameters may have got the failed pass's gradient, so the whole update starts again.
            zero_grad()
            gc.collect()
            self._piece_size, earlier = size // 2, self._batches[:-1]
            logger.warning("The GPU ran out of memory, so it takes %d sequences at a time.", self._piece_size)

    def _in_pieces(self, batch: Batch, backward: Backward) -> Losses:
        ids, is_prompt = batch
        if self._piece_size is None:
            return backward(batch, 1)
        shares: defaultdict[RungName, list[Tensor]] = defaultdict(list)
        positions = max(1, _positions(batch))
        for start in range(0, len(ids), self._piece_size):
            part = slice(start, start + self._piece_size)
            piece = ids[part], None if is_prompt is None else is_prompt[part]
            share = _positions(piece) / positions
            for rung, loss in backward(piece, share).items():
                shares[rung].append(loss * share)
        return {rung: torch.stack(losses).sum() for rung, losses in shares.items()}


def _positions(batch: Batch) -> int:
    """The number of positions that its loss is the mean over."""
    ids, is_prompt = batch
    return ids.numel() if is_prompt is None else int(counted_positions(is_prompt).sum())
