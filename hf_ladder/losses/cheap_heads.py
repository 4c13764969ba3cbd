"""Cheaper stand-ins for the two heads, for training passes only. Held-out losses use the real ones."""

from dataclasses import replace

import torch
from torch import Tensor

from hf_ladder.losses.heads import Head, LinearHead
from hf_ladder.losses.objective import SAMPLED_VOCABULARY, Objective, Reference, VocabularySampler
from hf_ladder.pruning.passes.precision import head_survives_bfloat16


class CheapHeads:
    """Products in bfloat16 where that is safe and, where the head is a large share of a pass, a sampled vocabulary."""

    def __init__(self, student: LinearHead, teacher: Reference, rows: Tensor, samples: bool, seed: int) -> None:
        """`teacher` has its predictions on `rows`, which show the tokens that matter."""
        centre = teacher.hidden.float().mean((0, 1))
        if isinstance(teacher.head, LinearHead) and head_survives_bfloat16(teacher, rows):
            teacher = replace(teacher, head=teacher.head.narrowed(torch.bfloat16, centre))
            student = student.narrowed(torch.bfloat16, centre) if student.weight.shape[1:] == centre.shape else student
        size = SAMPLED_VOCABULARY if samples else student.width
        self._sampler = VocabularySampler(Objective(student, rows, teacher), teacher, size, seed)

    def draw(self, *key: int) -> tuple[LinearHead, Head]:
        """The student's head and the teacher's."""
        objective = self._sampler.sample(*key)
        assert isinstance(objective.head, LinearHead) and objective.reference is not None
        return objective.head, objective.reference.head
