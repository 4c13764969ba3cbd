"""Cheaper stand-ins for a head, for the passes of pruning and distillation that need only an estimate."""

import copy
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from hf_ladder.losses.comparison import Predictions, chunks
from hf_ladder.losses.heads import Head, LinearHead
from hf_ladder.losses.objective import Objective, predicting
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.linalg import has_fast_bfloat16
from hf_ladder.utils.seeds import keyed_generator

#: A larger sample of the vocabulary has less noise, and a smaller one takes less time.
SAMPLED_VOCABULARY = 4096
#: The most KL, in nats a token, that bfloat16 products may add to the predictions.
BFLOAT16_TOLERANCE = 2e-3
#: Sampling is worth its noise only while the head has over this share of the targets' weights.
_COSTLY_SHARE = 1 / 8
#: Every token gets this share of the mean chance too, or a rare one would be weighted up too far when it is drawn.
_CHANCE_FLOOR = 0.1
#: A shortcut is tried on this many tokens. More would be surer to show a fault, but take longer.
_TRIAL_TOKENS = 256


def in_bfloat16(head: Head, hidden: Tensor) -> Head:
    """The head with bfloat16 products, for inputs like `hidden`. One that cannot take them is as it was."""
    # A model may run in a 16-bit dtype already, and a teacher's hidden size may differ from its student's.
    if isinstance(head, LinearHead) and hidden.dtype == torch.float32 and head.weight.shape[1] == hidden.shape[-1]:
        return head.in_bfloat16(hidden.mean((0, 1)))
    return head


def head_survives_bfloat16(predicted: Predictions, ids: Tensor) -> bool:
    """Whether bfloat16 products in the head are quicker here, and stay within `BFLOAT16_TOLERANCE` on a trial."""
    hidden = predicted.hidden
    if hidden.dtype != torch.float32 or not has_fast_bfloat16(hidden.device):
        return False
    # Such a head is least exact far from the usual input, so the furthest sequence is tried too.
    furthest = torch.stack([(each - hidden[0].mean(0)).square().mean() for each in hidden]).argmax()
    batch = torch.cat([trial_sequences(ids), furthest[None].cpu()])
    divergence = Objective(in_bfloat16(predicted.head, hidden), ids, predicted)
    return divergence.mean([(batch, hidden[batch])]) < BFLOAT16_TOLERANCE


def trial_sequences(ids: Tensor) -> Tensor:
    """The numbers of enough sequences to try a shortcut on."""
    return torch.arange(len(ids))[: max(1, _TRIAL_TOKENS // ids.shape[1])]


def sample_size(head_weights: int, target_weights: int) -> int | None:
    """How much of the vocabulary a pass should sample. None for all of it."""
    return SAMPLED_VOCABULARY if head_weights > _COSTLY_SHARE * target_weights else None


def sampled_vocabulary_size(head: Tensor, target_weights: int) -> int:
    """How many logits a position will have in a pass that may sample them."""
    size = sample_size(head.numel(), target_weights)
    return size if size and len(head) >= 2 * size else len(head)


class VocabularySampler:
    """Gives an objective on `size` tokens of the vocabulary, or with no `size`, the objective itself.

    The tokens that matter in the `dense` predictions are always in. The others are sampled afresh each time
    and weighted up, so that a model cannot move probability onto them unseen.
    """

    def __init__(
        self, objective: Objective, dense: Predictions, size: int | None, seed: int, ranks: Ranks = ALONE
    ) -> None:
        self._objective = objective
        self._dense = dense
        self._size = size
        self._seed = seed
        self._ranks = ranks

    def with_head(self, head: Head) -> "VocabularySampler":
        """The same for a model with another head. The chances stay, since they are by the dense predictions."""
        other = copy.copy(self)
        other._objective = replace(self._objective, head=head)
        return other

    def sample(self, *key: int | str) -> Objective:
        objective, chances = self._objective, self._chances
        if chances is None:
            return objective
        uniforms = torch.rand(len(chances), generator=keyed_generator(self._seed, "vocabulary", *key))
        # The earliest by waiting time are taken, so that every sample has one size and the kernels are planned once.
        waiting_times = (uniforms.to(chances.device) / chances).masked_fill_(chances == 1, -1)
        tokens = waiting_times.argsort(stable=True)[: int(chances.sum().round())].sort().values

        def cut(head: Head) -> Head:
            return head.sampled(tokens, chances[tokens]) if isinstance(head, LinearHead) else head

        head, dense = cut(objective.head), objective.dense
        if dense is not None:
            dense = replace(dense, head=head if dense.head is objective.head else cut(dense.head))
        return Objective(head, torch.searchsorted(tokens, objective.ids), dense)

    @cached_property
    def _chances(self) -> Tensor | None:
        objective = self._objective
        are_linear = isinstance(objective.head, LinearHead) and isinstance(self._dense.head, LinearHead)
        if self._size is None or not are_linear or objective.head.vocabulary_size < 2 * self._size:
            return None
        chances = _inclusion_chances(self._dense, self._size, self._ranks)
        if objective.dense is None:  # the log-loss needs every label
            chances[objective.ids.unique()] = 1
        return chances


def _inclusion_chances(dense: Predictions, size: int, ranks: Ranks) -> Tensor:
    """Chances that add up to `size`, in proportion to the norm of each token's probabilities."""
    squares = torch.zeros(dense.head.vocabulary_size, device=dense.hidden.device)
    for chunk in chunks(Predictions(dense.head, ranks.share(predicting(dense.hidden)))):
        squares += chunk.probabilities.square_().sum(0)
    norms = ranks.sum(squares).sqrt()
    norms = norms + _CHANCE_FLOOR * norms.mean()
    chances = norms * size / norms.sum()
    for _ in range(20):  # what is clipped at 1 goes to the rest
        chances = (chances * size / chances.sum()).clamp_(max=1)
    return chances
