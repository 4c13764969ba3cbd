"""The loss that pruning tries to keep low, on numbered calibration sequences."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ladder.losses.comparison import Chunk, Predictions, chunks
from hf_ladder.losses.heads import Head
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.seeds import draw


class Gradients(NamedTuple):
    """A loss, and gradients at the head's input. All are sums over the positions, since means could underflow."""

    value: Tensor
    gradient: Tensor
    #: Of the log-loss of labels drawn from the model's own predictions, as the Fisher matrix needs.
    sampled_gradient: Tensor


@dataclass(frozen=True)
class Objective:
    """The mean KL from `dense` to the model or, with no `dense`, the model's mean log-loss on the sequences `ids`."""

    head: Head
    ids: Tensor
    #: The dense model's predictions on all the sequences.
    dense: Predictions | None = None

    def mean(self, batches: Iterable[tuple[Tensor, Tensor]], ranks: Ranks = ALONE) -> float:
        """The token-weighted mean over (sequence numbers, head input) pairs, those of all the `ranks`."""
        total = torch.zeros((), dtype=torch.float64, device=self.ids.device)
        count = 0
        for numbers, hidden in batches:
            for chunk, labels in self._chunks(numbers, hidden, with_gradients=False):
                losses = chunk.log_loss(labels) if self.dense is None else chunk.kl()
                total += losses.sum(dtype=torch.float64)
                count += len(labels)
        sums = ranks.sum(torch.stack([total, total.new_tensor(count)]))
        return float(sums[0] / sums[1])

    def kl_gradient(self, numbers: Tensor, hidden: Tensor) -> Tensor:
        """The gradient of the summed KL at the head's input. Unlike the KL itself, it needs no logarithms."""
        pieces = [chunk.kl_gradient() for chunk, _ in self._chunks(numbers, hidden, with_gradients=True)]
        return _by_sequence(torch.cat(pieces), len(hidden))

    def gradients(self, numbers: Tensor, hidden: Tensor, uniforms: Tensor, kl_cap: float) -> Gradients:
        """The loss and its gradients. `uniforms` draw the labels. A position's gradient shrinks if KL > `kl_cap`."""
        total = torch.zeros((), dtype=torch.float64, device=hidden.device)
        gradient = torch.zeros_like(predicting(hidden.detach()))
        sampled = torch.zeros_like(gradient)
        for chunk, labels in self._chunks(numbers, hidden, with_gradients=True):
            if self.dense is None:
                total += chunk.log_loss(labels).sum(dtype=torch.float64)
                gradient[chunk.positions] = chunk.log_loss_gradient(labels)
            else:
                kl = chunk.kl()
                total += kl.sum(dtype=torch.float64)
                gradient[chunk.positions] = chunk.kl_gradient() / (kl[:, None] / kl_cap).clamp(min=1)
            drawn = draw(chunk.probabilities, uniforms.flatten()[chunk.positions].to(hidden.device))
            sampled[chunk.positions] = chunk.log_loss_gradient(drawn)
        return Gradients(total, _by_sequence(gradient, len(hidden)), _by_sequence(sampled, len(hidden)))

    def _chunks(self, numbers: Tensor, hidden: Tensor, with_gradients: bool) -> Iterator[tuple[Chunk, Tensor]]:
        """Each chunk with its next tokens."""
        labels = self.ids[numbers, 1:].flatten()
        dense = None if self.dense is None else Predictions(self.dense.head, predicting(self.dense.hidden[numbers]))
        for chunk in chunks(Predictions(self.head, predicting(hidden.detach())), dense, with_gradients):
            yield chunk, labels[chunk.positions]


def predicting(hidden: Tensor) -> Tensor:
    """The positions that have a next token: all but the last of each sequence, one after another."""
    return hidden[:, :-1].flatten(0, 1)


def _by_sequence(gradient: Tensor, sequences: int) -> Tensor:
    """The reverse of `predicting`, with zeros at each sequence's last position."""
    return torch.nn.functional.pad(gradient.view(sequences, -1, gradient.shape[-1]), (0, 0, 0, 1))
