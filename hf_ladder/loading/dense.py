"""Finding the dense model that goes with a pruned one: by its name, or by what its family records."""

import copy
import logging
import os
from dataclasses import replace
from typing import TypeAlias

from transformers import PreTrainedModel

from hf_ladder.attachment import attached
from hf_ladder.errors import LadderError
from hf_ladder.family.reader import StoredFamily, is_family
from hf_ladder.loading.checkpoints import LoadOptions, load_model
from hf_ladder.models.checkpoint_files import loaded_commit
from hf_ladder.models.origin import is_origin, origin_names, was_pruned_from_dense
from hf_ladder.utils.hub_source import Name

logger = logging.getLogger(__name__)

#: A model, its name, True to find the family's own, or False for none.
DenseModel: TypeAlias = PreTrainedModel | str | os.PathLike[str] | bool


def find_dense_model(
    model: PreTrainedModel,
    given: DenseModel,
    options: LoadOptions,
    *,
    advice: str = "",
    required: bool = False,
    may_be_pruned: bool = False,
) -> PreTrainedModel | None:
    """The dense model that goes with `model`, or None if there is to be none.

    A name is loaded as `options` say, and a family's at its largest rung. True looks for the model that `model`'s
    family was made from, which comes on the CPU and in its own dtype.

    Args:
        advice: what to tell the user if that one cannot be had: in a warning or, if it is `required`, in an error.
        may_be_pruned: take that one even if another tool had pruned it already.
    """
    if isinstance(given, str | os.PathLike):
        return _load_by_name(given, options)
    if given is not True:
        return given or None
    if not hasattr(model, "ladder"):
        return None
    try:
        if not (may_be_pruned or was_pruned_from_dense(model.ladder.report)):
            raise LadderError("The family was made from a checkpoint that was pruned already, not a dense one.")
        return _base_model(model, options.trust_remote_code)
    except LadderError as error:
        if required:
            raise LadderError(f"{error} {advice}") from error
        logger.warning("%s %s", error, advice)
        return None


def loaded_again(dense: PreTrainedModel, options: LoadOptions) -> PreTrainedModel:
    """The same checkpoint with a device map or in another dtype, which only loading gets right."""
    return load_model(dense.config.name_or_path, replace(options, revision=loaded_commit(dense)))


def _load_by_name(name: Name, options: LoadOptions) -> PreTrainedModel:
    rungs = StoredFamily(name, revision=options.revision).rungs if is_family(name, options.revision) else {}
    return load_model(name, options, next(iter(rungs), None))


def _base_model(pruned: PreTrainedModel, trust_remote_code: bool) -> PreTrainedModel:
    """The model that a family was made from: its own rung 0, or a checkpoint with the recorded name and weights."""
    attachment = attached(pruned)
    report = attachment.current_report()
    origin = report["model"]["origin"]
    may_hold_its_base = pruned.ladder.sparsities[0] == 0 and not attachment.family.quantized
    if may_hold_its_base and not attachment.is_compressed and not attachment.changed_tensor():
        dense = copy.deepcopy(pruned)
        dense.ladder.select(dense.ladder.rungs[0])
        if is_origin(dense, report, pruned):
            return dense
    options = LoadOptions("cpu", revision=origin.get("revision"), trust_remote_code=trust_remote_code)
    problem = "is not here"
    for name in origin_names(pruned, origin):
        try:
            dense = _load_by_name(name, options)
        except (LadderError, OSError) as error:
            problem = f"does not load ({error})"
        else:
            if is_origin(dense, report, pruned):
                return dense
            problem = "has other weights than the family was pruned from"
    raise LadderError(f"The family's base model, {origin['name'] or 'which has no name'}, {problem}.")
