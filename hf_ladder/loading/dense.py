"""Finding and checking the dense model that goes with a pruned one: by its name, or by what its family records."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from hf_ladder.attachment import attached
from hf_ladder.errors import LadderError
from hf_ladder.family.reader import StoredFamily, is_family
from hf_ladder.loading.checkpoints import LoadOptions, load_model
from hf_ladder.models.checkpoint_files import loaded_commit
from hf_ladder.models.origin import is_dense_origin, is_origin, origin_names, was_pruned_from_dense
from hf_ladder.models.placement import embedding_table, is_spread
from hf_ladder.models.zeros import Zeros
from hf_ladder.utils.hub_source import Name

logger = logging.getLogger(__name__)

#: A model, its name, True to find the family's own, or False for none.
type DenseModel = PreTrainedModel | str | os.PathLike[str] | bool

#: The cosine of related models' embeddings. Fine-tuning leaves it near 1, and training apart gives nearly 0.
_LEAST_SIMILARITY = 0.9
_VALUES_AT_ONCE = 1 << 22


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
    """Load the same checkpoint with a device map or in another dtype, which only loading gets right."""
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


@contextmanager
def dense_counterpart(
    model: PreTrainedModel, given: DenseModel, trust_remote_code: bool
) -> Iterator[PreTrainedModel | None]:
    """Yield the dense model to compare with, if any. One that is loaded here takes the model's place on its GPU."""
    options = LoadOptions("cpu", trust_remote_code=trust_remote_code)
    dense = find_dense_model(model, given, options, advice="It is left out; name it with dense_model= (--dense-model).")
    if dense is not None and given is not True:
        _require_related(dense, model)
    if dense is None or dense is given:
        yield dense
        return
    if not hasattr(dense, "ladder") and (is_spread(model) or dense.dtype != model.dtype):
        dense = loaded_again(dense, replace(options, device="auto" if is_spread(model) else "cpu", dtype=model.dtype))
    if is_spread(model) or model.device.type != "cuda":
        yield dense
        return
    device = model.device
    try:
        model.cpu()
        yield dense.to(device)
    finally:
        dense.cpu()
        model.to(device)


def _require_related(dense: PreTrainedModel, model: PreTrainedModel) -> None:
    """Refuse a model that this one was not pruned from, since its scores would pass for the dense model's."""
    report = model.ladder.report if hasattr(model, "ladder") else None
    if report and was_pruned_from_dense(report) and not report["fine_tuned"]:
        is_related = is_dense_origin(dense, report, model)
    else:
        is_related = _have_similar_embeddings(dense, model)
    name = dense.name_or_path or "The dense model given"
    if not is_related:
        raise LadderError(
            f"{name} is not the model that this one was pruned from: it has other weights. To compare with it all the "
            "same, score it by itself."
        )
    if not (zeros := Zeros.in_model(dense)).is_dense:
        raise LadderError(f"{name} is not dense: {zeros.share:.1%} of it is zeros.")


def _have_similar_embeddings(first: PreTrainedModel, second: PreTrainedModel) -> bool:
    ours, theirs = embedding_table(first), embedding_table(second)
    if ours.shape != theirs.shape:
        return False
    # The inner products of the two tables with themselves and with each other.
    products = torch.zeros(2, 2)
    for pair in zip(*(table.flatten().split(_VALUES_AT_ONCE) for table in (ours, theirs)), strict=True):
        both = torch.stack([values.to("cpu", torch.float32) for values in pair])
        products += both @ both.T
    return bool(products[0, 1] > _LEAST_SIMILARITY * products.diagonal().prod().sqrt())
