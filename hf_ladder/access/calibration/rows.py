"""Choosing the source and the size of the calibration set, and checking it against the model."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedModel

from ...config import LadderPruningConfig
from ...errors import LadderError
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


def calibration_rows(model: PreTrainedModel, config: LadderPruningConfig, data: Any, tokenizer: Any) -> Calibration:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    default_count, default_length = _DEFAULT_SIZES[model.device.type]
    count = config.num_samples or default_count
    length = config.seq_len or (min(default_length, context) if context > 0 else default_length)
    data = config.calibration if data is None else data
    if is_table := hasattr(data, "__array__") and hasattr(data, "dtype"):
        data = _as_id_table(data)
        length = data.shape[1]
    if 0 < context < length:
        raise LadderError(f"Calibration rows of {length} tokens exceed the model's context: use at most {context}.")

    provenance: dict[str, Any]
    if is_table:
        rows, provenance = data, {"source": "token ids"}
    elif isinstance(data, str) and data == "self":
        rows, provenance = generate_rows(model, tokenizer, count, length, config.seed), {"source": "self"}
    elif isinstance(data, str) and data == "c4":
        rows, provenance = sample_c4(tokenizer, count, length, config.seed)
    else:
        documents = open_source(data, config.text_column, config.seed)
        rows = sample_windows(documents, tokenizer, count, length, config.seed, exact=config.num_samples is not None)
        provenance = {"source": public_name(data) if isinstance(data, str | os.PathLike) else type(data).__name__}

    vocabulary = model.get_input_embeddings().weight.shape[0]
    if len(outside := rows[(rows < 0) | (rows >= vocabulary)]):
        raise LadderError(
            f"Calibration token id {outside[0]} is outside the model's vocabulary, 0 to {vocabulary - 1}. "
            "Is the tokenizer the model's own?"
        )
    digest = hashlib.sha256(rows.numpy().tobytes()).hexdigest()
    return Calibration(rows, provenance | {"num_samples": len(rows), "seq_len": rows.shape[1], "sha256": digest})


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


def _as_id_table(data: Any) -> Tensor:
    try:
        table = torch.as_tensor(data)
    except TypeError:
        raise LadderError("An array of calibration data must hold token ids. Pass text as a list.") from None
    if table.ndim != 2 or table.is_floating_point() or table.dtype == torch.bool:
        raise LadderError(
            f"Calibration token ids must be integers of shape (rows, tokens), got {table.dtype} {tuple(table.shape)}."
        )
    if len(table) < 1 or table.shape[1] < 2:
        raise LadderError(f"Calibration needs at least one row of two tokens, got shape {tuple(table.shape)}.")
    return table.to("cpu", torch.long, copy=True).contiguous()
