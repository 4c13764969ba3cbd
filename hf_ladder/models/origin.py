"""Recognising the model that a family was pruned from, without keeping a local path."""

import hashlib
from pathlib import Path

import torch
from huggingface_hub import ModelCard, constants, hf_hub_download
from transformers import CONFIG_NAME, PreTrainedModel
from yaml import YAMLError

from hf_ladder.family.entries import Origin, Report
from hf_ladder.family.manifest import MANIFEST_FILE
from hf_ladder.models.checkpoint_files import before_rounding, cache_of, cached_folder, equals_checkpoint, loaded_commit
from hf_ladder.models.identity import identity_of, is_same_model
from hf_ladder.models.placement import embedding_table, real_tensors, with_offloaded_weights
from hf_ladder.models.zeros import CHANCE_ZEROS
from hf_ladder.utils.hub_source import HUB_ERRORS, is_local_path, public_name
from hf_ladder.utils.rounding import dtype_name, is_cast_of

#: The `digest` of an older family's origin is of this many values at the start of each matrix.
_FIRST_VALUES = 1024
_UNREADABLE: tuple[type[Exception], ...] = (ValueError, YAMLError, *HUB_ERRORS)
LICENCE_KEYS = ("license", "license_name", "license_link")


def describe_origin(model: PreTrainedModel, dense_model: PreTrainedModel | None) -> Origin:
    """The origin of the family that `model` is about to become: its `dense_model` if it has one, or else itself."""
    origin = dense_model or model
    name = origin.config.name_or_path
    on_hub = bool(name) and not is_local_path(name)
    revision = loaded_commit(origin) if on_hub else None
    return {
        "name": public_name(name),
        "on_hub": on_hub,
        "revision": revision,
        # The family's weights come from `model`, which may be a fine-tuning of a published `dense_model`.
        "as_published": on_hub and equals_checkpoint(model, cached_folder(name, revision)),
        "dtype": dtype_name(origin.dtype),
        "digest": None,
        "identity": identity_of(origin),
        "licence": read_licence(name, on_hub, revision),
    }


def is_of_published_weights(report: Report) -> bool:
    """Whether a family is known to have learnt from nothing but a model that is on the Hub."""
    origin = report["model"]["origin"]
    # Those with no identity were compared with the Hub's model by only some of their weights.
    if not origin.get("as_published") or "identity" not in origin:
        return False
    return not report["fine_tuned"] and all(run.get("from_dense") for run in report["distillations"])


def origin_names(model: PreTrainedModel, origin: Origin) -> list[str]:
    """The repo or the folders that may hold a family's base. It records only the last part of a local path."""
    if origin["on_hub"]:
        return [origin["name"]]
    if not origin["name"]:
        return []
    own, name = Path(model.config.name_or_path), Path(origin["name"]).name
    folders = dict.fromkeys([own, Path(name), own.parent / name])
    return [str(each) for each in folders if (each / CONFIG_NAME).is_file() and not (each / MANIFEST_FILE).exists()]


def is_origin(model: PreTrainedModel, report: Report, pruned: PreTrainedModel) -> bool:
    """Whether `model`, in whichever dtype, is the one that `pruned` was made from. `report` is that family's."""
    origin = report["model"]["origin"]

    def matches(candidate: PreTrainedModel) -> bool:
        if "identity" in origin:
            return is_same_model(identity_of(candidate), origin["identity"])
        return _fits_an_older_family(candidate, report, pruned)

    if matches(model):
        return True
    # Two roundings of one checkpoint, as to float16 and to bfloat16, can be related only through the checkpoint.
    unrounded = None if dtype_name(model.dtype) == origin["dtype"] else before_rounding(model)
    return unrounded is not None and matches(unrounded)


def was_pruned_from_dense(report: Report) -> bool:
    """Whether a family's origin is dense, and not a checkpoint that another tool had pruned."""
    first = report["runs"][0]
    has_few_zeros = first["start"]["masked"] <= CHANCE_ZEROS * report["model"]["target_weights"]
    return first["start"].get("is_dense", has_few_zeros) or first.get("reference") == "dense_model"


def is_dense_origin(model: PreTrainedModel, report: Report, pruned: PreTrainedModel) -> bool:
    """Whether `model` is the dense model behind `pruned`, whose family has this report."""
    return was_pruned_from_dense(report) and is_origin(model, report, pruned)


def _fits_an_older_family(model: PreTrainedModel, report: Report, pruned: PreTrainedModel) -> bool:
    """`is_origin` with no identity: by each matrix's first values, and the tensors that the family has left alone."""
    origin = report["model"]["origin"]
    if origin["digest"] is not None and origin["digest"] != _first_values_digest(model, origin["dtype"]):
        return False
    # A run that was given a dense model may have started from other weights than that one's.
    if report["distillations"] or report["fine_tuned"] or report["runs"][0].get("reference") == "dense_model":
        return origin["digest"] is not None or _are_alike(embedding_table(model), embedding_table(pruned))
    rung, theirs = report["rungs"][0], real_tensors(model)
    changed = rung["codes"]["widths"] if "codes" in rung else rung["matrices"]
    with with_offloaded_weights(pruned):
        kept = {name: parameter for name, parameter in pruned.named_parameters() if name not in changed}
    return all(_are_alike(theirs[name], ours) for name, ours in kept.items() if name in theirs)


def _first_values_digest(model: PreTrainedModel, dtype_as_pruned: str) -> str:
    dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(dtype_as_pruned, torch.float32)
    digest = hashlib.sha256()
    for tensor in real_tensors(model).values():
        if tensor.ndim > 1 and tensor.is_floating_point():
            digest.update(tensor.flatten()[:_FIRST_VALUES].to("cpu", dtype).float().numpy().data)
    return digest.hexdigest()


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = first.detach().cpu(), second.detach().cpu()
    return is_cast_of(first, second) or is_cast_of(second, first)


def read_licence(name: str, on_hub: bool, revision: str | None = None) -> dict[str, object]:
    """The licence that the model's own card states, or nothing if that cannot be read."""
    if not name:
        return {}
    try:
        path = (
            hf_hub_download(name, constants.REPOCARD_NAME, revision=revision, cache_dir=cache_of(name))
            if on_hub
            else Path(name, constants.REPOCARD_NAME)
        )
        card = ModelCard(Path(path).read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data
    except _UNREADABLE:
        return {}
    return {key: card.get(key) for key in LICENCE_KEYS if card.get(key)}
