"""Writing one rung as a checkpoint that needs no plugin."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_NAME, GenerationConfig, PreTrainedModel

from ..access.borrowing import swapped_generation_config
from ..access.placement import materialised
from ..errors import LadderError
from ..family.report import Report, restricted
from ..family.staging import check_writable, is_vacant, staged
from .card import Address, write_card
from .saving import write_generation_config


def check_export_folder(folder: Path) -> None:
    check_writable(folder)
    if not is_vacant(folder):
        raise LadderError(f"{folder} exists and is not an empty folder: choose another.")


def save_plain(
    folder: Path,
    model: PreTrainedModel,
    tokenizer: Any,
    report: Report | None,
    sparsity: float,
    address: Address | None = None,
) -> None:
    """With no `report`, the weights are no longer a rung's, and there is no card."""
    check_export_folder(folder)
    with staged(folder, CONFIG_NAME) as staging:
        with swapped_generation_config(model, GenerationConfig()), materialised(model):
            model.save_pretrained(staging)
        write_generation_config(model.generation_config, staging)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        if report is not None:
            address = address or Address(folder.absolute().name)
            write_card(staging, restricted(report, [sparsity]), address, model, tokenizer, None)
