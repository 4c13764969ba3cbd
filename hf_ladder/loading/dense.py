"""The dense model that a family or a checkpoint is compared with."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.loading.rungs import find_base_model, load_dense
from hf_ladder.models.checkpoint_files import loaded_commit
from hf_ladder.models.origin import CHANCE_ZEROS, is_dense_origin, was_pruned_from_dense
from hf_ladder.models.placement import head_device, materialised, real_tensors
from hf_ladder.models.targets import find_targets

logger = logging.getLogger(__name__)

#: Fine-tuning moves embeddings far less than this, and two models that were trained apart share almost nothing.
_LEAST_SIMILARITY = 0.9
_COMPARED_VALUES = 1 << 20


@contextmanager
def dense_counterpart(model: PreTrainedModel, given: Any, trust: bool) -> Iterator[PreTrainedModel | None]:
    """`given` is a model, a name, True to find the family's base, or False for none.

    One that is loaded here takes the model's place on its device for a while, so that a GPU holds only one.
    """
    if given is False or given is None or (given is True and not hasattr(model, "ladder")):
        yield None
        return
    if isinstance(given, PreTrainedModel):
        require_related(given, model)
        yield given
        return
    if given is True:
        try:
            advice = "It is left out; name it with dense_model= (--dense-model)."
            dense = find_dense_model(model, advice, trust_remote_code=trust)
        except LadderError as error:
            logger.warning("%s", error)
            yield None
            return
    else:
        dense = load_dense(os.fspath(given), "cpu", trust_remote_code=trust)
        require_related(dense, model)
    is_spread = _is_spread(model)
    if not hasattr(dense, "ladder") and (is_spread or dense.dtype != model.dtype):
        dense = _loaded_again(dense, "auto" if is_spread else "cpu", model.dtype, trust_remote_code=trust)
    if is_spread or (device := model.device).type != "cuda":
        yield dense
        return
    try:
        model.cpu()
        yield dense.to(device)
    finally:
        dense.cpu()
        model.to(device)


def dense_model_to_go_on_with(model: PreTrainedModel, **options: Any) -> PreTrainedModel | None:
    """For pruning a family further: its base model, where the model is. None if it has none that it should imitate."""
    if not hasattr(model, "ladder") or model.ladder.runtime != "dense" or model.ladder.sparsity == 0:
        return None
    model.ladder.forget_stale_scores()
    if model.ladder.report["fine_tuned"] or model.ladder.changed_tensor():
        return None
    advice = (
        "The pruned model takes its place, so its damage is not won back. Name it with dense_model= (--dense-model)."
    )
    try:
        dense = find_dense_model(model, advice, **options)
    except LadderError as error:
        logger.warning("%s", error)
        return None
    if _is_spread(model) and not hasattr(dense, "ladder"):
        return _loaded_again(dense, "auto", dense.dtype, **options)
    return dense.to(head_device(model))


def _is_spread(model: PreTrainedModel) -> bool:
    return len(set(getattr(model, "hf_device_map", {}).values())) > 1


def _loaded_again(dense: PreTrainedModel, device: str, dtype: torch.dtype, **options: Any) -> PreTrainedModel:
    return load_dense(dense.config.name_or_path, device, dtype=dtype, revision=loaded_commit(dense), **options)


def find_dense_model(model: PreTrainedModel, advice: str, **options: Any) -> PreTrainedModel:
    if not was_pruned_from_dense(model.ladder.report):
        raise LadderError(f"The family was made from a checkpoint that was pruned already, not a dense one. {advice}")
    return find_base_model(model, advice, **options)


def require_related(dense: PreTrainedModel, model: PreTrainedModel) -> None:
    """Any other model's scores would pass for those of the dense model."""
    report = model.ladder.report if hasattr(model, "ladder") else None
    if report and was_pruned_from_dense(report) and not report["fine_tuned"]:
        is_related = is_dense_origin(dense, model)
    else:
        is_related = _have_similar_embeddings(dense, model)
    if is_related and (share := measured_sparsity(dense)) > CHANCE_ZEROS:
        raise LadderError(f"{dense.name_or_path or 'The dense model given'} is not dense: {share:.1%} of it is zeros.")
    if not is_related:
        raise LadderError(
            f"{dense.name_or_path or 'The dense model given'} is not the model that this one was pruned from: it has "
            "other weights. To compare with it all the same, score it by itself."
        )


def _have_similar_embeddings(first: PreTrainedModel, second: PreTrainedModel) -> bool:
    def embeddings(model: PreTrainedModel) -> torch.Tensor:
        module = model.get_input_embeddings()
        return real_tensors(module)["weight"]

    ours, theirs = embeddings(first), embeddings(second)
    if ours.shape != theirs.shape:
        return False
    ours, theirs = (each.flatten()[:_COMPARED_VALUES].to("cpu", torch.float32) for each in (ours, theirs))
    return bool(torch.cosine_similarity(ours, theirs, dim=0) > _LEAST_SIMILARITY)


def measured_sparsity(model: PreTrainedModel) -> float:
    with materialised(model):
        targets = find_targets(model)
        kept = sum(int(target.parameter.count_nonzero()) for target in targets)
    return round(1 - kept / sum(target.size for target in targets), 3)
