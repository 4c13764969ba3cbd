"""Writing a model's config and tokenizer: anew, or as its base had them but for what the user has changed."""

import copy
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_NAME, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from hf_ladder.family.original import TOKENIZER_FILE, without_local_paths
from hf_ladder.family.verify import check_settings
from hf_ladder.models.checkpoint_files import config_as_loaded
from hf_ladder.utils.rounding import dtype_name

_TOKENIZER_CONFIG, _TOKENIZER, _TEMPLATE = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
_DTYPE_KEYS = ("dtype", "torch_dtype")
#: These tell how something was loaded, and not what it is.
_BOOKKEEPING = ("transformers_version", "architectures", "is_local", "local_files_only", "name_or_path", *_DTYPE_KEYS)


def write_anew(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    _write_generation_config(model.generation_config, folder)
    if tokenizer is not None:
        _write_tokenizer(tokenizer, folder)
    _remove_local_paths(folder)


def write_as_original(
    folder: Path, files: Mapping[str, bytes], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> None:
    """Write the base's own files, patched wherever the model or the tokenizer differs from what they load as.

    Saved anew, a config would be in this transformers' dialect, which older ones and other tools misread.
    """
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    for name in files.keys() & {CONFIG_NAME, GENERATION_CONFIG_NAME, _TOKENIZER_CONFIG}:
        check_settings(folder / name, allowed=["quantization_config"])
    if tokenizer is not None:
        _update_tokenizer(folder, tokenizer)
    _update_generation_config(folder, model)
    _update_config(folder, model)
    if model._auto_class is not None:
        custom_object_save(model, folder)
    _remove_local_paths(folder)


def _remove_local_paths(folder: Path) -> None:
    for path in folder.glob("*config.json"):
        path.write_bytes(without_local_paths(path.read_bytes()))


def _write_generation_config(settings: GenerationConfig, folder: Path) -> None:
    """Write settings unchecked. `save_pretrained` refuses some that many models have, such as an unused temperature."""
    settings.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def _write_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save a tokenizer without the truncation and padding of its last call, which it would keep as its own."""
    if hasattr(tokenizer, "backend_tokenizer"):
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    tokenizer.save_pretrained(folder)


def _update_config(folder: Path, model: PreTrainedModel) -> None:
    path = folder / CONFIG_NAME
    settings = _read(path)
    if settings.get("quantization_config"):
        del settings["quantization_config"]
        _write_if_changed(path, settings)
    with torch.device("meta"):  # building a model can change its config
        loaded = type(model)(config_as_loaded(path, model)).config
    before, after = (json.loads(config.to_json_string(use_diff=False)) for config in (loaded, model.config))
    is_nested = settings.get("model_type") != model.config.model_type
    text = settings.get("text_config", settings) if is_nested else settings
    _patch(text, before, after)
    if before.get("rope_parameters") != after.get("rope_parameters") and "rope_theta" in text:
        rope = dict(after.get("rope_parameters") or {})  # transformers 4 looks for it under these keys
        text["rope_theta"] = rope.pop("rope_theta", text["rope_theta"])
        text["rope_scaling"] = None if rope.get("rope_type") == "default" else rope
    for section in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        section.update({key: dtype_name(model.dtype) for key in _DTYPE_KEYS if section.get(key)})
    _write_if_changed(path, settings)


def _update_generation_config(folder: Path, model: PreTrainedModel) -> None:
    path = folder / GENERATION_CONFIG_NAME
    if path.exists():
        settings = _read(path)
        before = GenerationConfig.from_pretrained(folder)
        _patch(settings, before.to_diff_dict(), model.generation_config.to_diff_dict(), skipping="compile_config")
        _write_if_changed(path, settings)
    else:
        _write_generation_config(model.generation_config, folder)


def _update_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    after = _saved_files(tokenizer)
    try:
        before = _saved_files(type(tokenizer).from_pretrained(folder))
    except Exception:  # the base has no tokenizer, or one of another class, and each class fails in its own way
        before = {}
    if not before or _vocabulary(before) != _vocabulary(after):
        for path in list(folder.rglob("*")):
            if TOKENIZER_FILE.fullmatch(path.relative_to(folder).as_posix()):
                path.unlink()
        _write_tokenizer(tokenizer, folder)
        return
    for name in before.keys() - after.keys():
        (folder / name).unlink(missing_ok=True)
    for name, content in after.items():
        path = folder / name
        if name.endswith(".json") and name in before and path.exists():
            _patch_file(path, json.loads(before[name]), json.loads(content))
        elif content != before.get(name) or name.endswith(".py"):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
    # Older files hold the special tokens and the template in further places.
    special = [_special_tokens(files) for files in (before, after)]
    _patch_file(folder / "special_tokens_map.json", *special)
    templates = [
        {"chat_template": files[_TEMPLATE].decode()} if _TEMPLATE in files else {} for files in (before, after)
    ]
    for name in (_TOKENIZER_CONFIG, "chat_template.json"):
        _patch_file(folder / name, *templates)


def _saved_files(tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        _write_tokenizer(tokenizer, Path(name))
        return {
            path.relative_to(name).as_posix(): path.read_bytes() for path in Path(name).rglob("*") if path.is_file()
        }


def _vocabulary(files: Mapping[str, bytes]) -> object:
    if _TOKENIZER in files:
        return json.loads(files[_TOKENIZER])["model"]
    return {name: content for name, content in files.items() if name not in (_TOKENIZER_CONFIG, _TEMPLATE)}


def _special_tokens(files: Mapping[str, bytes]) -> dict[str, Any]:
    return {key: value for key, value in json.loads(files[_TOKENIZER_CONFIG]).items() if key.endswith("_token")}


def _patch_file(path: Path, before: dict[str, Any], after: dict[str, Any]) -> None:
    if path.exists() and before != after:
        settings = _read(path)
        _patch(settings, before, after)
        _write_if_changed(path, settings)


def _patch(settings: dict[str, Any], before: Mapping[str, Any], after: Mapping[str, Any], skipping: str = "") -> None:
    """Make in `settings` the changes that lead from `before` to `after`."""
    for key in dict.fromkeys([*before, *after]):
        if key in (*_BOOKKEEPING, skipping) or str(key).startswith("_"):
            continue
        old, new = before.get(key), after.get(key)
        if all(isinstance(each, dict) for each in (settings.get(key), old, new)) and key.endswith("_config"):
            _patch(settings[key], before[key], after[key])
        elif json.dumps(old, default=str) == json.dumps(new, default=str) or old == new:
            continue
        elif key in after:
            settings[key] = new
        else:
            settings.pop(key, None)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _write_if_changed(path: Path, settings: dict[str, Any]) -> None:
    if settings != _read(path):
        path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
