"""What the arguments leave open, settled from the family and the data."""

import math
from collections.abc import Sequence

from transformers import PreTrainedModel

from hf_ladder.attachment import attached
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.distillation.training_rows import (
    DEFAULT_UPDATES,
    MAX_DEFAULT_EPOCHS,
    MAX_WRITTEN_EPOCHS,
    TrainingRows,
    batch_size,
    rows_per_update,
)
from hf_ladder.errors import LadderError
from hf_ladder.models.architecture import is_for_text, is_of_router
from hf_ladder.rung_names import find_rungs


def chosen_rungs(models: Sequence[PreTrainedModel], args: LadderDistillationArguments) -> list[float]:
    rungs = {name: sparsity for model in models for name, sparsity in attached(model).family.rungs.items()}
    return sorted(rungs[name] for name in find_rungs(args.sparsities, rungs))


def trains_shared_values(models: Sequence[PreTrainedModel], args: LadderDistillationArguments) -> bool:
    family = attached(models[0]).family
    is_shared = len(models) > 1 or (family.shared_values and len(family.rungs) > 1)
    shared = is_shared if args.values == "auto" else args.values == "shared"
    if args.train_embeddings and not shared:
        raise LadderError("train_embeddings needs values='shared': each rung would need embeddings of its own.")
    return shared


def trained_names(model: PreTrainedModel, teacher: PreTrainedModel, args: LadderDistillationArguments) -> set[str]:
    """The targets, and the norms and biases of the text decoder."""
    names, head = set(attached(model).family.names), set(map(id, model.get_output_embeddings().parameters()))
    for name, parameter in model.named_parameters():
        is_vector = parameter.ndim < 2 and id(parameter) not in head and not is_of_router(name)
        if parameter.is_floating_point() and is_for_text(name) and (is_vector or args.train_embeddings):
            names.add(name)
    if args.start == "dense":
        _require_same_parameters(teacher, model, names)
    return names


def _require_same_parameters(teacher: PreTrainedModel, model: PreTrainedModel, names: set[str]) -> None:
    dense = dict(teacher.named_parameters())
    for name in names:
        if name not in dense or dense[name].shape != model.get_parameter(name).shape or dense[name].is_meta:
            raise LadderError(f"start='dense' needs the base model as the teacher, but this one has no such {name}.")


def settle_length(args: LadderDistillationArguments, data: TrainingRows) -> None:
    rows, length = data.training.ids.shape
    args.per_device_train_batch_size = batch_size(args, length)
    if args.dataloader_drop_last and rows < args.per_device_train_batch_size * args.world_size:
        raise LadderError(f"{rows} rows do not fill one batch, and dataloader_drop_last would drop them all.")
    if args.num_train_epochs is None:
        epochs = args.num_train_epochs = MAX_WRITTEN_EPOCHS if data.source == "self" else MAX_DEFAULT_EPOCHS
        if args.max_steps < 0:
            args.max_steps = min(DEFAULT_UPDATES, epochs * math.ceil(rows / rows_per_update(args, length)))
