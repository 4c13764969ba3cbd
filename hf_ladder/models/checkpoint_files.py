"""The checkpoint that a model was loaded from: where it lies on this machine, and whether the model still equals it."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from huggingface_hub import HfApi, constants, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import NotASafetensorsRepoError, SafetensorsParsingError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session
from safetensors import SafetensorError
from safetensors.torch import load, load_file
from transformers import CONFIG_MAPPING, CONFIG_NAME, PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from hf_ladder.models.placement import real_tensors
from hf_ladder.models.tensor_names import NameMap
from hf_ladder.utils.hub_source import HUB_ERRORS, is_local_path
from hf_ladder.utils.rounding import is_cast_of
from hf_ladder.utils.tensor_store import Tensors

#: What reading a folder that holds no whole checkpoint raises.
UNREADABLE = (OSError, ValueError, KeyError, SafetensorError, RuntimeError)
#: The same for a repo.
UNAVAILABLE: tuple[type[Exception], ...] = (*UNREADABLE, *HUB_ERRORS, NotASafetensorsRepoError, SafetensorsParsingError)
#: A model is looked for among so many of a repo's latest commits. Each takes a few requests.
_SEARCHED_COMMITS = 20


def cache_of(repo: str) -> Path:
    """The Hub cache that has the weights of `repo`, or else the default one.

    transformers does not record a `cache_dir`. But weights that stay on the CPU in their own dtype remain mapped from
    their files, so the process's memory maps show it.
    """
    default = Path(constants.HF_HUB_CACHE)
    with suppress(ValueError):  # it is no repo's name
        if not (is_local_path(repo) or _with_weights(repo, default) or psutil.MACOS):
            mapped = [Path(each.path) for each in psutil.Process().memory_maps()]
            in_caches = [path for path in mapped if {"blobs", "snapshots"} & set(path.parts)]
            return next(
                (folder for path in in_caches for folder in path.parents if _with_weights(repo, folder)), default
            )
    return default


def cached_folder(repo: str, revision: str | None) -> Path | None:
    with suppress(ValueError):  # it is no repo's name
        if isinstance(path := try_to_load_from_cache(repo, CONFIG_NAME, cache_of(repo), revision), str):
            return Path(path).parent
    return None


def loaded_commit(model: PreTrainedModel) -> str | None:
    """The Hub commit that a model came from: the one with its weights, or else main's. It is not recorded."""
    repo = model.config.name_or_path
    if known := getattr(model, "base_commit", None):
        return known
    if not repo or is_local_path(repo):
        return None
    with suppress(ValueError):  # it is no repo's name
        main = cached_folder(repo, None)
        folders = sorted(_with_weights(repo, cache_of(repo)), key=lambda folder: folder != main)
        if not folders:  # it lies in a `cache_dir` that cannot be found
            return _commit_on_the_hub(model, repo)
        if len(folders) == 1:
            return folders[0].name
        found = next((folder for folder in folders if equals_checkpoint(model, folder)), main)
        return found.name if found else None
    return None


def equals_checkpoint(model: PreTrainedModel, folder: Path | None) -> bool:
    """Whether every weight of the model is the checkpoint's, but for its dtype. False too if that cannot be told."""
    with suppress(*UNREADABLE):
        if folder is not None and (stored := map_tensors(folder)):
            ours = NameMap(model, list(stored)).checkpoint_tensors()
            return all(name in stored and is_cast_of(tensor.cpu(), stored[name]) for name, tensor in ours)
    return False


def before_rounding(model: PreTrainedModel) -> PreTrainedModel | None:
    """The model's checkpoint in its own dtype, if loading it in another has rounded it and nothing else has changed."""
    if model.dtype == torch.float32 or not (name := model.config.name_or_path):
        return None
    if (folder := Path(name) if is_local_path(name) else cached_folder(name, loaded_commit(model))) is None:
        return None
    with suppress(*UNREADABLE):
        dtype = max(map_tensors(folder).values(), key=torch.Tensor.numel).dtype
        if dtype != model.dtype and equals_checkpoint(model, folder):
            return type(model).from_pretrained(folder, config=copy.deepcopy(model.config), dtype=dtype)
    return None


def config_as_loaded(path: Path, model: PreTrainedModel) -> PreTrainedConfig:
    """What `model.config` was when it came from this file. Beside a vision tower, it is only the text's part."""
    model_type = json.loads(path.read_bytes()).get("model_type")
    if model_type == model.config.model_type:
        return type(model.config).from_json_file(path)
    return CONFIG_MAPPING[model_type].from_json_file(path).get_text_config()


def map_tensors(folder: Path) -> Tensors:
    """A checkpoint's tensors, which cost no memory until they are used. They follow their files: copy any to keep."""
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


def _with_weights(repo: str, cache: Path) -> set[Path]:
    """Find the repo's snapshots in a cache that have weights."""
    snapshots = cache / repo_folder_name(repo_id=repo, repo_type="model") / "snapshots"
    return {path.parent for path in snapshots.glob("*/*") if path.suffix in (".safetensors", ".bin")}


def _commit_on_the_hub(model: PreTrainedModel, repo: str) -> str | None:
    """Find the latest commit on main that has the model's first row of one matrix. Only that row is downloaded."""
    with suppress(*UNAVAILABLE, IndexError):
        own = real_tensors(model)
        for commit in HfApi().list_repo_commits(repo)[:_SEARCHED_COMMITS]:
            stored = HfApi().get_safetensors_metadata(repo, revision=commit.commit_id)
            renamed = NameMap(model, list(stored.weight_map)).renamed
            name = [each for each in renamed if own[renamed[each]].ndim == 2][-1]
            file, row = stored.weight_map[name], own[renamed[name]][0].cpu()
            info, url = stored.files_metadata[file].tensors[name], hf_hub_url(repo, file, revision=commit.commit_id)
            size = (info.data_offsets[1] - info.data_offsets[0]) // info.shape[0]
            start = 8 + int.from_bytes(_download(url, 0, 8), "little") + info.data_offsets[0]
            # As a file of its own, so that safetensors reads the dtype.
            header = json.dumps({name: {"dtype": info.dtype, "shape": info.shape[1:], "data_offsets": [0, size]}})
            found = load(len(header).to_bytes(8, "little") + header.encode() + _download(url, start, size))
            if is_cast_of(row, found[name]):
                return commit.commit_id
    return None


def _download(url: str, start: int, size: int) -> bytes:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
    return get_session().get(url, headers=headers, follow_redirects=True).raise_for_status().content
