"""The loss that pruning tries to keep low, and its gradients at the head's input."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from hf_ladder.losses.heads import Head, LinearHead, chunks, draw
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.seeds import keyed_generator

SAMPLED_VOCABULARY = 4096


@dataclass(frozen=True)
class Reference:
    """The dense model's predictions, held as its head and that head's inputs for every row."""

    head: Head
    hidden: Tensor


@dataclass(frozen=True)
class Objective:
    """Mean KL from `reference` to the model or, with no reference, the model's mean log-loss on `rows`."""

    head: Head
    rows: Tensor
    reference: Reference | None = None

    def mean(self, batches: Iterable[tuple[Tensor, Tensor]], ranks: Ranks = ALONE) -> float:
        """The token-weighted mean over (row numbers, head input) pairs, those of all the `ranks`."""
        total, count = torch.zeros((), dtype=torch.float64, device=self.rows.device), 0
        for numbers, hidden in batches:
            hidden, wanted = _predicting(hidden), self._wanted(numbers)
            for chunk in chunks(len(hidden), self.head.width, hidden.device):
                total += self._compare(self.head.logits(hidden[chunk]).log_softmax(-1), wanted[chunk])[0]
            count += len(hidden)
        sums = ranks.sum(torch.stack([total, total.new_tensor(count)]))
        return float(sums[0] / sums[1])

    def gradients(
        self, numbers: Tensor, hidden: Tensor, uniforms: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The summed objective, its gradient, and the gradient of the log-loss of sampled labels.

        The labels come from the model's own predictions, as the Fisher matrix needs; without `uniforms`
        to draw them with, that gradient is zero. Sums, unlike means, do not underflow.
        """
        flat, wanted = _predicting(hidden.detach()), self._wanted(numbers)
        total = torch.zeros((), dtype=torch.float64, device=flat.device)
        slope, score = torch.zeros_like(flat), torch.zeros_like(flat)
        for chunk in chunks(len(flat), self.head.width, flat.device):
            logits, pull_back = self.head.differentiate(flat[chunk])
            value, goal = self._compare(logits.log_softmax(-1), wanted[chunk])
            total += value
            predicted = logits.softmax(-1)
            slope[chunk] = pull_back(_residual(predicted, goal))
            if uniforms is not None:
                labels = draw(predicted, uniforms.flatten()[chunk].to(flat.device))
                score[chunk] = pull_back(_residual(predicted, labels))
        slope, score = (
            torch.nn.functional.pad(gradient.view(len(hidden), -1, flat.shape[-1]), (0, 0, 0, 1))
            for gradient in (slope, score)
        )
        return total, slope, score

    def _wanted(self, numbers: Tensor) -> Tensor:
        if self.reference is None:
            return self.rows[numbers, 1:].flatten()
        return _predicting(self.reference.hidden[numbers])

    def _compare(self, log_predicted: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """The summed objective, and what it is measured against: labels or probabilities."""
        if self.reference is None:
            return -log_predicted.gather(1, wanted[:, None]).sum(dtype=torch.float64), wanted
        logits = self.reference.head.logits(wanted)
        goal = logits.softmax(-1)
        return logits.log_softmax(-1).sub_(log_predicted).mul_(goal).sum(-1).sum(dtype=torch.float64), goal


class VocabularySampler:
    """Cheaper stand-ins for an objective, for models whose head costs about as much as their blocks.

    The tokens that matter on the calibration rows are always in. The others are sampled afresh each time
    and weighted up, so that a model cannot move probability onto them unseen.
    """

    def __init__(
        self, objective: Objective, predictions: Reference, size: int, seed: int, ranks: Ranks = ALONE
    ) -> None:
        self._objective = objective
        self._predictions = predictions
        self._size = size
        self._seed = seed
        self._ranks = ranks

    @cached_property
    def _chances(self) -> Tensor | None:
        objective = self._objective
        heads = (objective.head, self._predictions.head)
        if not all(isinstance(head, LinearHead) for head in heads) or objective.head.width < 2 * self._size:
            return None
        chances = _inclusion_chances(self._predictions, self._size, self._ranks)
        if objective.reference is None:
            chances[objective.rows.unique()] = 1
        return chances

    def sample(self, *key: int | str) -> Objective:
        objective, chances = self._objective, self._chances
        if chances is None:
            return objective
        uniforms = torch.rand(len(chances), generator=keyed_generator(self._seed, "vocabulary", *key))
        # Waiting times, so that every sample has the same size and the kernels are planned once.
        tokens = (uniforms.to(chances.device) / chances).masked_fill_(chances == 1, -1).argsort(stable=True)
        tokens = tokens[: int(chances.sum().round())].sort().values

        def cut(head: Head) -> Head:
            return head.sampled(tokens, chances[tokens]) if isinstance(head, LinearHead) else head

        reference = objective.reference and replace(objective.reference, head=cut(objective.reference.head))
        return Objective(cut(objective.head), torch.searchsorted(tokens, objective.rows), reference)


def head_is_costly(head_weights: int, target_weights: int) -> bool:
    """Sampling the vocabulary is worth its noise only while the head is a large share of a pass."""
    return 8 * head_weights > target_weights


def _inclusion_chances(predictions: Reference, size: int, ranks: Ranks) -> Tensor:
    """Chances that add up to `size`, in proportion to the norm of each token's probabilities."""
    hidden = _predicting(predictions.hidden)
    squares = torch.zeros(predictions.head.width, device=hidden.device)
    for chunk in chunks(len(hidden), predictions.head.width, hidden.device)[ranks.index :: ranks.count]:
        squares += predictions.head.logits(hidden[chunk]).softmax(-1).square_().sum(0)
    ranks.sum(squares)
    norms = squares.sqrt() + 0.1 * squares.sqrt().mean()
    chances = norms * size / norms.sum()
    for _ in range(20):  # what is clipped at 1 goes to the rest
        chances = (chances * size / chances.sum()).clamp_(max=1)
    return chances


def _predicting(hidden: Tensor) -> Tensor:
    """The positions that have a next token, one per row."""
    return hidden[:, :-1].flatten(0, 1)


def _residual(predicted: Tensor, goal: Tensor) -> Tensor:
    """The gradient at the logits of the cross-entropy against probabilities or labels."""
    if goal.is_floating_point():
        return predicted - goal
    return predicted.scatter_add(1, goal[:, None], predicted.new_full((len(goal), 1), -1))
