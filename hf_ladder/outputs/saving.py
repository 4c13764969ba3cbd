"""Writing a family's folder."""

import copy
import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from ..config import CONFIG_FILE
from ..errors import LadderError
from ..family.family import Family
from ..family.files import write_rungs, write_shards
from ..family.manifest import MANIFEST_FILE, REPORT_FILE, Manifest
from ..family.staging import check_writable, is_vacant, staged


def check_destination(folder: Path, overwrite: bool) -> list[str]:
    """Refuse a folder that is taken. Returns the entries that belong to the family to be replaced."""
    check_writable(folder)
    if is_vacant(folder):
        return []
    if not (folder / MANIFEST_FILE).is_file():
        raise LadderError(f"{folder} exists, and is neither an empty folder nor a family: choose another.")
    if not overwrite:
        raise LadderError(f"{folder} already holds a family. To replace it, use --overwrite or overwrite=True.")
    if any(folder.glob("model*.safetensors")):
        raise LadderError(f"{folder} also holds a plain checkpoint, which would no longer match: move that out first.")
    return sorted({PurePosixPath(name).parts[0] for name in Manifest.read(folder / MANIFEST_FILE).files})


def save_family(
    folder: Path,
    family: Family,
    model: PreTrainedModel,
    tokenizer: Any,
    report: dict[str, Any],
    overwrite: bool,
) -> None:
    replaced = check_destination(folder, overwrite)
    # A name that is not in use, so the old family's tensors stay whole until the manifest is replaced.
    subfolder = next(name for number in count(1) if not (folder / (name := f"weights-{number}")).exists())
    tensors = model.state_dict()
    with staged(folder, MANIFEST_FILE, replaced) as staging:
        _write_model_config(model, staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        for name, content in ((REPORT_FILE, report), (CONFIG_FILE, report["runs"][-1]["requested"])):
            (staging / name).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        metadata = sorted(path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file())
        Manifest(
            shapes=dict(family.shapes),
            overrides=list(family.overrides),
            shared_values=family.shared_values,
            base=write_shards(staging, f"{subfolder}/base", _base_tensors(tensors, family)),
            rungs=write_rungs(family, staging, subfolder, tensors),
            metadata=metadata,
            has_tokenizer=tokenizer is not None,
        ).write(staging)


def write_generation_config(settings: GenerationConfig, folder: Path) -> None:
    # Its save_pretrained refuses settings that many published checkpoints have, such as an unused temperature.
    settings.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def _write_model_config(model: PreTrainedModel, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    write_generation_config(model.generation_config, folder)


def _base_tensors(tensors: dict[str, Tensor], family: Family) -> Iterator[tuple[str, Tensor]]:
    """What is the same in every rung. A tied tensor is written once, under its first name."""
    seen = {tensors[name].data_ptr() for name in family.names}
    for name, tensor in tensors.items():
        if tensor.data_ptr() not in seen or tensor.numel() == 0:
            seen.add(tensor.data_ptr())
            yield name, tensor
