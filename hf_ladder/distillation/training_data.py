"""The sequences to train on, those that validate the result, and the held-out text that says what a rung is worth."""

import hashlib
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import StackDataset
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.config import field_parts
from hf_ladder.data.given import ANSWERS_PER_PROMPT, GivenSequences, check_given, read_sequences, sequence_length
from hf_ladder.data.hub_datasets import choose_split
from hf_ladder.data.names import SourceKind, kind_of
from hf_ladder.data.sealed import key_of, read_sealed, write_sealed
from hf_ladder.data.self_written.author import HELD_OUT_TOKENS, Author, held_out_sequences
from hf_ladder.data.self_written.mixture import training_text
from hf_ladder.data.self_written.writer import CannotWrite
from hf_ladder.data.sequences import Kinds, Sequences, is_among, validation_order
from hf_ladder.data.sources import open_source
from hf_ladder.distillation.arguments import DEFAULT_UPDATES, LadderDistillationArguments
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import DataEntry
from hf_ladder.losses.scores import IGNORED
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.progress import counting_bar

logger = logging.getLogger(__name__)

#: The most sequences that validate, and their largest share. More would judge a rung better, but they are lost to
#: training, and each validation runs them all. Of text that is given only to validate, more is read.
_MOST_VALIDATING, _VALIDATING_SHARE, _MOST_OF_EVAL_DATASET = 16, 1 / 8, 64
#: The most that the teacher writes by default. More would gain more, but writing one costs as much as training on it.
_MOST_WRITTEN = 512
#: The most that an epoch reads, since they are held in memory.
_MOST_IN_AN_EPOCH = 100_000
_SEQUENCES_FILE = "sequences.sealed"


@dataclass(frozen=True)
class _Source:
    """A source that has been read, and that is to give at most `count` sequences, and `spare` more to validate on."""

    #: None if the teacher is to write them all.
    given: GivenSequences | None
    count: int
    spare: int
    seed: int

    @property
    def needs_teacher(self) -> bool:
        return self.given is None or self.given.to_answer > 0

    @property
    def documents(self) -> list[int]:
        """For C4, the number of each sequence's document."""
        return self.given.origin.get("documents", []) if self.given else []


class TrainingData:
    """A run's sequences. Making one reads and checks the user's data; `write` or `restore` adds the teacher's text.

    Until then `held_out` is None, and if the teacher has a part in `training` or `validation`, both are empty.
    """

    def __init__(
        self,
        teacher: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        args: LadderDistillationArguments,
        train: object,
        validation: object,
        ranks: Ranks,
    ) -> None:
        self._teacher, self._tokenizer, self._args, self._ranks = teacher, tokenizer, args, ranks
        self._text_length = args.seq_len or sequence_length(teacher.config, args.device, None, None)
        #: False only if nothing depends on the validation sequences, which are then the first training sequences.
        self.validates_apart = validation is not None or args.keep_best
        train = args.data if train is None else train
        spare = _MOST_VALIDATING if validation is None and args.keep_best else 0
        self._sources = [self._read(train, _wanted_count(args, train, self._text_length), spare, args.seed)]
        if validation is not None:
            self._sources.append(self._read(validation, _MOST_OF_EVAL_DATASET, 0, args.seed + 1))
        given = self._sources[0].given
        self.source = given.origin["source"] if given else "self"
        #: The tokens in a training sequence. A table of token ids has its own number.
        self.length = given.sequences.ids.shape[1] if given else self._text_length
        self.training = self.validation = Sequences.empty(self.length)
        #: The teacher's own text of each kind, which measures what a rung is worth.
        self.held_out: Kinds | None = None
        self._needs_teacher = any(source.needs_teacher for source in self._sources)
        if not self._needs_teacher:
            self._split()

    @property
    def identity(self) -> str:
        """A digest of what the user gave and asked for. What the teacher writes may differ on other hardware."""
        sources = [(each.given and each.given.digest, each.needs_teacher and each.count) for each in self._sources]
        return hashlib.sha256(repr([sources, self.length]).encode()).hexdigest()

    @property
    def entry(self) -> DataEntry:
        """What the report says of the data."""
        digest = hashlib.sha256(self.training.ids.numpy().tobytes() + self.validation.ids.numpy().tobytes()).hexdigest()
        return {"source": self.source, "num_samples": len(self.training), "seq_len": self.length, "sha256": digest}

    @torch.no_grad()
    def write(self) -> None:
        """Have the teacher write its part of the sequences, and the held-out text."""
        if self._needs_teacher:
            self._split()
        try:
            with self._bar(HELD_OUT_TOKENS) as on_tokens:
                self.held_out = held_out_sequences(self._teacher, self._tokenizer, self._ranks, on_tokens)
        except CannotWrite as error:
            logger.warning("%s The rungs get no held-out KL.", error)
            self.held_out = {}

    def save(self, folder: Path) -> None:
        """Keep all that `write` made, so that a run that resumes has the same text at no cost."""
        written = {"training": self.training, "validation": self.validation} if self._needs_teacher else {}
        write_sealed(folder / _SEQUENCES_FILE, written | (self.held_out or {}), self._key)

    def restore(self, folder: Path) -> None:
        self.held_out = read_sealed(folder / _SEQUENCES_FILE, self._key)
        if self._needs_teacher:
            self.training, self.validation = self.held_out.pop("training"), self.held_out.pop("validation")

    @property
    def _key(self) -> bytes:
        return b"".join(key_of(source.given) for source in self._sources)

    def _read(self, source: object, count: int, spare: int, seed: int) -> _Source:
        args = self._args
        table = _as_table(choose_split(source, "train"), args, count + spare)
        source = source if table is None else table
        sequence_length(self._teacher.config, args.device, args.seq_len, source)  # refuses more than the context holds
        if kind_of(source) is SourceKind.SELF:
            return _Source(None, count, spare, seed)
        fields = args.text_column, field_parts(args.read_as)
        given = read_sequences(
            source, self._tokenizer, count + spare, self._text_length, seed, *fields, for_training=True
        )
        check_given(self._teacher, given)
        self._ranks.require_same(given.digest, "their data")
        return _Source(given, count, spare, seed)

    def _split(self) -> None:
        """Set `training` and `validation`, so that they share no sequence and no document of C4."""
        own, *others = self._sources
        training, chosen = self._sequences_of(own)
        validation, documents = training[:_MOST_VALIDATING], set()
        if others:
            validation, documents = self._sequences_of(others[0])[0], set(others[0].documents)
        elif own.spare:
            validation = training[chosen]
            documents = {own.documents[index] for index in chosen} if own.documents else set()
        if self.validates_apart:
            is_taken = is_among(training.ids, validation.ids)
            if own.documents:
                is_taken |= torch.tensor([document in documents for document in own.documents])
            if not len(training := training[~is_taken]):
                raise LadderError(
                    "No sequence is left to train on once some are held out: give more data, or keep_best=False."
                )
        if self._args.train_on_prompts:
            training, validation = Sequences.plain(training.ids), Sequences.plain(validation.ids)
        if training.is_prompt[:, 1:].all() or validation.is_prompt[:, 1:].all():
            raise LadderError(f"No answer begins within a sequence of {self._text_length} tokens: raise seq_len.")
        self.training, self.validation = training, validation

    def _sequences_of(self, source: _Source) -> tuple[Sequences, Tensor]:
        """A source's sequences, and the numbers of those that may validate. No other is made from those."""
        given, count, spare, seed = source.given, source.count, source.spare, source.seed
        if given is not None and given.to_answer:
            return self._with_answers(given, count, spare, seed)
        if given is not None:
            return given.sequences, validation_order(len(given.sequences), self._args.seed)[
                : _validating_count(len(given.sequences), spare)
            ]
        count += spare
        order, spare = validation_order(count, self._args.seed), _validating_count(count, spare)
        with self._writing(count, seed) as author:
            if self._args.varied_text:
                return training_text(author, count, self._text_length, order, spare)
            return author.from_start_token(count, self._text_length), order[:spare]

    def _with_answers(self, given: GivenSequences, count: int, spare: int, seed: int) -> tuple[Sequences, Tensor]:
        """As `_sequences_of`, for data with prompts: its whole sequences, and then the answered ones."""
        whole, prompts = len(given.sequences), given.prompts
        # A lone sequence or prompt is trained on. If both kinds can validate, each has half the room.
        spare_prompts = spare // 2 if whole > 1 else spare
        apart = _validating_count(len(prompts), spare_prompts) if len(prompts) > 1 else 0
        chosen = validation_order(whole, self._args.seed)[: _validating_count(whole, spare - apart) if whole > 1 else 0]
        others = prompts[apart:]
        room = max(1, count - whole + len(chosen))
        count = min(self._args.num_samples or max(_MOST_WRITTEN, len(others)), room, ANSWERS_PER_PROMPT * len(others))
        with self._writing(apart + count, seed) as author:
            parts = [author.answers(prompts[:apart], apart, self._text_length, "judged")] if apart else []
            sequences = Sequences.join([given.sequences, *parts, author.answers(others, count, self._text_length)])
        validation = torch.cat([chosen, whole + torch.arange(apart)])
        return sequences, validation if len(validation) else validation_order(len(sequences), self._args.seed)[:1]

    @contextmanager
    def _writing(self, count: int, seed: int) -> Iterator[Author]:
        try:
            with self._bar(count * self._text_length) as on_tokens:
                yield Author(self._teacher, self._tokenizer, seed, "distillation", self._ranks, on_tokens)
        except CannotWrite as error:
            raise LadderError(f"{error} Give it text, or chats with their answers, instead.") from error

    def _bar(self, tokens: int) -> AbstractContextManager[Callable[[float], None]]:
        return counting_bar("Writing text", tokens, not self._args.disable_tqdm and self._ranks.is_first)


def as_dataset(sequences: Sequences) -> StackDataset[Any]:
    """The sequences as Trainer takes them. Any prompts are marked in `labels`."""
    columns: dict[str, Any] = {"input_ids": sequences.ids}
    if sequences.is_prompt.any():
        columns["labels"] = sequences.ids.masked_fill(sequences.is_prompt, IGNORED)
    return StackDataset(**columns)


def _validating_count(count: int, most: int) -> int:
    return min(most, math.ceil(count * _VALIDATING_SHARE))


def _wanted_count(args: LadderDistillationArguments, source: object, length: int) -> int:
    """The most training sequences to take from a source."""
    if args.num_samples is not None:
        return args.num_samples
    usable = (args.max_steps if args.max_steps > 0 else DEFAULT_UPDATES) * args.sequences_per_update(length)
    if kind_of(source) is SourceKind.SELF:
        return min(usable, _MOST_WRITTEN)
    # An epoch of one's own data is all of it. A source without an end is read as far as the default would go.
    has_end = not isinstance(source, str) and hasattr(choose_split(source, "train"), "__len__")
    return max(usable, _MOST_IN_AN_EPOCH) if args.max_steps < 0 and args.num_train_epochs and has_end else usable


def _as_table(source: object, args: LadderDistillationArguments, count: int) -> Tensor | None:
    """A data set's token ids as one table, if all have one length. They are then used as they are, as by Trainer."""
    if kind_of(source) is not SourceKind.RECORDS or not hasattr(source, "__len__"):
        return None
    limit = count if args.num_samples is not None or len(source) > _MOST_IN_AN_EPOCH else len(source)
    seed = args.seed if limit < len(source) else None
    table: list[Tensor] = []
    for document in islice(open_source(source, args.text_column, seed, read_as=field_parts(args.read_as)), limit):
        if not isinstance(document, list) or len(document) < 2:
            return None
        if len(document) != (args.seq_len or len(table[0] if table else document)):
            return None
        table.append(torch.tensor(document))
    return torch.stack(table) if table else None
