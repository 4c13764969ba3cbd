"""Finding the teacher, and its predictions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_ladder.data.calibration import tokenizer_of
from hf_ladder.errors import LadderError
from hf_ladder.loading.rungs import find_base_model, load_dense
from hf_ladder.models.checks import check_model
from hf_ladder.models.modes import swapped_data, without_hub_kernels, working_dtype


def find_teacher(teacher: Any, student: PreTrainedModel) -> PreTrainedModel:
    if teacher is None:
        teacher = find_base_model(student, "Name the dense model with teacher= (--teacher).")
    elif isinstance(teacher, str | Path):
        teacher = load_dense(str(teacher), device="cpu")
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


@contextmanager
def teaching(teacher: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """Have the teacher on `device`, unless accelerate has placed it, in a dtype that is safe and quick there."""
    swaps = []
    if not hasattr(teacher, "hf_device_map"):
        tensors = chain(teacher.parameters(), teacher.buffers())
        swaps = [(tensor, device, working_dtype(tensor.dtype, device)) for tensor in tensors]
    with without_hub_kernels(teacher), swapped_data(swaps), ExitStack() as undo:
        for module in teacher.modules():
            undo.callback(setattr, module, "training", module.training)
        teacher.eval()
        yield
