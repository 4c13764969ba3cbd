"""Reading, from the checkpoint that a model was loaded from, what the model itself does not hold."""

import json
import logging
import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, constants, hf_hub_download
from safetensors import safe_open
from torch import Tensor
from transformers import CONFIG_NAME, PreTrainedConfig, PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.family.entries import Origin
from hf_ladder.family.original import Original, is_carried, without_local_paths
from hf_ladder.models.checkpoint_files import (
    UNAVAILABLE,
    UNREADABLE,
    cache_of,
    cached_folder,
    config_as_loaded,
    loaded_commit,
    map_tensors,
)
from hf_ladder.models.origin import origin_names
from hf_ladder.models.placement import embedding_table, real_tensors
from hf_ladder.models.tensor_names import NameMap
from hf_ladder.utils.hub_source import HUB_ERRORS, Source, is_local_path
from hf_ladder.utils.rounding import is_cast_of
from hf_ladder.utils.tensor_store import Tensors

logger = logging.getLogger(__name__)

_QUANTISATION_TENSOR = re.compile(r"(weight|input|activation|proj)_(scale(_inv)?|scales|blocks)$")
#: What looks like terms of use, but is not on the list of what may be copied.
_TERMS = re.compile(r"licen[cs]e|notice|terms|policy", re.IGNORECASE)


def read_original(model: PreTrainedModel) -> Original | None:
    """What a family should carry of the checkpoint that `from_pretrained` has loaded `model` from."""
    name = model.config.name_or_path
    if not name or getattr(model, "_weight_conversions", None) is None:
        return None
    try:
        commit = loaded_commit(model)
        folder, tensors = _on_this_machine(name, commit)
        if not tensors and not is_local_path(name):  # it lies in a `cache_dir` that cannot be found
            folder, tensors = _from_the_hub(model, name, commit)
        return _read(model, name, folder, tensors)
    except UNAVAILABLE as error:
        logger.warning(
            "The checkpoint %s cannot be read again, so the family will lack its licence and processor files, and any "
            "tensors that were not loaded. To keep them, load the model from its folder. (%s)",
            name,
            str(error).partition("\n")[0],
        )
        return None


def recover_original(model: PreTrainedModel, origin: Origin) -> Original | None:
    """Read the base's files from this machine, for a family that does not carry them. A namesake will not do."""
    for name in origin_names(model, origin):
        with suppress(*UNREADABLE):
            folder, tensors = _on_this_machine(name, origin.get("revision"))
            if _has_the_models_embeddings(model, tensors):
                return _read(model, name, folder, tensors)
    return None


def _on_this_machine(name: str, revision: str | None) -> tuple[Path, Tensors]:
    """A checkpoint's folder and its tensors. There are none if it is not here whole."""
    if is_local_path(name):
        return Path(name), map_tensors(Path(name))
    with suppress(FileNotFoundError):
        if folder := cached_folder(name, revision):
            return folder, map_tensors(folder)
    return Path(), {}


def _from_the_hub(model: PreTrainedModel, repo: str, revision: str | None) -> tuple[Path, Tensors]:
    """A folder with a repo's config, and its tensors. Only those that the model has not loaded come with values."""
    folder = Path(hf_hub_download(repo, CONFIG_NAME, revision=revision, cache_dir=cache_of(repo))).parent
    files = HfApi().get_safetensors_metadata(repo, revision=folder.name).weight_map
    tensors = dict.fromkeys(files, torch.empty(0, device="meta"))
    unloaded = set(NameMap(model, list(files)).unloaded)
    if "quantization_config" in json.loads((folder / CONFIG_NAME).read_bytes()):  # loading has used up the scales
        unloaded = {name for name in unloaded if not _QUANTISATION_TENSOR.search(name)}
    with tempfile.TemporaryDirectory() as cache:
        for name in (name for name in files if {name, name.removesuffix("_scale_inv")} & unloaded):
            path = hf_hub_download(repo, files[name], revision=folder.name, cache_dir=cache)
            with safe_open(path, "pt", backend="pread") as file:
                tensors[name] = file.get_tensor(name)
    return folder, tensors


def _has_the_models_embeddings(model: PreTrainedModel, tensors: Tensors) -> bool:
    """Whether a checkpoint has the model's embeddings. Pruning leaves those alone, so they show a rung's base."""
    table, own = embedding_table(model), real_tensors(model)
    renamed = NameMap(model, list(tensors)).renamed
    stored = [tensors[name] for name, target in renamed.items() if own[target].data_ptr() == table.data_ptr()]
    return bool(stored) and is_cast_of(table.cpu(), stored[0])


def _read(model: PreTrainedModel, name: str, folder: Path, tensors: Tensors) -> Original:
    if not tensors or not _is_same_architecture(config_as_loaded(folder / CONFIG_NAME, model), model):
        raise LadderError("it holds no such model")
    if quantization := json.loads((folder / CONFIG_NAME).read_bytes()).get("quantization_config"):
        tensors = _without_scales(model, tensors, quantization)
    # Copies, which stay as they are whatever becomes of the checkpoint's files.
    unloaded = {key: tensors[key].clone() for key in NameMap(model, list(tensors)).unloaded}
    if not is_local_path(name):
        _download_small_files(name, folder.name)
    return Original(tuple(tensors), partial(dict, _read_files(folder, is_local_path(name))), partial(dict, unloaded))


def _without_scales(model: PreTrainedModel, tensors: Tensors, settings: dict[str, Any]) -> Tensors:
    """Drop a quantized checkpoint's scales, and dequantize the tensors that the model did not load."""
    unloaded = NameMap(model, list(tensors)).unloaded
    kept = {name: tensor for name, tensor in tensors.items() if not _QUANTISATION_TENSOR.search(name)}
    for name in (name for name in unloaded if f"{name}_scale_inv" in tensors):
        kept[name] = _from_fp8(tensors[name], tensors[f"{name}_scale_inv"], settings, model.dtype)
    return kept


def _from_fp8(codes: Tensor, scales: Tensor, settings: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """Dequantize an FP8 matrix, each block of which has one scale."""
    scales = torch.atleast_2d(scales.float())
    for axis, size in zip((-2, -1), settings.get("weight_block_size") or codes.shape[-2:], strict=True):
        scales = scales.repeat_interleave(size, axis).narrow(axis, 0, codes.shape[axis])
    return (codes.float() * scales).to(dtype)


def _is_same_architecture(config: PreTrainedConfig, model: PreTrainedModel) -> bool:
    """Whether a config is the model's own, which may have been loaded from a subfolder, or with fewer layers."""
    theirs, ours = (getattr(each.get_text_config(), "num_hidden_layers", None) for each in (config, model.config))
    return type(config) is type(model.config) and theirs == ours


def _download_small_files(repo: str, commit: str) -> None:
    """Download a repo's licence and processor files, which loading a model does not fetch."""
    try:
        for name in filter(is_carried, HfApi().list_repo_files(repo, revision=commit)):
            hf_hub_download(repo, name, revision=commit, cache_dir=cache_of(repo))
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
        files[name] = without_local_paths(content) if is_local and name.endswith("config.json") else content
    return files
