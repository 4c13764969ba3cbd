"""Writing a family's folder."""

import tempfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path, PurePosixPath

from torch import Tensor, distributed
from transformers import PreTrainedModel

from hf_ladder.attachment import Attachment, attached
from hf_ladder.config import CONFIG_FILE
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import Report, rungs_of
from hf_ladder.family.family import Family
from hf_ladder.family.manifest import MANIFEST_FILE, Manifest, OriginalFiles
from hf_ladder.family.original import FOLDER, LICENCE_FILE, Original
from hf_ladder.family.report import REPORT_FILE, read_report
from hf_ladder.family.shards import ShardWriter, write_rungs
from hf_ladder.models.placement import real_tensors
from hf_ladder.publishing.card import PLOT_FOLDER, Address, write_card
from hf_ladder.publishing.card_file import card_in
from hf_ladder.publishing.metadata import write_anew
from hf_ladder.rung_names import RungName
from hf_ladder.utils.atomic import check_writable, is_vacant, staged, taking_turns
from hf_ladder.utils.typed_json import write_json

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
    entries = {PurePosixPath(name).parts[0] for name in Manifest.read(folder / MANIFEST_FILE).files}
    if (folder / FOLDER).exists() and FOLDER not in entries:
        raise LadderError(f"A family keeps its base's files in a folder named {FOLDER}: move {folder / FOLDER} away.")
    return sorted(entries)


def save_family(folder: Path, attachment: Attachment, overwrite: bool) -> None:
    """Write a family to a folder, so that a crash leaves the old family there or the whole new one."""
    attachment.prepare_to_write()
    # A lock, and not a barrier, since a script may or may not save from its first process alone.
    with taking_turns(folder):
        # Of the processes that save one family to one folder, the first to come writes it.
        if distributed.is_initialized() and _holds(folder, attachment):
            return
        replaced = check_destination(folder, overwrite)
        own_files = {entry.name for entry in folder.iterdir()} - set(replaced)
        # A name that is not in use, so the old family's tensors stay whole until the manifest is replaced.
        names = (f"weights-{number}" for number in count(1))
        subfolder = next(name for name in names if not (folder / name).exists())
        with staged(folder, MANIFEST_FILE, [*replaced, PLOT_FOLDER]) as staging:
            write_family(staging, attachment, Address(folder.absolute().name), card_in(folder), subfolder, own_files)


def write_family(
    folder: Path, attachment: Attachment, address: Address, old_card: bytes | None, subfolder: str, own_files: set[str]
) -> None:
    """Fill an empty folder, whose entries are then to go beside the user's `own_files` and `old_card`."""
    report = attachment.sized_report()
    manifest = _write_contents(folder, ShardWriter(folder, subfolder), attachment, report, own_files)
    write_card(folder, report, address, attachment, _needed_bytes(folder, manifest, report), old_card)


def update_report(folder: Path, scored: Manifest, change: Callable[[Report], Report], model: PreTrainedModel) -> None:
    """Add to a saved family's report and card, as they are by now. `scored` is the manifest that was measured."""
    with taking_turns(folder):
        manifest = Manifest.read(folder / MANIFEST_FILE)
        if manifest != scored:
            raise LadderError(f"The family in {folder} was replaced meanwhile, so these results were not added to it.")
        report = change(read_report(folder / REPORT_FILE))
        with staged(folder, REPORT_FILE, [PLOT_FOLDER]) as staging:
            write_json(staging / REPORT_FILE, report)
            address, needed = Address(folder.absolute().name), _needed_bytes(folder, manifest, report)
            write_card(staging, report, address, attached(model), needed, card_in(folder))


def _write_contents(
    folder: Path, write: ShardWriter, attachment: Attachment, report: Report, own_files: set[str]
) -> Manifest:
    family, tensors = attachment.family, real_tensors(attachment.model)
    write_anew(folder, attachment.model, attachment.tokenizer)
    write_json(folder / REPORT_FILE, report)
    write_json(folder / CONFIG_FILE, report["runs"][-1]["requested"])
    metadata = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    manifest = Manifest(
        shapes=dict(family.shapes),
        overrides=list(family.overrides),
        quantized=sorted(family.quantized),
        shared_values=family.shared_values,
        base=write("base", _base_tensors(tensors, family)),
        rungs=write_rungs(family, write, tensors),
        metadata=metadata,
        has_tokenizer=attachment.tokenizer is not None,
        original=_write_original(folder, write, attachment.original, own_files),
        checksums=write.checksums,
    )
    manifest.write(folder)
    return manifest


def _write_original(folder: Path, write: ShardWriter, original: Original | None, own_files: set[str]) -> OriginalFiles:
    if original is None:
        return OriginalFiles()
    if FOLDER in own_files:
        raise LadderError(f"A family keeps its base's files in a folder named {FOLDER}: move yours out of the way.")
    names = []
    for name, content in original.files().items():
        # A licence goes where people look for it.
        names.append(name if LICENCE_FILE.fullmatch(name) and name not in own_files else f"{FOLDER}/{name}")
        (folder / names[-1]).parent.mkdir(parents=True, exist_ok=True)
        (folder / names[-1]).write_bytes(content)
    # Copies, since a checkpoint's tensors may share memory.
    unloaded = original.unloaded()
    tensors = write("unloaded", ((name, tensor.clone()) for name, tensor in unloaded.items())) if unloaded else []
    return OriginalFiles(names, tensors, list(original.tensor_names))


def _needed_bytes(folder: Path, manifest: Manifest, report: Report) -> dict[RungName, int]:
    sizes = {name: (folder / name).stat().st_size for name in manifest.files}
    return manifest.needed_bytes(sizes, rungs_of(report))


def _holds(folder: Path, attachment: Attachment) -> bool:
    """Whether saving would give the very tensors, config, tokenizer and report that are there."""
    if not (folder / MANIFEST_FILE).is_file():
        return False
    there = Manifest.read(folder / MANIFEST_FILE)
    with tempfile.TemporaryDirectory() as name:
        ours = _write_contents(Path(name), ShardWriter(None, "weights"), attachment, attachment.sized_report(), set())
        if list(ours.checksums.values()) != list(there.checksums.values()) or ours.metadata != there.metadata:
            return False
        return all(Path(name, file).read_bytes() == (folder / file).read_bytes() for file in ours.metadata)


def _base_tensors(tensors: dict[str, Tensor], family: Family) -> Iterator[tuple[str, Tensor]]:
    """What is the same in every rung. A tied tensor is written once, under its first name."""
    seen = {tensors[name].data_ptr() for name in family.names}
    for name, tensor in tensors.items():
        if tensor.data_ptr() not in seen or tensor.numel() == 0:
            seen.add(tensor.data_ptr())
            yield name, tensor
