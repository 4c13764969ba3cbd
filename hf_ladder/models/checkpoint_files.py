"""A checkpoint's files on this machine: its tensors, and which commit of a Hub repo a model was loaded from."""

import json
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, CONFIG_NAME, PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from hf_ladder.models.placement import real_tensors
from hf_ladder.models.tensor_names import NameMap
from hf_ladder.utils.hub_source import is_local_path
from hf_ladder.utils.rounding import is_cast_of
from hf_ladder.utils.tensor_store import Tensors

#: What reading a folder that holds no whole checkpoint raises.
UNREADABLE = (OSError, ValueError, KeyError, SafetensorError, RuntimeError)
_COMPARED_VALUES = 1024


def cached_folder(repo: str, revision: str | None) -> Path | None:
    with suppress(ValueError):  # it is no repo's name
        if isinstance(path := try_to_load_from_cache(repo, CONFIG_NAME, revision=revision), str):
            return Path(path).parent
    return None


def loaded_commit(model: PreTrainedModel) -> str | None:
    """transformers does not record it, so it is the one in the cache that has the model's weights, or else main's."""
    repo = model.config.name_or_path
    if known := getattr(model, "base_commit", None):
        return known
    if not repo or is_local_path(repo):
        return None
    with suppress(ValueError):  # it is no repo's name
        snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), "snapshots")
        main = cached_folder(repo, None)
        folders = sorted(snapshots.glob("*"), key=lambda folder: folder != main)
        if len(folders) == 1:
            return folders[0].name
        for folder in folders:
            with suppress(*UNREADABLE):
                if has_same_weights(model, map_tensors(folder)):
                    return folder.name
        return folders[0].name if main else None
    return None


def is_as_published(model: PreTrainedModel, commit: str | None) -> bool:
    """False for a model that was trained, or had an adapter merged, since it was loaded. False too if unknown."""
    folder = cached_folder(model.config.name_or_path, commit)
    with suppress(*UNREADABLE):
        return folder is not None and has_same_weights(model, map_tensors(folder))
    return False


def has_same_weights(model: PreTrainedModel, tensors: Tensors, only: torch.Tensor | None = None) -> bool:
    """By some values of every tensor, or of the model's tensor `only`."""
    own = real_tensors(model)
    pairs = [(own[target], tensors[name]) for name, target in NameMap(model, list(tensors)).renamed.items()]
    pairs = [(ours, theirs) for ours, theirs in pairs if only is None or ours.data_ptr() == only.data_ptr()]
    return bool(pairs) and all(
        is_cast_of(ours.flatten()[:_COMPARED_VALUES].cpu(), theirs.flatten()[:_COMPARED_VALUES])
        for ours, theirs in pairs
    )


def config_as_loaded(path: Path, model: PreTrainedModel) -> PreTrainedConfig:
    """What `model.config` was when it came from this file. Beside a vision tower, it is only the text's part."""
    model_type = json.loads(path.read_bytes()).get("model_type")
    if model_type == model.config.model_type:
        return type(model.config).from_json_file(path)
    return CONFIG_MAPPING[model_type].from_json_file(path).get_text_config()


def map_tensors(folder: Path) -> Tensors:
    """They cost no memory until they are used, and outlive the folder."""
    for single, index in ((SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
        if (folder / single).is_file():
            return _map_file(folder / single)
        if (folder / index).is_file():
            shards = sorted(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
            return {name: tensor for shard in shards for name, tensor in _map_file(folder / shard).items()}
    return {}


def _map_file(path: Path) -> Tensors:
    if path.suffix == ".safetensors":
        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
