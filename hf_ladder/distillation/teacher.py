"""Finding the teacher, and borrowing it."""

import os
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.loading.checkpoints import LoadOptions
from hf_ladder.loading.dense import load_dense_model
from hf_ladder.models.checks import check_model
from hf_ladder.models.modes import borrowed, working_dtype
from hf_ladder.models.tokenizers import tokenizer_of
from hf_ladder.utils.hub_source import Name


def find_teacher(
    given: PreTrainedModel | Name | None, student: PreTrainedModel, trust_remote_code: bool = False
) -> PreTrainedModel:
    teacher: PreTrainedModel = given
    if given is None or isinstance(given, str | os.PathLike):
        options = LoadOptions("cpu", trust_remote_code=trust_remote_code)
        try:
            teacher = load_dense_model(given, student, options, may_be_pruned=True)
        except LadderError as error:
            advice = " Name the dense model with teacher= (--dense-model)." if given is None else ""
            raise LadderError(f"{error}{advice}") from error
    check_model(teacher)
    if teacher is student:
        raise LadderError("The teacher is the student itself: load the dense model a second time.")
    theirs, ours = (each.get_output_embeddings().weight.shape[0] for each in (teacher, student))
    if theirs != ours:
        raise LadderError(f"The teacher has a vocabulary of {theirs} tokens, but the family has {ours}.")
    own = student.ladder.tokenizer
    if own is not None and (other := tokenizer_of(teacher)) is not None:
        ids = own.get_vocab()
        if clash := next((token for token, number in other.get_vocab().items() if ids.get(token) != number), None):
            raise LadderError(f"The teacher has another vocabulary than the family: they differ on {clash!r}.")
    return teacher


def teacher_mode(teacher: PreTrainedModel, device: torch.device) -> AbstractContextManager[object]:
    """Have the teacher on `device`, unless accelerate has placed it, in a dtype that is safe and quick there."""
    is_placed = hasattr(teacher, "hf_device_map")

    def convert(tensor: Tensor) -> Tensor:
        return tensor if is_placed else tensor.to(device, working_dtype(tensor.dtype, device))

    return borrowed(teacher, convert)
