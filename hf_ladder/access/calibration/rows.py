"""Choosing the source and the size of the calibration set, and checking it against the model."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from ...config import LadderPruningConfig
from ...errors import LadderError
from ..layout import context_length
from ..placement import head_device
from ..ranks import ALONE, Ranks
from .c4 import sample_c4
from .generated import generate_rows
from .sources import open_source
from .windows import sample_windows

logger = logging.getLogger(__name__)

_DEFAULT_SIZES = {"cpu": (32, 256), "cuda": (128, 1024)}


@dataclass(frozen=True)
class Calibration:
    #: Token ids, (rows, tokens), with no padding.
    rows: Tensor
    #: Where they came from, for the report. It holds no text and no local path.
    provenance: dict[str, Any]


def calibration_size(
    model_config: PreTrainedConfig, device: torch.device, config: LadderPruningConfig, data: Any
) -> tuple[int, int]:
    """The rows that are wanted, and their length."""
    context = context_length(model_config)
    count, length = _DEFAULT_SIZES[device.type]
    count, length = config.num_samples or count, config.seq_len or min(length, context or length)
    if is_id_table(data):
        count, length = as_id_table(data).shape
    if context and context < length:
        raise LadderError(f"Rows of {length} tokens exceed the model's context: use at most {context}.")
    return count, length


def is_id_table(data: Any) -> bool:
    return hasattr(data, "__array__") and hasattr(data, "dtype")


def calibration_rows(
    model: PreTrainedModel,
    config: LadderPruningConfig,
    data: Any,
    tokenizer: Any,
    ranks: Ranks = ALONE,
    for_training: bool = False,
) -> Calibration:
    """With `for_training`, `num_samples` is the most that is wanted."""
    data = config.calibration if data is None else data
    count, length = calibration_size(model.config, head_device(model), config, data)
    provenance: dict[str, Any]
    if is_id_table(data):
        rows, provenance = as_id_table(data), {"source": "token ids"}
    elif isinstance(data, str) and data == "self":
        rows, provenance = generate_rows(model, tokenizer, count, length, config.seed, ranks), {"source": "self"}
    elif isinstance(data, str) and data == "c4":
        rows, provenance = sample_c4(tokenizer, count, length, config.seed, not for_training)
    else:
        documents = open_source(data, config.text_column, config.seed)
        exact = config.num_samples is not None and not for_training
        rows, provenance = (
            sample_windows(documents, tokenizer, count, length, config.seed, exact),
            {"source": label(data)},
        )
        if len(rows) < count and not for_training:
            logger.warning("The calibration data fills only %d of %d rows; more would prune better.", len(rows), count)
    check_vocabulary(model, rows)
    digest = hashlib.sha256(rows.numpy().tobytes()).hexdigest()
    ranks.require_same(digest, "their data")
    return Calibration(rows, provenance | {"num_samples": len(rows), "seq_len": rows.shape[1], "sha256": digest})


def label(data: Any) -> str:
    """What a report may say of a source."""
    return public_name(data) if isinstance(data, str | os.PathLike) else type(data).__name__


def check_vocabulary(model: PreTrainedModel, rows: Tensor) -> None:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if len(outside := rows[(rows < 0) | (rows >= vocabulary)]):
        raise LadderError(
            f"Token id {outside[0]} is outside the model's vocabulary, 0 to {vocabulary - 1}. "
            "Is the tokenizer the model's own?"
        )


def find_tokenizer(name: str, **options: Any) -> Any:
    """The tokenizer saved under a model's name, or None."""
    if not name:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **{"trust_remote_code": False} | options)
    except (OSError, ValueError, TypeError, ImportError) as error:
        logger.warning("No tokenizer loads from %s, so the family will have none: %s", name, error)
        return None
    # With no tokenizer files, transformers builds one that knows only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


def public_name(source: str | os.PathLike[str]) -> str:
    """A Hub id as it is, and a local path without its folders."""
    path = Path(source)
    return path.resolve().name if source and (path.exists() or path.is_absolute()) else str(source)


def as_id_table(data: Any) -> Tensor:
    try:
        table = torch.as_tensor(data)
    except TypeError:
        raise LadderError("An array of data must hold token ids. Pass text as a list.") from None
    if table.ndim != 2 or table.is_floating_point() or table.dtype == torch.bool:
        raise LadderError(
            f"Token ids must be integers of shape (rows, tokens), got {table.dtype} {tuple(table.shape)}."
        )
    if len(table) < 1 or table.shape[1] < 2:
        raise LadderError(f"The data needs at least one row of two tokens, got shape {tuple(table.shape)}.")
    return table.to("cpu", torch.long, copy=True).contiguous()
