"""Finding the teacher, and borrowing it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.loading.checkpoints import LoadOptions
from hf_ladder.loading.dense import find_dense_model
from hf_ladder.models.checks import check_model
from hf_ladder.models.masking import Masker
from hf_ladder.models.modes import borrowed, without_expert_copies, working_dtype
from hf_ladder.models.targets import find_targets
from hf_ladder.models.tokenizers import tokenizer_of
from hf_ladder.utils.hub_source import Name


def find_teacher(
    given: PreTrainedModel | Name | None, student: PreTrainedModel, trust_remote_code: bool = False
) -> PreTrainedModel:
    options = LoadOptions("cpu", trust_remote_code=trust_remote_code)
    wanted, advice = True if given is None else given, "Name the dense model with teacher= (--dense-model)."
    teacher: PreTrainedModel = find_dense_model(
        student, wanted, options, advice=advice, required=True, may_be_pruned=True
    )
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
def teacher_mode(teacher: PreTrainedModel, device: torch.device, is_lean: bool) -> Iterator[None]:
    """Have the teacher on `device`, unless accelerate has placed it, in a dtype that is safe and quick there."""
    dtypes = teaching_dtypes(teacher, device, is_lean)
    by_id = {id(teacher.get_parameter(name)): dtype for name, dtype in dtypes.items()}

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(device, by_id.get(id(tensor), working_dtype(tensor.dtype, device))) if dtypes else tensor

    with borrowed(teacher, convert), without_expert_copies(teacher), ExitStack() as stack:
        if narrow := [name for name, dtype in dtypes.items() if dtype != working_dtype(dtype, device)]:
            stack.enter_context(Masker(teacher, narrow, recomputes=False).masking({}))
        yield


def teaching_dtypes(teacher: PreTrainedModel, device: torch.device, is_lean: bool) -> dict[str, torch.dtype]:
    """The dtype that holds each parameter, or none if accelerate has placed them. A lean run keeps 16-bit targets."""
    if hasattr(teacher, "hf_device_map"):
        return {}
    dtypes = {name: working_dtype(parameter.dtype, device) for name, parameter in teacher.named_parameters()}
    return dtypes | {target.name: target.dtype for target in (find_targets(teacher) if is_lean else ())}
