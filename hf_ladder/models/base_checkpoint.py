"""Reading, from the checkpoint that a model was loaded from, what the model itself does not hold."""

import json
import logging
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, constants, hf_hub_download
from torch import Tensor
from transformers import CONFIG_NAME, PreTrainedConfig, PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.family.entries import Origin
from hf_ladder.family.original import Original, is_carried, without_local_paths
from hf_ladder.models.checkpoint_files import (
    UNREADABLE,
    cached_folder,
    config_as_loaded,
    has_same_weights,
    loaded_commit,
    map_tensors,
)
from hf_ladder.models.origin import origin_names
from hf_ladder.models.placement import real_tensors
from hf_ladder.models.tensor_names import NameMap
from hf_ladder.utils.hub_source import HUB_ERRORS, Source, is_local_path
from hf_ladder.utils.tensor_store import Tensors

logger = logging.getLogger(__name__)

_QUANTISATION_TENSOR = re.compile(r"(weight|input|activation|proj)_(scale(_inv)?|scales|blocks)$")
#: What looks like terms of use, but is not on the list of what may be copied.
_TERMS = re.compile(r"licen[cs]e|notice|terms|policy", re.IGNORECASE)


def read_original(model: PreTrainedModel) -> Original | None:
    """Of a model that `from_pretrained` has loaded."""
    name = model.config.name_or_path
    if not name or getattr(model, "_weight_conversions", None) is None:
        return None
    original = _read(model, name, loaded_commit(model), must_match=False)
    if original is None:
        logger.warning(
            "The checkpoint %s is not in the default cache or its folder, so the family will lack its licence and "
            "processor files, and any tensors that were not loaded. To keep them, load the model from its folder, or "
            "set HF_HUB_CACHE in place of cache_dir.",
            name,
        )
    return original


def recover_original(model: PreTrainedModel, origin: Origin) -> Original | None:
    """For a family that does not carry it, from a base that is on this machine. A namesake will not do."""
    names = origin_names(model, origin)
    found = (_read(model, name, origin.get("revision"), must_match=True) for name in names)
    return next((original for original in found if original is not None), None)


def _read(model: PreTrainedModel, name: str, revision: str | None, must_match: bool) -> Original | None:
    is_local = is_local_path(name)
    if (folder := Path(name) if is_local else cached_folder(name, revision)) is None:
        return None
    try:
        settings, tensors = json.loads((folder / CONFIG_NAME).read_bytes()), map_tensors(folder)
        config = config_as_loaded(folder / CONFIG_NAME, model)
    except UNREADABLE:
        return None
    if not tensors or not _is_same_architecture(config, model):
        return None
    if settings.get("quantization_config"):
        tensors = _without_scales(model, tensors, settings["quantization_config"])
    names = NameMap(model, list(tensors))
    # Pruning leaves the embeddings as they were.
    if must_match and not has_same_weights(model, tensors, real_tensors(model.get_input_embeddings())["weight"]):
        return None
    if not is_local:
        _download_small_files(name, folder.name)
    files, unloaded = _read_files(folder, is_local), {key: tensors[key] for key in names.unloaded}
    return Original(tuple(tensors), partial(dict, files), partial(dict, unloaded))


def _without_scales(model: PreTrainedModel, tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    """A dequantised model has no use for a quantised checkpoint's scales. What it did not load is widened here."""
    unloaded = NameMap(model, list(tensors)).unloaded
    kept = {name: tensor for name, tensor in tensors.items() if not _QUANTISATION_TENSOR.search(name)}
    for name in (name for name in unloaded if f"{name}_scale_inv" in tensors):
        kept[name] = _from_fp8(tensors[name], tensors[f"{name}_scale_inv"], settings, model.dtype)
    return kept


def _from_fp8(codes: Tensor, scales: Tensor, settings: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """Each block of the matrix has one scale."""
    scales = torch.atleast_2d(scales.float())
    for axis, size in zip((-2, -1), settings.get("weight_block_size") or codes.shape[-2:], strict=True):
        scales = scales.repeat_interleave(size, axis).narrow(axis, 0, codes.shape[axis])
    return (codes.float() * scales).to(dtype)


def _is_same_architecture(config: PreTrainedConfig, model: PreTrainedModel) -> bool:
    """A model may have been loaded from a subfolder, or with fewer layers than the checkpoint has."""
    theirs, ours = (getattr(each.get_text_config(), "num_hidden_layers", None) for each in (config, model.config))
    return type(config) is type(model.config) and theirs == ours


def _download_small_files(repo: str, commit: str) -> None:
    """Loading a model fetches neither its licence nor its processor."""
    try:
        for name in filter(is_carried, HfApi().list_repo_files(repo, revision=commit)):
            hf_hub_download(repo, name, revision=commit)
    except HUB_ERRORS as error:
        reason = "the Hub is set to offline" if constants.HF_HUB_OFFLINE else str(error).splitlines()[0]
        logger.warning("Of %s's licence and processor files, only those in the cache are kept: %s.", repo, reason)


def _read_files(folder: Path, is_local: bool) -> dict[str, bytes]:
    files, source = {}, Source(folder)
    for path in sorted([*folder.glob("*"), *folder.glob("*/*.jinja")]):
        name = path.relative_to(folder).as_posix()
        if not (is_carried(name) and path.is_file()):
            if _TERMS.search(name):
                logger.warning("%s is not copied into the family. If its terms must go with the model, add it.", path)
            continue
        try:
            content = source.require_inside(path).read_bytes()
        except LadderError:
            logger.warning("%s is a link to a file outside its folder, so the family does not carry it.", path)
            continue
        files[name] = _without_paths(content) if is_local and name.endswith("config.json") else content
    return files


def _without_paths(content: bytes) -> bytes:
    try:
        cleaned = json.loads(content, object_hook=without_local_paths)
    except ValueError:
        return content
    return content if cleaned == json.loads(content) else (json.dumps(cleaned, indent=2) + "\n").encode()
