"""Writing one rung as a checkpoint that needs no plugin: its base checkpoint, with other values."""

import logging
from contextlib import suppress
from pathlib import Path

from huggingface_hub import save_torch_state_dict
from transformers import CONFIG_NAME, GenerationConfig, PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.family.original import Original
from hf_ladder.family.report import restricted
from hf_ladder.models.modes import swapped_generation_config
from hf_ladder.models.placement import materialised
from hf_ladder.models.tensor_names import NameMap
from hf_ladder.publishing.card import Address, write_card
from hf_ladder.publishing.metadata import write_anew, write_as_original
from hf_ladder.publishing.save import Contents
from hf_ladder.utils.atomic import LOCK_FILE, check_writable, is_vacant, staged, taking_turns

logger = logging.getLogger(__name__)


def check_export_folder(folder: Path) -> None:
    check_writable(folder)
    if not is_vacant(folder):
        raise LadderError(f"{folder} exists and is not an empty folder: choose another.")


def save_plain(
    folder: Path,
    contents: Contents,
    sparsity: float | None,
    address: Address | None = None,
    old_card: bytes | None = None,
) -> None:
    """With no `sparsity`, the weights are no longer a rung's, and there is no card."""
    check_export_folder(folder)
    model, tokenizer, original = contents.model, contents.tokenizer, contents.original
    with taking_turns(folder):
        check_export_folder(folder)
        with staged(folder, CONFIG_NAME) as staging:
            _write_weights(staging, model, original)
            if original is None:
                _warn_of_missing_base(contents.report["model"]["origin"]["name"])
                write_anew(staging, model, tokenizer)
            else:
                write_as_original(staging, original.files(), model, tokenizer)
            if sparsity is not None:
                report = restricted(contents.report, [sparsity])
                write_card(
                    staging, report, address or Address(folder.absolute().name), model, tokenizer, None, old_card
                )
    # Whoever still waits for the lock will find the folder taken.
    with suppress(OSError):
        (folder / LOCK_FILE).unlink()


def _write_weights(folder: Path, model: PreTrainedModel, original: Original | None) -> None:
    if original is None:
        with swapped_generation_config(model, GenerationConfig()), materialised(model):
            model.save_pretrained(folder)
        return
    tensors = original.unloaded() | NameMap(model, original.tensor_names).checkpoint_tensors()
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
