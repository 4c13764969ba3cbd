"""The model that is trained: the caller's own, holding copies of its weights for a while."""

import copy
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.attachment import attached, require_dense_runtime
from hf_ladder.errors import LadderError
from hf_ladder.models.modes import borrowed, without_expert_copies, working_dtype
from hf_ladder.models.placement import is_spread
from hf_ladder.utils.tensor_store import Tensors

#: The names of the settings by which a model adds noise in training.
_NOISE = re.compile(r"dropout|layerdrop|jitter_noise")


def training_dtype(dtype: torch.dtype, device: torch.device, is_lean: bool, is_target: bool) -> torch.dtype:
    """In a 16-bit dtype most updates would be rounded away, but for the lean optimiser."""
    if not is_lean:
        return torch.float32 if dtype.is_floating_point else dtype
    return dtype if is_target else working_dtype(dtype, device)


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """Most gradients are too small for float16."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


@contextmanager
def training_copy(
    model: PreTrainedModel, trained: Collection[str], targets: Collection[str], device: torch.device, is_lean: bool
) -> Iterator[Tensors]:
    """Yield the model's own tensors, while it holds copies to train. On exit, it is as it was.

    Dropout is off: the teacher has none to imitate.
    """
    target_ids = {id(model.get_parameter(name)) for name in targets}
    trained_ids = {id(parameter) for name, parameter in model.named_parameters() if name in trained}

    def convert(tensor: Tensor) -> Tensor:
        dtype = training_dtype(tensor.dtype, device, is_lean, id(tensor) in target_ids)
        return tensor.to(device, dtype, copy=id(tensor) in trained_ids)

    with borrowed(model, convert, wait_on_cpu=True) as own, without_expert_copies(model), ExitStack() as undo:
        for parameter in model.parameters():
            parameter.requires_grad_(id(parameter) in trained_ids)
            if parameter.dtype != gradient_dtype(parameter.dtype):
                undo.callback(setattr, parameter, "grad_dtype", parameter.dtype)
                parameter.grad_dtype = gradient_dtype(parameter.dtype)
        undo.callback(model.zero_grad)
        # Trainer also leaves activation checkpointing on, and autocast around the model.
        for holder in (*model.modules(), model.config, model.config.get_text_config()):
            undo.callback(_restore, vars(holder), dict(vars(holder)))
            _turn_noise_off(holder)
        model._require_grads_hooks = []
        undo.callback(model.disable_input_require_grads)
        yield own


def _turn_noise_off(holder: object) -> None:
    for name, value in list(vars(holder).items()):
        is_rate = _NOISE.search(name) or (name == "p" and isinstance(holder, nn.Dropout))
        if is_rate and type(value) is float:
            vars(holder)[name] = 0.0


def _restore(settings: dict[str, object], earlier: dict[str, object]) -> None:
    settings.clear()
    settings.update(earlier)


def detached_copy(model: PreTrainedModel) -> PreTrainedModel:
    """For FSDP, which changes a model for good."""
    return copy.deepcopy(model, {id(model.ladder): None})


def check_students(models: Sequence[PreTrainedModel]) -> None:
    if not models or not all(isinstance(model, PreTrainedModel) and hasattr(model, "ladder") for model in models):
        raise LadderError("The model has no family to distil: prune it with apply_ladder, or use load_ladder.")
    for model in models:
        require_dense_runtime(model)
        attached(model).require_unquantized("distilled")
        attached(model).require_unchanged()
        if is_spread(model):
            raise LadderError("Load the family on one device. To spread its training over several, use FSDP2.")
    first, rungs = models[0], [rung for model in models for rung in model.ladder.sparsities]
    if len(models) > 1 and not len(models) == len(rungs) == len(set(rungs)):
        raise LadderError(f"Several families must have one rung each, all different; these have {rungs}.")
    for model in models[1:]:
        embeddings = (each.get_input_embeddings().weight.cpu() for each in (first, model))
        if attached(model).family.shapes != attached(first).family.shapes or not torch.equal(*embeddings):
            raise LadderError("Several families must come from one base model, with the same targets and dtype.")
