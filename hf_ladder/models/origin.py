"""Recognising the model that a family was pruned from, without keeping a local path."""

import hashlib
from pathlib import Path

import torch
from huggingface_hub import ModelCard, constants, hf_hub_download
from transformers import CONFIG_NAME, PreTrainedModel
from yaml import YAMLError

from hf_ladder.family.entries import Origin, Report
from hf_ladder.family.manifest import MANIFEST_FILE
from hf_ladder.models.checkpoint_files import is_as_published, loaded_commit
from hf_ladder.models.placement import embedding_table, real_tensors
from hf_ladder.utils.hub_source import HUB_ERRORS, is_local_path, public_name
from hf_ladder.utils.rounding import dtype_name

_SAMPLED_VALUES = 1024
#: A dense 16-bit checkpoint has a few exact zeros by chance, but far fewer than this share.
CHANCE_ZEROS = 1e-3
_UNREADABLE: tuple[type[Exception], ...] = (ValueError, YAMLError, *HUB_ERRORS)
LICENCE_KEYS = ("license", "license_name", "license_link")


def describe_origin(model: PreTrainedModel) -> Origin:
    name = model.config.name_or_path
    on_hub = bool(name) and not is_local_path(name)
    revision = loaded_commit(model) if on_hub else None
    return {
        "name": public_name(name),
        "on_hub": on_hub,
        "revision": revision,
        "as_published": on_hub and is_as_published(model, revision),
        "dtype": dtype_name(model.dtype),
        "digest": weights_digest(model, model.dtype),
        "licence": read_licence(name, on_hub, revision),
    }


def origin_names(model: PreTrainedModel, origin: Origin) -> list[str]:
    """The repo or the folders that may hold a family's base. It records only the last part of a local path."""
    if origin["on_hub"]:
        return [origin["name"]]
    if not origin["name"]:
        return []
    own, name = Path(model.config.name_or_path), Path(origin["name"]).name
    folders = dict.fromkeys([own, Path(name), own.parent / name])
    return [str(each) for each in folders if (each / CONFIG_NAME).is_file() and not (each / MANIFEST_FILE).exists()]


def is_origin(model: PreTrainedModel, origin: Origin, pruned: PreTrainedModel) -> bool:
    if origin["digest"] is None:  # pruning leaves the embeddings, so they are the next best sign
        theirs, ours = (embedding_table(each).cpu() for each in (model, pruned))
        return torch.equal(theirs.to(ours.dtype), ours)
    dtype = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(origin["dtype"], torch.float32)
    return origin["digest"] == weights_digest(model, dtype)


def was_pruned_from_dense(report: Report) -> bool:
    """False if the family's origin is itself a checkpoint that another tool had pruned."""
    first = report["runs"][0]
    was_dense = first["start"]["masked"] <= CHANCE_ZEROS * report["model"]["target_weights"]
    return was_dense or first.get("reference") == "dense_model"


def is_dense_origin(model: PreTrainedModel, report: Report, pruned: PreTrainedModel) -> bool:
    """Whether `model` is the dense model behind `pruned`, whose family has this report."""
    return was_pruned_from_dense(report) and is_origin(model, report["model"]["origin"], pruned)


def weights_digest(model: PreTrainedModel, dtype: torch.dtype) -> str:
    """Of some values of every matrix: quick, and any fine-tuning changes it."""
    digest = hashlib.sha256()
    for tensor in real_tensors(model).values():
        if tensor.ndim > 1 and tensor.is_floating_point():
            digest.update(tensor.flatten()[:_SAMPLED_VALUES].to("cpu", dtype).float().numpy().data)
    return digest.hexdigest()


def read_licence(name: str, on_hub: bool, revision: str | None = None) -> dict[str, object]:
    """What the model's own card says, or nothing if that cannot be read."""
    if not name:
        return {}
    try:
        path = (
            hf_hub_download(name, constants.REPOCARD_NAME, revision=revision)
            if on_hub
            else Path(name, constants.REPOCARD_NAME)
        )
        card = ModelCard(Path(path).read_text(encoding="utf-8-sig"), ignore_metadata_errors=True).data
    except _UNREADABLE:
        return {}
    return {key: card.get(key) for key in LICENCE_KEYS if card.get(key)}
