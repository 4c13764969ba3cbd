"""The dense model that a family or a checkpoint is compared with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.loading.checkpoints import LoadOptions
from hf_ladder.loading.dense import DenseModel, find_dense_model, loaded_again
from hf_ladder.models.origin import is_dense_origin, was_pruned_from_dense
from hf_ladder.models.placement import embedding_table, is_spread
from hf_ladder.models.zeros import Zeros

#: Fine-tuning moves embeddings far less than this, and two models that were trained apart share almost nothing.
_LEAST_SIMILARITY = 0.9
_VALUES_AT_ONCE = 1 << 22


@contextmanager
def dense_counterpart(
    model: PreTrainedModel, given: DenseModel, trust_remote_code: bool
) -> Iterator[PreTrainedModel | None]:
    """The dense model, if any. One that is loaded here takes the model's place on its GPU for a while."""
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
    if is_related and not (zeros := Zeros.in_model(dense)).is_dense:
        name = dense.name_or_path or "The dense model given"
        raise LadderError(f"{name} is not dense: {zeros.share:.1%} of it is zeros.")
    if not is_related:
        raise LadderError(
            f"{dense.name_or_path or 'The dense model given'} is not the model that this one was pruned from: it has "
            "other weights. To compare with it all the same, score it by itself."
        )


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


def measured_sparsity(model: PreTrainedModel) -> float:
    """The share of a plain checkpoint's weights that is pruned."""
    zeros = Zeros.in_model(model)
    return 0.0 if zeros.is_dense else round(zeros.share, 3)
