"""The next-token loss and the KL from the dense model, and their gradients. Every loss here is built on these.

The logits of all positions would not fit in memory, so they are made, used and dropped a few positions at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hf_ladder.losses.heads import Head, Pullback

#: How many logits are held at once. On a CPU they then stay in the cache, while a GPU needs large kernels.
_LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}
#: With fewer positions than this, reading the head's weights takes longer than multiplying by them.
_FEWEST_POSITIONS = 128
#: Both models' logits, probabilities and their logarithms, and a gradient.
_CHUNK_COPIES = 7
#: A gradient through a cap needs its slopes too, and their product with it.
_CAP_COPIES = 2


@dataclass(frozen=True)
class Predictions:
    """A model's predictions, held as its head and that head's input at each position."""

    head: Head
    hidden: Tensor

    def at(self, index: Tensor) -> "Predictions":
        """The predictions for the numbered sequences, or for the positions at which a mask is True."""
        return Predictions(self.head, self.hidden[index])


@dataclass(frozen=True)
class Chunk:
    """The logits at a few positions. Each loss has one value for each position, and each gradient one row."""

    positions: slice
    logits: Tensor
    dense_logits: Tensor | None
    #: Takes a gradient at the logits back to the head's input.
    pull_back: Pullback | None

    @cached_property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(-1)

    def log_loss(self, labels: Tensor) -> Tensor:
        return -self._log_probabilities.gather(1, labels[:, None])[:, 0]

    def log_loss_gradient(self, labels: Tensor) -> Tensor:
        minus_ones = self.probabilities.new_full((len(labels), 1), -1)
        return self._pulled_back(self.probabilities.scatter_add(1, labels[:, None], minus_ones))

    def kl(self) -> Tensor:
        """KL(dense ‖ model)."""
        log_ratios = self._dense.log_softmax(-1).sub_(self._log_probabilities)
        return log_ratios.mul_(self._dense_probabilities).sum(-1)

    def kl_gradient(self) -> Tensor:
        return self._pulled_back(self.probabilities - self._dense_probabilities)

    def has_same_top_token(self) -> Tensor:
        return self._dense.max(-1).indices == self._log_probabilities.max(-1).indices

    @cached_property
    def _log_probabilities(self) -> Tensor:
        return self.logits.log_softmax(-1)

    @cached_property
    def _dense_probabilities(self) -> Tensor:
        return self._dense.softmax(-1)

    @property
    def _dense(self) -> Tensor:
        assert self.dense_logits is not None
        return self.dense_logits

    def _pulled_back(self, gradient: Tensor) -> Tensor:
        assert self.pull_back is not None
        return self.pull_back(gradient)


def positions_at_once(vocabulary_size: int, device: torch.device) -> int:
    return max(_FEWEST_POSITIONS, _LOGITS_AT_ONCE["cuda" if device.type == "cuda" else "cpu"] // vocabulary_size)


def logits_bytes(positions: int, vocabulary_size: int, device: torch.device, cap: float | None = None) -> int:
    """The bytes that a KL, or its gradient, holds at once. Give a `cap` only for a gradient."""
    copies = _CHUNK_COPIES + _CAP_COPIES if cap else _CHUNK_COPIES
    return 4 * vocabulary_size * copies * min(positions, positions_at_once(vocabulary_size, device))


def chunks(
    predicted: Predictions, dense: Predictions | None = None, with_gradients: bool = False, temperature: float = 1.0
) -> Iterator[Chunk]:
    """Go through all the positions, sequence after sequence. Gradients are with respect to logits / temperature."""
    hidden = predicted.hidden.detach().flatten(0, -2)
    dense_hidden = hidden if dense is None else dense.hidden.flatten(0, -2)
    step = positions_at_once(predicted.head.vocabulary_size, hidden.device)

    def heated(logits: Tensor) -> Tensor:
        return logits if temperature == 1 else logits / temperature

    for start in range(0, len(hidden), step):
        positions = slice(start, start + step)
        if with_gradients:
            logits, pull_back = predicted.head.differentiate(hidden[positions])
        else:
            logits, pull_back = predicted.head.logits(hidden[positions]), None
        dense_logits = None if dense is None else heated(dense.head.logits(dense_hidden[positions]))
        yield Chunk(positions, heated(logits), dense_logits, pull_back)
