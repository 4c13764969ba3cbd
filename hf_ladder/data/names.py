"""What a user's `data` argument means. Pruning, distillation and evaluation all go by this."""

import os
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_ladder.data.files import COMPRESSIONS, SUFFIXES
from hf_ladder.data.hub_datasets import NAMED_CORPORA
from hf_ladder.errors import LadderError
from hf_ladder.utils.hub_source import is_local_path, public_name

#: A name or a path, a table of token ids, or records: a list, a data set, or a tokenizer's output.
DataSource = str | os.PathLike[str] | Tensor | Iterable[object]


class SourceKind(Enum):
    TOKEN_IDS = auto()
    RECORDS = auto()
    #: "self": the model writes the sequences.
    SELF = auto()
    NAMED_CORPUS = auto()
    PATH = auto()
    HUB = auto()


def kind_of(data: object) -> SourceKind:
    """The kind of a source. A name such as "c4" keeps its meaning even beside a file or folder that is so named."""
    if not isinstance(data, str | os.PathLike):
        is_array = hasattr(data, "__array__") and hasattr(data, "dtype")
        return SourceKind.TOKEN_IDS if is_array else SourceKind.RECORDS
    if data == "self":
        return SourceKind.SELF
    if data in NAMED_CORPORA:
        return SourceKind.NAMED_CORPUS
    if is_local_path(data) or Path(data).suffix.lower() in (*COMPRESSIONS, *SUFFIXES):
        return SourceKind.PATH
    return SourceKind.HUB


def source_label(data: object) -> str:
    """What a report may say of a source."""
    if isinstance(data, str | os.PathLike):
        return public_name(data)
    return "token ids" if kind_of(data) is SourceKind.TOKEN_IDS else type(data).__name__


def require_present(data: Any) -> None:
    if kind_of(data) is SourceKind.PATH and not Path(data).expanduser().exists():
        raise LadderError(f"The file {data} does not exist.")


def as_id_table(data: object) -> Tensor:
    try:
        table = torch.as_tensor(data)
    except TypeError:
        raise LadderError("An array of data must hold token ids. Pass text as a list.") from None
    if table.ndim != 2 or table.is_floating_point() or table.dtype == torch.bool:
        raise LadderError(
            f"Token ids must be integers of shape (sequences, tokens), got {table.dtype} {tuple(table.shape)}."
        )
    if len(table) < 1 or table.shape[1] < 2:
        raise LadderError(f"The data needs at least one sequence of two tokens, got shape {tuple(table.shape)}.")
    return table.to("cpu", torch.long, copy=True).contiguous()
