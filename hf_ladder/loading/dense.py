"""Loading the dense model that goes with a pruned one: by its name, or by what its family records."""

import copy
from dataclasses import replace

from transformers import PreTrainedModel

from hf_ladder.attachment import attached
from hf_ladder.errors import LadderError
from hf_ladder.family.reader import StoredFamily, is_family
from hf_ladder.loading.checkpoints import LoadOptions, load_model
from hf_ladder.models.checkpoint_files import loaded_commit
from hf_ladder.models.origin import is_origin, origin_names, was_pruned_from_dense
from hf_ladder.utils.hub_source import Name


def load_dense_model(
    name: Name | None, pruned: PreTrainedModel, options: LoadOptions, *, may_be_pruned: bool = False
) -> PreTrainedModel:
    """A checkpoint, or a family at its densest rung.

    With no `name`, it is the model that `pruned`'s family was made from, on the CPU and in its own dtype.

    Args:
        may_be_pruned: take that model even if another tool had pruned it already.
    """
    if name is not None:
        is_stored_family = is_family(name, options.revision)
        rungs = StoredFamily(name, revision=options.revision).report["rungs"] if is_stored_family else []
        return load_model(name, options, rungs[0]["rung"] if rungs else None)
    if not (may_be_pruned or was_pruned_from_dense(pruned.ladder.report)):
        raise LadderError("The family was made from a checkpoint that was pruned already, not a dense one.")
    return _base_model(pruned, options.trust_remote_code)


def loaded_again(dense: PreTrainedModel, options: LoadOptions) -> PreTrainedModel:
    """The same checkpoint with a device map or in another dtype, which only loading gets right."""
    return load_model(dense.config.name_or_path, replace(options, revision=loaded_commit(dense)))


def _base_model(pruned: PreTrainedModel, trust_remote_code: bool) -> PreTrainedModel:
    """A namesake with other weights will not do."""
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
            dense = load_dense_model(name, pruned, options)
        except (LadderError, OSError) as error:
            problem = f"does not load ({error})"
        else:
            if is_origin(dense, report, pruned):
                return dense
            problem = "has other weights than the family was pruned from"
    raise LadderError(f"The family's base model, {origin['name'] or 'which has no name'}, {problem}.")
