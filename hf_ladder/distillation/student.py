"""The model that is trained: the caller's own, holding copies of its weights for a while."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.attachment import attached, require_dense_runtime
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.errors import LadderError
from hf_ladder.models.architecture import is_for_text, is_of_router
from hf_ladder.models.modes import borrowed, without_expert_copies, working_dtype
from hf_ladder.models.placement import is_spread
from hf_ladder.utils.tensor_store import Tensors

#: The names of the settings by which a model adds noise in training.
_NOISE = re.compile(r"dropout|layerdrop|jitter_noise")


def trained_names(model: PreTrainedModel, teacher: PreTrainedModel, args: LadderDistillationArguments) -> set[str]:
    """The parameters that some stage trains: the targets, and the norms and biases of the text decoder."""
    names, head = set(attached(model).family.names), set(map(id, model.get_output_embeddings().parameters()))
    for name, parameter in model.named_parameters():
        is_vector = parameter.ndim < 2 and id(parameter) not in head and not is_of_router(name)
        if parameter.is_floating_point() and is_for_text(name) and (is_vector or args.train_embeddings):
            names.add(name)
    dense = {name: parameter.shape for name, parameter in teacher.named_parameters() if not parameter.is_meta}
    for name in names:
        if args.start == "dense" and dense.get(name) != model.get_parameter(name).shape:
            raise LadderError(f"start='dense' needs the base model as the teacher, but this one has no such {name}.")
    return names


def training_dtype(dtype: torch.dtype, device: torch.device, is_lean: bool, is_target: bool) -> torch.dtype:
    """The dtype in which a parameter is trained. Only the lean optimiser keeps small updates to 16-bit weights."""
    if not is_lean:
        return torch.float32 if dtype.is_floating_point else dtype
    return dtype if is_target else working_dtype(dtype, device)


def gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a parameter's gradient: its own, but most gradients are too small for float16."""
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


def check_students(models: Sequence[PreTrainedModel]) -> None:
    """Refuse models whose families cannot be distilled, or not together."""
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
