"""The rows to train on, and those that are held out to judge the result."""

import hashlib
import math
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..access.calibration import calibration_rows, calibration_size
from ..access.calibration.rows import is_id_table
from ..access.calibration.sources import open_source
from ..access.ranks import Ranks
from ..config import LadderPruningConfig
from ..errors import LadderError
from ..seeds import keyed_generator
from .arguments import LadderDistillationArguments

DEFAULT_UPDATES = 640
MAX_DEFAULT_EPOCHS = 5
_BATCH_TOKENS, _MAX_BATCH_ROWS = 2048, 8
_HELD_OUT_ROWS = 16
_HELD_OUT_SHARE = 1 / 8
#: Writing a row takes longer than training on it.
_GENERATED_ROWS = 512
_ROWS_FOR_EPOCHS = 100_000


class Rows(torch.utils.data.Dataset[dict[str, Tensor]]):
    def __init__(self, ids: Tensor) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {"input_ids": self.ids[index]}


@dataclass(frozen=True)
class Data:
    training: Rows
    judged: Rows
    #: False only if nothing depends on the judged rows, which are then the first training rows.
    is_held_out: bool
    provenance: dict[str, Any]


def batch_size(args: LadderDistillationArguments, length: int) -> int:
    return args.per_device_train_batch_size or min(_MAX_BATCH_ROWS, max(1, _BATCH_TOKENS // length))


def rows_per_update(args: LadderDistillationArguments, length: int) -> int:
    return batch_size(args, length) * args.gradient_accumulation_steps * args.world_size


def prepare_data(
    teacher: PreTrainedModel, tokenizer: Any, args: LadderDistillationArguments, train: Any, judged: Any, ranks: Ranks
) -> Data:
    def read(source: Any, count: int, seed: int) -> tuple[Tensor, dict[str, Any]]:
        config = LadderPruningConfig(num_samples=count, seq_len=args.seq_len, seed=seed, text_column=args.text_column)
        table = _ready_rows(source, args, count)
        found = calibration_rows(
            teacher, config, source if table is None else table, tokenizer, ranks, for_training=True
        )
        return found.rows, found.provenance

    train = args.data if train is None else train
    length = args.seq_len or calibration_size(teacher.config, args.device, LadderPruningConfig(), None)[1]
    splits = judged is None and args.keep_best
    rows, provenance = read(train, _wanted_rows(args, train, length) + splits * _HELD_OUT_ROWS, args.seed)
    documents = provenance.get("documents")
    if judged is not None:
        held_out, theirs = read(judged, 4 * _HELD_OUT_ROWS, args.seed + 1)
        taken_documents = set(theirs.get("documents", ()))
    elif splits:
        order = torch.randperm(len(rows), generator=keyed_generator(args.seed, "held out"))
        chosen = order[: min(_HELD_OUT_ROWS, math.ceil(len(rows) * _HELD_OUT_SHARE))]
        held_out, taken_documents = rows[chosen], {documents[index] for index in chosen} if documents else set()
    else:
        return Data(Rows(rows), Rows(rows[:_HELD_OUT_ROWS]), False, provenance)
    # A table may hold a row twice, and C4's windows overlap within a document.
    taken = {row.numpy().tobytes() for row in held_out}
    pairs = zip(rows, documents or [None] * len(rows), strict=True)
    rows = rows[[row.numpy().tobytes() not in taken and document not in taken_documents for row, document in pairs]]
    if not len(rows):
        raise LadderError("No row is left to train on once some are held out: give more data, or keep_best=False.")
    digest = hashlib.sha256(rows.numpy().tobytes() + held_out.numpy().tobytes()).hexdigest()
    provenance = {"source": provenance["source"], "num_samples": len(rows), "seq_len": rows.shape[1], "sha256": digest}
    return Data(Rows(rows), Rows(held_out), True, provenance)


def _wanted_rows(args: LadderDistillationArguments, source: Any, length: int) -> int:
    if args.num_samples is not None:
        return args.num_samples
    usable = (args.max_steps if args.max_steps > 0 else DEFAULT_UPDATES) * rows_per_update(args, length)
    if isinstance(source, str) and source == "self":
        return min(usable, _GENERATED_ROWS)
    # An epoch of one's own data is all of it. A source without an end is read as far as the default would go.
    has_end = not isinstance(source, str) and hasattr(source, "__len__")
    return max(usable, _ROWS_FOR_EPOCHS) if args.max_steps < 0 and args.num_train_epochs and has_end else usable


def _ready_rows(source: Any, args: LadderDistillationArguments, count: int) -> Tensor | None:
    """A data set of token ids, all of one length, is used as it is, as any Trainer would."""
    if isinstance(source, str) or is_id_table(source) or not hasattr(source, "__len__"):
        return None
    limit = count if args.num_samples is not None or len(source) > _ROWS_FOR_EPOCHS else len(source)
    rows: list[Tensor] = []
    for document in islice(open_source(source, args.text_column, args.seed if limit < len(source) else None), limit):
        if len(document) < 2 or not isinstance(document[0], int):
            return None
        if len(document) != (args.seq_len or len(rows[0] if rows else document)):
            return None
        rows.append(torch.tensor(document))
    return torch.stack(rows) if rows else None
