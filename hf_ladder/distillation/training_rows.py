"""The rows to train on, and those that are held out to validate the result."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.config import field_parts
from hf_ladder.data.given import ANSWERS_PER_PROMPT, GivenRows, check_given, read_rows, row_length
from hf_ladder.data.hub_datasets import choose_split
from hf_ladder.data.names import SourceKind, kind_of
from hf_ladder.data.rows import Kinds, Rows
from hf_ladder.data.sealed import key_of, read_sealed, write_sealed
from hf_ladder.data.self_written.author import HELD_OUT_TOKENS, Author, held_out_rows
from hf_ladder.data.self_written.mixture import training_text
from hf_ladder.data.self_written.writer import CannotWrite
from hf_ladder.data.sources import open_source
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.distillation.checkpoints import CHECKPOINT_FOLDER
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import DataEntry, DataOrigin
from hf_ladder.losses.scores import IGNORED
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.progress import counting_bar
from hf_ladder.utils.seeds import keyed_generator

logger = logging.getLogger(__name__)

#: As many as the paper's recipe makes.
DEFAULT_UPDATES = 640
#: With more passes over a small set, a rung fits its rows and not the teacher.
MAX_DEFAULT_EPOCHS = 5
#: Over what the teacher wrote. A longer run can have new rows instead, with `num_samples`.
MAX_WRITTEN_EPOCHS = 2
#: A larger batch has less noise, but takes more memory, and leaves fewer updates for the same time.
_BATCH_TOKENS, _MAX_BATCH_ROWS = 2048, 8
#: Validation rows are lost to training, and each validation runs them all.
_HELD_OUT_ROWS = 16
_HELD_OUT_SHARE = 1 / 8
#: Writing a row takes about as long as training on it.
_GENERATED_ROWS = 512
#: The most rows that an epoch reads. They are held in memory.
_ROWS_FOR_EPOCHS = 100_000
_ROWS_FILE = f"{CHECKPOINT_FOLDER}/rows.sealed"


class RowsDataset(torch.utils.data.Dataset[dict[str, Tensor]]):
    def __init__(self, rows: Rows) -> None:
        self._rows, self.ids = rows, rows.ids
        self._has_prompts = bool(rows.is_prompt.any())

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = self._rows[index]
        labels = {"labels": row.ids.masked_fill(row.is_prompt, IGNORED)} if self._has_prompts else {}
        return {"input_ids": row.ids} | labels


@dataclass(frozen=True)
class TrainingRows:
    training: Rows
    validation: Rows
    #: The teacher's own text of each kind, which measures what a rung is worth.
    kinds: Kinds
    #: False only if nothing depends on the validation rows, which are then the first training rows.
    is_held_out: bool
    source: str
    #: Of the user's rows or prompts. What the teacher writes may differ on other hardware, and is not part of it.
    identity: str
    is_written: bool
    #: Opens the rows in a checkpoint.
    key: bytes = field(repr=False)

    @property
    def entry(self) -> DataEntry:
        digest = hashlib.sha256(self.training.ids.numpy().tobytes() + self.validation.ids.numpy().tobytes()).hexdigest()
        count, length = self.training.ids.shape
        return {"source": self.source, "num_samples": count, "seq_len": length, "sha256": digest}

    def save(self, checkpoint: Path) -> None:
        if self.is_written:
            write_sealed(checkpoint / _ROWS_FILE, {"training": self.training, "validation": self.validation}, self.key)

    def restored(self, checkpoint: str) -> "TrainingRows":
        """With the written rows that the interrupted run had."""
        if not self.is_written:
            return self
        saved = read_sealed(Path(checkpoint, _ROWS_FILE), self.key)
        return replace(self, training=saved["training"], validation=saved["validation"])


def batch_size(args: LadderDistillationArguments, length: int) -> int:
    return args.per_device_train_batch_size or min(_MAX_BATCH_ROWS, max(1, _BATCH_TOKENS // length))


def rows_per_update(args: LadderDistillationArguments, length: int) -> int:
    return batch_size(args, length) * args.gradient_accumulation_steps * args.world_size


def prepare_data(
    teacher: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    args: LadderDistillationArguments,
    train: object,
    validation: object,
    ranks: Ranks,
) -> TrainingRows:
    reader = _Reader(teacher, tokenizer, args, ranks)
    train = args.data if train is None else train
    splits = validation is None and args.keep_best
    # The text that validates is read first, so that a mistake in it shows before the teacher writes anything.
    theirs = None if validation is None else reader.read(validation, 4 * _HELD_OUT_ROWS, 0, args.seed + 1)
    found = reader.read(train, _wanted_rows(args, train, reader.length), _HELD_OUT_ROWS if splits else 0, args.seed)
    rows, documents = found.rows, found.origin.get("documents")
    held_out, is_held_out = rows[:_HELD_OUT_ROWS], theirs is not None or splits
    if theirs is not None:
        held_out = theirs.rows
        rows = _without(rows, documents, held_out, set(theirs.origin.get("documents", ())))
    elif splits:
        chosen = found.validation
        held_out = rows[chosen]
        rows = _without(rows, documents, held_out, {documents[index] for index in chosen} if documents else set())
    if args.train_on_prompts:
        rows, held_out = Rows.plain(rows.ids), Rows.plain(held_out.ids)
    if rows.is_prompt[:, 1:].all() or held_out.is_prompt[:, 1:].all():
        raise LadderError(f"No answer begins within a row of {reader.length} tokens: raise seq_len.")
    kinds = reader.held_out_kinds()
    source = found.origin["source"]
    return TrainingRows(rows, held_out, kinds, is_held_out, source, reader.identity, reader.has_written, reader.key)


def _held_out_count(count: int, most: int) -> int:
    return min(most, math.ceil(count * _HELD_OUT_SHARE))


def _without(rows: Rows, documents: list[int] | None, held_out: Rows, their_documents: set[int]) -> Rows:
    """A table may hold a row twice, and C4's windows overlap within a document."""
    taken = {row.numpy().tobytes() for row in held_out.ids}
    pairs = zip(rows.ids, documents or [-1] * len(rows), strict=True)
    rows = rows[[row.numpy().tobytes() not in taken and document not in their_documents for row, document in pairs]]
    if not len(rows):
        raise LadderError("No row is left to train on once some are held out: give more data, or keep_best=False.")
    return rows


@dataclass(frozen=True)
class _Found:
    rows: Rows
    origin: DataOrigin
    #: The numbers of the rows that may validate. No other row is made from them, or has their prompts.
    validation: Tensor


class _Reader:
    """Reads a source's rows, or has the teacher write them."""

    def __init__(
        self,
        teacher: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        args: LadderDistillationArguments,
        ranks: Ranks,
    ) -> None:
        self._teacher = teacher
        self._tokenizer = tokenizer
        self._args = args
        self._ranks = ranks
        self.length = args.seq_len or self._checked_length(None)
        self.has_written = False
        self.key = b""
        self._given = hashlib.sha256()

    @property
    def identity(self) -> str:
        return self._given.hexdigest()

    def read(self, source: object, count: int, spare: int, seed: int) -> _Found:
        """At most `count` rows, and `spare` more to validate on."""
        if kind_of(source) is SourceKind.SELF:
            self._checked_length(source)
            return self._write_text(count + spare, spare, seed)
        table = _ready_rows(choose_split(source, "train"), self._args, count + spare)
        source = source if table is None else table
        self._checked_length(source)
        fields = self._args.text_column, field_parts(self._args.read_as)
        found = read_rows(source, self._tokenizer, count + spare, self.length, seed, *fields, for_training=True)
        check_given(self._teacher, found)
        self._ranks.require_same(found.digest, "their data")
        self._given.update(found.digest.encode())
        self.key += key_of(found)
        if found.to_answer:
            return self._answer(found, count, spare, seed)
        return _Found(found.rows, found.origin, self._order(len(found.rows))[: _held_out_count(len(found.rows), spare)])

    def held_out_kinds(self) -> Kinds:
        try:
            with self._bar(HELD_OUT_TOKENS) as on_tokens:
                return held_out_rows(self._teacher, self._tokenizer, self._ranks, on_tokens)
        except CannotWrite as error:
            logger.warning("%s The rungs get no held-out KL.", error)
            return {}

    def _checked_length(self, source: object) -> int:
        return row_length(self._teacher.config, self._args.device, self._args.seq_len, source)

    def _order(self, count: int) -> Tensor:
        """The order in which rows are chosen to validate."""
        return torch.randperm(count, generator=keyed_generator(self._args.seed, "held out"))

    def _write_text(self, count: int, spare: int, seed: int) -> _Found:
        order, spare = self._order(count), _held_out_count(count, spare)
        with self._writing(count, seed) as author:
            if self._args.varied_text:
                rows, validation = training_text(author, count, self.length, order, spare)
            else:
                rows, validation = author.from_start_token(count, self.length), order[:spare]
        return _Found(rows, {"source": "self"}, validation)

    def _answer(self, given: GivenRows, count: int, spare: int, seed: int) -> _Found:
        """The whole rows, and then the answered ones. Those that validate have prompts that no other row repeats."""
        whole, prompts = len(given.rows), given.prompts
        # One row or one prompt is trained on, and is not set apart. If both kinds can validate, each has half the room.
        spare_prompts = spare // 2 if whole > 1 else spare
        apart = _held_out_count(len(prompts), spare_prompts) if len(prompts) > 1 else 0
        chosen = self._order(whole)[: _held_out_count(whole, spare - apart) if whole > 1 else 0]
        others = prompts[apart:]
        room = max(1, count - whole + len(chosen))
        count = min(self._args.num_samples or max(_GENERATED_ROWS, len(others)), room, ANSWERS_PER_PROMPT * len(others))
        with self._writing(apart + count, seed) as author:
            parts = [author.answers(prompts[:apart], apart, self.length, "judged")] if apart else []
            rows = Rows.join([given.rows, *parts, author.answers(others, count, self.length)])
        validation = torch.cat([chosen, whole + torch.arange(apart)])
        return _Found(rows, given.origin, validation if len(validation) else self._order(len(rows))[:1])

    @contextmanager
    def _writing(self, count: int, seed: int) -> Iterator[Author]:
        self.has_written = True
        self._given.update(f"{count} × {self.length}".encode())
        try:
            with self._bar(count * self.length) as on_tokens:
                yield Author(self._teacher, self._tokenizer, seed, "distillation", self._ranks, on_tokens)
        except CannotWrite as error:
            raise LadderError(f"{error} Give it text, or chats with their answers, instead.") from error

    def _bar(self, tokens: int) -> AbstractContextManager[Callable[[float], None]]:
        return counting_bar("Writing text", tokens, not self._args.disable_tqdm and self._ranks.is_first)


def _wanted_rows(args: LadderDistillationArguments, source: object, length: int) -> int:
    if args.num_samples is not None:
        return args.num_samples
    usable = (args.max_steps if args.max_steps > 0 else DEFAULT_UPDATES) * rows_per_update(args, length)
    if kind_of(source) is SourceKind.SELF:
        return min(usable, _GENERATED_ROWS)
    # An epoch of one's own data is all of it. A source without an end is read as far as the default would go.
    has_end = not isinstance(source, str) and hasattr(choose_split(source, "train"), "__len__")
    return max(usable, _ROWS_FOR_EPOCHS) if args.max_steps < 0 and args.num_train_epochs and has_end else usable


def _ready_rows(source: object, args: LadderDistillationArguments, count: int) -> Tensor | None:
    """A data set of token ids, all of one length, is used as it is, as any Trainer would."""
    if kind_of(source) is not SourceKind.RECORDS or not hasattr(source, "__len__"):
        return None
    limit = count if args.num_samples is not None or len(source) > _ROWS_FOR_EPOCHS else len(source)
    seed = args.seed if limit < len(source) else None
    rows: list[Tensor] = []
    for document in islice(open_source(source, args.text_column, seed, read_as=field_parts(args.read_as)), limit):
        if not isinstance(document, list) or len(document) < 2:
            return None
        if len(document) != (args.seq_len or len(rows[0] if rows else document)):
            return None
        rows.append(torch.tensor(document))
    return torch.stack(rows) if rows else None
