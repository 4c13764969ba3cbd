"""The zeros in a model's matrices, and whether they show that it has been pruned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedModel

from hf_ladder.models.placement import with_offloaded_weights
from hf_ladder.models.targets import Target, find_targets
from hf_ladder.utils.bits import count_nonzero

#: A dense 16-bit checkpoint has a few exact zeros by chance, but far fewer than this share.
CHANCE_ZEROS = 1e-3
#: Training can leave a neuron's whole row or column at zero. With more than this share, someone has removed them.
_DEAD_NEURONS = 0.1


@dataclass(frozen=True)
class Zeros:
    """Counts of the weights of some matrices."""

    weights: int
    zeros: int
    #: The zeros that fill a whole row or column.
    dead: int

    @classmethod
    def in_targets(cls, targets: Sequence[Target]) -> Self:
        weights, zeros, dead = 0, 0, 0
        for target in targets:
            for part in target.parts:
                is_live = target.matrix[part] != 0
                weights += is_live.numel()
                zeros += is_live.numel() - count_nonzero(is_live)
                dead += is_live.numel() - int(is_live.any(0).sum()) * int(is_live.any(1).sum())
        return cls(weights, zeros, dead)

    @classmethod
    def in_model(cls, model: PreTrainedModel) -> Self:
        with with_offloaded_weights(model):
            return cls.in_targets(find_targets(model))

    @property
    def share(self) -> float:
        return self.zeros / self.weights

    @property
    def is_dense(self) -> bool:
        """Whether they are no more than a model has that nobody has pruned."""
        return self.zeros - self.dead <= CHANCE_ZEROS * self.weights and self.dead <= _DEAD_NEURONS * self.weights
