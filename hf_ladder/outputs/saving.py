"""Writing a family's folder."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock
from torch import Tensor, distributed
from transformers import GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from ..access.placement import real_tensors
from ..config import CONFIG_FILE
from ..errors import LadderError
from ..family.family import Family
from ..family.files import write_rungs, write_shards
from ..family.manifest import MANIFEST_FILE, Manifest
from ..family.report import REPORT_FILE, Report
from ..family.staging import WORKING_PREFIX, check_writable, is_vacant, staged
from .card import Address, Storage, replaceable_entries, write_card

#: A family may be saved beside what a Trainer leaves in its output folder.
_TRAINER_ENTRIES = ("checkpoint-[0-9]*", "runs", "trainer_state.json", "*_results.json")


def check_destination(folder: Path, overwrite: bool) -> list[str]:
    """Refuse a folder that is taken. Returns the entries that belong to the family to be replaced."""
    check_writable(folder)
    if is_vacant(folder, _TRAINER_ENTRIES):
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
    report: Report,
    overwrite: bool,
    address: Address | None = None,
) -> None:
    with _taking_turns(folder) as is_shared:
        # Of the processes that save one family to one folder, the first to come writes it.
        if is_shared and _holds(folder, report) and not (overwrite and distributed.get_rank() == 0):
            return
        replaced, card_entries = check_destination(folder, overwrite), replaceable_entries(folder)
        # A name that is not in use, so the old family's tensors stay whole until the manifest is replaced.
        subfolder = next(name for number in count(1) if not (folder / (name := f"weights-{number}")).exists())
        with staged(folder, MANIFEST_FILE, [*replaced, *(card_entries or ())]) as staging:
            manifest = _write_contents(staging, subfolder, family, model, tokenizer, report)
            if card_entries is not None:
                _write_card(staging, staging, manifest, report, address or Address(folder.absolute().name), model)


def save_report(folder: Path, report: Report, model: PreTrainedModel) -> None:
    """Bring a saved family's report and card up to date, and leave its tensors."""
    manifest, card_entries = Manifest.read(folder / MANIFEST_FILE), replaceable_entries(folder)
    with staged(folder, REPORT_FILE, card_entries or ()) as staging:
        _write_json(staging / REPORT_FILE, report)
        if card_entries is not None:
            _write_card(staging, folder, manifest, report, Address(folder.absolute().name), model)


def _write_contents(
    folder: Path, subfolder: str, family: Family, model: PreTrainedModel, tokenizer: Any, report: Report
) -> Manifest:
    tensors = real_tensors(model)
    _write_model_config(model, folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    _write_json(folder / REPORT_FILE, report)
    _write_json(folder / CONFIG_FILE, report["runs"][-1]["requested"])
    metadata = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    manifest = Manifest(
        shapes=dict(family.shapes),
        overrides=list(family.overrides),
        shared_values=family.shared_values,
        base=write_shards(folder, f"{subfolder}/base", _base_tensors(tensors, family)),
        rungs=write_rungs(family, folder, subfolder, tensors),
        metadata=metadata,
        has_tokenizer=tokenizer is not None,
    )
    manifest.write(folder)
    return manifest


def _write_card(
    destination: Path, folder: Path, manifest: Manifest, report: Report, address: Address, model: PreTrainedModel
) -> None:
    sizes = {name: (folder / name).stat().st_size for name in manifest.files}
    storage = Storage(manifest.shared_values, manifest.needed_bytes(sizes))
    write_card(destination, report, address, model, model.ladder.tokenizer, storage)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


@contextmanager
def _taking_turns(folder: Path) -> Iterator[bool]:
    """A lock, and not a barrier, since a script may or may not save from its first process alone."""
    if not distributed.is_initialized():
        yield False
        return
    check_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{WORKING_PREFIX}lock"):
        yield True


def _holds(folder: Path, report: Report) -> bool:
    return (folder / MANIFEST_FILE).is_file() and json.loads((folder / REPORT_FILE).read_bytes()) == report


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
