"""A rung's KL from the dense model on each kind of text, which says what the rung is worth."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ladder.data.sequences import Kinds, Sequences
from hf_ladder.losses.comparison import Predictions, chunks
from hf_ladder.losses.heads import Head
from hf_ladder.losses.scores import counted_positions
from hf_ladder.utils.distributed import Ranks


class _Batch(NamedTuple):
    kind: int
    sequences: Sequences
    dense_hidden: Tensor
    #: False for a batch that is run only so that all the processes make as many passes.
    counts: bool


class HeldOut:
    """Sequences of each kind of text, with the dense model's head inputs on them, which `run_dense` gives."""

    def __init__(
        self, kinds: Kinds, run_dense: Callable[[Tensor], Tensor], batch_tokens: int, ranks: Ranks, device: torch.device
    ) -> None:
        self._kinds = list(kinds)
        self._ranks = ranks
        self._device = device
        self.tokens = sum(sequences.ids.numel() for sequences in kinds.values())
        batches = []
        for kind, sequences in enumerate(kinds.values()):
            size = max(1, batch_tokens // sequences.ids.shape[1])
            batches += [(kind, sequences[start : start + size].to(device)) for start in range(0, len(sequences), size)]
        self._batches = []
        for index, counts in ranks.equal_share(len(batches)):
            kind, sequences = batches[index]
            self._batches.append(_Batch(kind, sequences, run_dense(sequences.ids), counts))

    def measure(self, predict: Callable[[Tensor], Predictions], dense_head: Head) -> dict[str, float]:
        """The mean KL on each kind."""
        sums = torch.zeros(len(self._kinds), 2, dtype=torch.float64, device=self._device)
        for batch in self._batches:
            counted = counted_positions(batch.sequences.is_prompt)
            predicted, dense = predict(batch.sequences.ids), Predictions(dense_head, batch.dense_hidden)
            for chunk in chunks(predicted.at(counted), dense.at(counted)) if batch.counts else ():
                sums[batch.kind, 0] += chunk.kl().sum(dtype=torch.float64)
                sums[batch.kind, 1] += len(chunk.logits)
        totals = zip(self._kinds, self._ranks.sum(sums).tolist(), strict=True)
        return {kind: max(total / count, 0.0) for kind, (total, count) in totals if count}
