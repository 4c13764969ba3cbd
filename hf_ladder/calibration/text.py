"""All the sequences of a run: the calibration set, those that the model adds, and those that are held out."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.given import GivenSequences, check_given, read_sequences, sequence_length
from hf_ladder.data.names import SourceKind, as_id_table, kind_of
from hf_ladder.data.self_written.author import Author, held_out_sequences
from hf_ladder.data.self_written.mixture import added_sequences, default_added_count, own_text
from hf_ladder.data.self_written.writer import CannotWrite
from hf_ladder.data.sequences import Kinds, Sequences, validation_order
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import DataEntry, DataOrigin
from hf_ladder.models.placement import head_device
from hf_ladder.utils.distributed import ALONE, Ranks

logger = logging.getLogger(__name__)

#: The sequences of a calibration set. More give better statistics, in proportionally more time.
DEFAULT_COUNT = {"cpu": 32, "cuda": 128}
#: Where the model would fill a small set up anyway, the user's own text should be most of it.
LEAST_COUNT_WITH_ADDED = 96
#: Sequences that validate a repair are lost to it, and a few are enough.
_VALIDATION_SHARE, _MOST_VALIDATION_TOKENS = 1 / 8, 2048
#: Fast search reports the calibration loss of a sample of this size, as the held-out KL says more.
SCORED_TOKENS = 2048

_GIVEN = "given"
_GROUPS = "main", "added", "held_out"


@dataclass(frozen=True)
class RunText:
    #: The calibration set: the user's sequences, or what the model wrote in their place.
    main: Kinds
    #: What the model wrote so that no kind of text is forgotten.
    added: Kinds
    #: Nothing is fitted to these. They measure what a rung is worth.
    held_out: Kinds
    origin: DataOrigin

    @property
    def calibration(self) -> Sequences:
        return Sequences.join(list(self.main.values()))

    @property
    def fitted(self) -> Tensor:
        """The token ids of the calibration set, and then of the added sequences."""
        return Sequences.join([*self.main.values(), *self.added.values()]).ids

    @property
    def entry(self) -> DataEntry:
        """What the report says of the text."""
        sequences = self.calibration
        return {
            **self.origin,
            "num_samples": len(sequences),
            "seq_len": sequences.ids.shape[1],
            "sha256": sequences.digest,
            "kinds": {kind: len(each) for kind, each in (self.main | self.added).items()},
        }

    def flattened(self) -> Kinds:
        """Put the three groups into one mapping, for a checkpoint."""
        return {f"{group}: {kind}": each for group in _GROUPS for kind, each in getattr(self, group).items()}

    @classmethod
    def unflattened(cls, flat: Kinds, origin: DataOrigin) -> "RunText":
        groups: dict[str, Kinds] = {group: {} for group in _GROUPS}
        for name, sequences in flat.items():
            group, kind = name.split(": ", 1)
            groups[group][kind] = sequences
        return cls(**groups, origin=origin)


def calibration_size(
    model: PreTrainedModel, device: torch.device, config: LadderPruningConfig, data: object
) -> tuple[int, int]:
    """Choose how many sequences the calibration set should have, and their length."""
    length = sequence_length(model.config, device, config.seq_len, data)
    if kind_of(data) is SourceKind.TOKEN_IDS:
        return len(as_id_table(data)), length
    count = DEFAULT_COUNT["cuda" if device.type == "cuda" else "cpu"]
    if config.covers_all_text and config.seeded_rows is None:
        count = max(count, LEAST_COUNT_WITH_ADDED)
    return config.num_samples or count, length


def added_count(config: LadderPruningConfig, count: int, length: int) -> int:
    """Choose how many sequences the model adds to a calibration set of `count`."""
    if not config.covers_all_text:
        return 0
    return default_added_count(count, length) if config.seeded_rows is None else config.seeded_rows


def read_given(
    model: PreTrainedModel, config: LadderPruningConfig, data: object, tokenizer: PreTrainedTokenizerBase | None
) -> GivenSequences | None:
    """Read and check the user's data. None means that the model is to write all the sequences."""
    data = config.calibration if data is None else data
    count, length = calibration_size(model, head_device(model), config, data)
    if kind_of(data) is SourceKind.SELF:
        return None
    fields, exact = (config.text_column, config.field_parts), config.num_samples is not None
    given = read_sequences(
        data, tokenizer, count, length, config.seed, *fields, exact, can_answer=config.covers_all_text
    )
    check_given(model, given)
    if (found := len(given.sequences)) < count and not given.prompts and kind_of(data) is not SourceKind.TOKEN_IDS:
        logger.warning("The data fills only %d of %d calibration sequences; more would prune better.", found, count)
    return given


def write_text(
    model: PreTrainedModel,
    config: LadderPruningConfig,
    given: GivenSequences | None,
    tokenizer: PreTrainedTokenizerBase | None,
    ranks: Ranks = ALONE,
    on_tokens: Callable[[float], None] = lambda tokens: None,
) -> RunText:
    """Have `model`, which should be the dense one, write whatever the user has not given."""
    author = Author(model, tokenizer, config.seed, "calibration", ranks, on_tokens)
    try:
        held_out = held_out_sequences(model, tokenizer, ranks, on_tokens)
    except CannotWrite as error:
        if given is None or not len(given.sequences):
            raise LadderError(f"{error} Give it data instead.") from error
        logger.warning("%s It gets no seeded sequences, and its rungs no held-out KL.", error)
        if given.prompts:
            logger.warning("The data's %d prompts get no answers, and are left out.", len(given.prompts))
        return RunText({_GIVEN: given.sequences}, {}, {}, given.origin)
    main = _own_set(author, model, config) if given is None else _users_set(author, given)
    joined = Sequences.join(list(main.values()))
    count, length = joined.ids.shape
    validation = validation_numbers(count, length, config.seed)
    added = added_sequences(author, joined, added_count(config, count, length), validation, given is not None)
    return RunText(main, added, held_out, {"source": "self"} if given is None else given.origin)


def validation_numbers(count: int, length: int, seed: int) -> Tensor:
    """Pick the sequences of a calibration set that validate a repair."""
    return validation_order(count, seed)[
        : math.ceil(min(count * _VALIDATION_SHARE, max(2, _MOST_VALIDATION_TOKENS / length)))
    ]


def scored_numbers(count: int, length: int, config: LadderPruningConfig) -> Tensor:
    """Pick the sequences of a calibration set that its reported loss is on."""
    if not config.uses_fast_search or config.group:
        return torch.arange(count)
    return validation_order(count, config.seed)[: math.ceil(SCORED_TOKENS / length)].sort().values


def _users_set(author: Author, given: GivenSequences) -> Kinds:
    kinds = {_GIVEN: given.sequences} if len(given.sequences) else {}
    if given.to_answer:
        kinds["answered"] = author.answers(given.prompts, given.to_answer, given.sequences.ids.shape[1])
    return kinds


def _own_set(author: Author, model: PreTrainedModel, config: LadderPruningConfig) -> Kinds:
    count, length = calibration_size(model, head_device(model), config, None)
    if config.covers_all_text:
        return own_text(author, count, length)
    return {"plain text": author.from_start_token(count, length)}
