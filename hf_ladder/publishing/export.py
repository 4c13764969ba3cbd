"""Writing one rung as a checkpoint that needs no plugin: its base checkpoint, with other values."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import save_torch_state_dict
from transformers import CONFIG_NAME, GenerationConfig, PreTrainedModel

from hf_ladder.attachment import Attachment
from hf_ladder.errors import LadderError
from hf_ladder.family.manifest import MANIFEST_FILE
from hf_ladder.family.original import Original, is_carried
from hf_ladder.models.modes import swapped_generation_config
from hf_ladder.models.placement import with_offloaded_weights
from hf_ladder.models.tensor_names import NameMap
from hf_ladder.publishing.card import Address, write_card
from hf_ladder.publishing.card_file import BESIDE, CARD, MARK, card_in
from hf_ladder.publishing.metadata import write_anew, write_as_original
from hf_ladder.utils.atomic import LOCK_FILE, check_writable, is_vacant, staged, taking_turns

logger = logging.getLogger(__name__)

_WEIGHTS_FILE = re.compile(r"[^/]+\.safetensors(\.index\.json)?|pytorch_model.*\.bin(\.index\.json)?")


def is_of_checkpoint(name: str) -> bool:
    """Whether a file is one that a new export replaces: weights, config, tokenizer or licence."""
    return is_carried(name) or bool(_WEIGHTS_FILE.fullmatch(name))


def check_export_folder(folder: Path, overwrite: bool) -> list[str]:
    """Refuse a folder that is taken. Returns the entries that belong to the export to be replaced."""
    check_writable(folder)
    if is_vacant(folder):
        return []
    # The card is the only sign that a checkpoint is an export, and not the dense model.
    cards = [(folder / name).read_bytes() for name in (CARD, BESIDE) if (folder / name).is_file()]
    if (folder / MANIFEST_FILE).exists() or not any(MARK.encode() in card for card in cards):
        raise LadderError(f"{folder} exists and is not an empty folder, nor an earlier export: choose another.")
    if not overwrite:
        raise LadderError(f"{folder} already holds an export. To replace it, use --overwrite or overwrite=True.")
    return [entry.name for entry in folder.iterdir() if is_of_checkpoint(entry.name) and not _is_foreign(entry.name)]


def _is_foreign(name: str) -> bool:
    """Weights that an export never writes, such as an adapter's."""
    return name.endswith(".safetensors") and not name.startswith("model")


def export_rung(
    folder: Path,
    attachment: Attachment,
    address: Address | None = None,
    old_card: bytes | None = None,
    overwrite: bool = False,
) -> None:
    """Write the model as it stands. If its weights are no longer its rung's, it gets no card."""
    attachment.prepare_to_write()
    report, is_changed = attachment.sized_report([attachment.rung]), attachment.changed_tensor() is not None
    if is_changed:
        attachment.require_zeros()
    check_export_folder(folder, overwrite)
    model, tokenizer, original = attachment.model, attachment.tokenizer, attachment.original
    with taking_turns(folder):
        replaced = check_export_folder(folder, overwrite)
        if replaced and is_changed:
            raise LadderError(f"The weights are no longer a rung's, so the card in {folder} would be untrue of them.")
        with staged(folder, CONFIG_NAME, replaced) as staging:
            _write_weights(staging, model, original)
            if original is None:
                _warn_of_missing_base(report["model"]["origin"]["name"])
                write_anew(staging, model, tokenizer)
            else:
                write_as_original(staging, original.files(), model, tokenizer)
            if not is_changed:
                address = address or Address(folder.absolute().name)
                write_card(staging, report, address, attachment, None, old_card or card_in(folder))
    # Whoever still waits for the lock will find the folder taken.
    with suppress(OSError):
        (folder / LOCK_FILE).unlink()


def _write_weights(folder: Path, model: PreTrainedModel, original: Original | None) -> None:
    if original is None:
        with swapped_generation_config(model, GenerationConfig()), with_offloaded_weights(model):
            model.save_pretrained(folder)
        return
    tensors = original.unloaded() | dict(NameMap(model, original.tensor_names).checkpoint_tensors())
    seen = set()
    for name, tensor in tensors.items():
        # safetensors takes no two tensors that share memory, as tied weights and slices of fused experts do.
        if tensor.untyped_storage().data_ptr() in seen or tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensors[name] = tensor.to("cpu", copy=True)
        seen.add(tensor.untyped_storage().data_ptr())
    save_torch_state_dict(tensors, folder, metadata={"format": "pt"})


def _warn_of_missing_base(name: str) -> None:
    if name:
        logger.warning(
            "The family does not carry the files of its base, %s, and that is not on this machine. The export's "
            "config and tokenizer are written anew, so older versions of transformers may misread them. To avoid "
            "that, download the base or put it beside the family, and export again.",
            name,
        )
