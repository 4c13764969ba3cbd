"""A model's predictions beside the text and beside the dense model's, position by position."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ladder.data.rows import Kinds, Rows
from hf_ladder.losses.heads import Head, chunks
from hf_ladder.losses.objective import Reference
from hf_ladder.utils.distributed import Ranks


@dataclass(frozen=True)
class Predictions:
    """A head and that head's inputs or, with no head, the logits themselves."""

    head: Head | None
    outputs: Tensor

    @property
    def vocabulary(self) -> int:
        return self.outputs.shape[-1] if self.head is None else self.head.width

    def logits(self, chunk: slice) -> Tensor:
        outputs = self.outputs.detach().flatten(0, 1)[chunk]
        return outputs.float() if self.head is None else self.head.logits(outputs)


@dataclass(frozen=True)
class Scores:
    """One value for each position that counts. Without a reference, only `loss` is measured."""

    loss: Tensor
    kl: Tensor
    same_top_token: Tensor


def divergences(log_predicted: Tensor, reference_logits: Tensor, reference_probabilities: Tensor) -> Tensor:
    """KL(reference ‖ predicted) for each row."""
    return reference_logits.log_softmax(-1).sub_(log_predicted).mul_(reference_probabilities).sum(-1)


def counted_positions(is_prompt: Tensor) -> Tensor:
    """True where a next token follows that is not part of a prompt."""
    return torch.nn.functional.pad(~is_prompt[:, 1:], (0, 1))


def score_positions(predicted: Predictions, rows: Rows, reference: Reference | None = None) -> Scores:
    counted = counted_positions(rows.is_prompt)
    labels = rows.ids.roll(-1, 1)[counted]
    predicted = Predictions(predicted.head, predicted.outputs[counted][None])
    wanted = None if reference is None else Predictions(reference.head, reference.hidden[counted][None])
    loss, kl, same = torch.zeros(3, len(labels), dtype=torch.float64, device=labels.device)
    for chunk in chunks(len(labels), predicted.vocabulary, labels.device):
        log_predicted = predicted.logits(chunk).log_softmax(-1)
        loss[chunk] = -log_predicted.gather(1, labels[chunk, None])[:, 0]
        if wanted is not None:
            logits = wanted.logits(chunk)
            kl[chunk] = divergences(log_predicted, logits, logits.softmax(-1))
            same[chunk] = logits.max(-1).indices == log_predicted.max(-1).indices
    return Scores(loss, kl, same)


class HeldOut:
    """Rows of each kind of text, and the inputs of the dense model's head on them, which `teach` gives."""

    def __init__(
        self, kinds: Kinds, teach: Callable[[Tensor], Tensor], batch_tokens: int, ranks: Ranks, device: torch.device
    ) -> None:
        self._kinds, self._ranks, self._device = list(kinds), ranks, device
        self.tokens = sum(rows.ids.numel() for rows in kinds.values())
        batches = []
        for number, rows in enumerate(kinds.values()):
            size = max(1, batch_tokens // rows.ids.shape[1])
            batches += [(number, rows[start : start + size].to(device)) for start in range(0, len(rows), size)]
        self._batches = [
            (batches[index][0] if counts else None, batches[index][1], teach(batches[index][1].ids))
            for index, counts in ranks.equal_share(len(batches))
        ]

    def measure(self, predict: Callable[[Tensor], Predictions], dense_head: Head) -> dict[str, float]:
        """The mean KL from the dense model on each kind."""
        sums = torch.zeros(len(self._kinds), 2, dtype=torch.float64, device=self._device)
        for number, rows, hidden in self._batches:
            kl = score_positions(predict(rows.ids), rows, Reference(dense_head, hidden)).kl
            if number is not None:
                sums[number, 0] += kl.sum()
                sums[number, 1] += len(kl)
        totals = zip(self._kinds, self._ranks.sum(sums).tolist(), strict=True)
        return {kind: max(total / count, 0.0) for kind, (total, count) in totals if count}
