"""All the rows of a pruning run: the calibration set, those that the model adds, and those that are held out."""

import logging
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.given import GivenRows, check_given, read_rows
from hf_ladder.data.names import SourceKind, kind_of
from hf_ladder.data.rows import Kinds, Rows
from hf_ladder.data.self_written.author import Author, held_out_rows
from hf_ladder.data.self_written.mixture import added_rows, own_text
from hf_ladder.data.self_written.writer import CannotWrite
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import DataEntry, DataOrigin
from hf_ladder.models.placement import head_device
from hf_ladder.pruning.settings import calibration_size, seeded_count
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.seeds import keyed_generator

logger = logging.getLogger(__name__)

_GIVEN = "given"
_MAIN, _ADDED, _HELD_OUT = "main: ", "added: ", "held out: "
#: Rows that validate a repair are lost to it, and a few are enough.
_VALIDATION_SHARE, _MOST_VALIDATION_TOKENS = 1 / 8, 2048


@dataclass(frozen=True)
class RunRows:
    #: The user's rows, or what the model wrote in their place.
    main: Kinds
    added: Kinds
    #: Nothing is fitted to these. They measure what a rung is worth.
    held_out: Kinds
    origin: DataOrigin

    @property
    def calibration(self) -> Rows:
        return Rows.join(list(self.main.values()))

    @property
    def entry(self) -> DataEntry:
        """What the report says of them."""
        rows = self.calibration
        kinds = {kind: len(each) for kind, each in (self.main | self.added).items()}
        return {
            **self.origin,
            "num_samples": len(rows),
            "seq_len": rows.ids.shape[1],
            "sha256": rows.digest,
            "kinds": kinds,
        }

    @property
    def fitted(self) -> Tensor:
        """The main rows, and then the added ones."""
        return Rows.join([*self.main.values(), *self.added.values()]).ids

    def flattened(self) -> Kinds:
        groups = {_MAIN: self.main, _ADDED: self.added, _HELD_OUT: self.held_out}
        return {prefix + kind: rows for prefix, kinds in groups.items() for kind, rows in kinds.items()}

    @classmethod
    def unflattened(cls, flat: Kinds, origin: DataOrigin) -> "RunRows":
        def group(prefix: str) -> Kinds:
            return {name.removeprefix(prefix): rows for name, rows in flat.items() if name.startswith(prefix)}

        return cls(group(_MAIN), group(_ADDED), group(_HELD_OUT), origin)


def given_rows(
    model: PreTrainedModel, config: LadderPruningConfig, data: object, tokenizer: PreTrainedTokenizerBase | None
) -> GivenRows | None:
    """What the user gives, or None if the model is to write all the rows."""
    data = config.calibration if data is None else data
    count, length = calibration_size(model, head_device(model), config, data)
    if kind_of(data) is SourceKind.SELF:
        return None
    fields, exact = (config.text_column, config.field_parts), config.num_samples is not None
    given = read_rows(data, tokenizer, count, length, config.seed, *fields, exact, can_answer=config.covers_all_text)
    check_given(model, given)
    if len(given.rows) < count and not given.prompts and kind_of(data) is not SourceKind.TOKEN_IDS:
        logger.warning(
            "The data fills only %d of %d calibration rows; more would prune better.", len(given.rows), count
        )
    return given


def complete_rows(
    model: PreTrainedModel,
    config: LadderPruningConfig,
    given: GivenRows | None,
    tokenizer: PreTrainedTokenizerBase | None,
    ranks: Ranks = ALONE,
    meter: Meter | None = None,
) -> RunRows:
    """Have `model`, which should be the dense one, write whatever is still needed."""
    author = Author(model, tokenizer, config.seed, "calibration", ranks, meter)
    try:
        held_out = held_out_rows(model, tokenizer, ranks, meter)
    except CannotWrite as error:
        if given is None or not len(given.rows):
            raise LadderError(f"{error} Give it data instead.") from error
        logger.warning("%s It gets no seeded rows, and its rungs no held-out KL.", error)
        if given.prompts:
            logger.warning("The data's %d prompts get no answers, and are left out.", len(given.prompts))
        return RunRows({_GIVEN: given.rows}, {}, {}, given.origin)
    main = _own_rows(author, model, config) if given is None else _users_rows(author, given)
    joined = Rows.join(list(main.values()))
    count, length = joined.ids.shape
    validation = validation_rows(count, length, config.seed)
    added = added_rows(author, joined, seeded_count(config, count, length), validation, given is not None)
    return RunRows(main, added, held_out, {"source": "self"} if given is None else given.origin)


def row_order(count: int, seed: int) -> Tensor:
    """The numbers of the main rows, in the order in which they are chosen to validate or to be scored."""
    return torch.randperm(count, generator=keyed_generator(seed, "held out"))


def validation_rows(count: int, length: int, seed: int) -> Tensor:
    """The numbers of the main rows that validate a repair."""
    return row_order(count, seed)[: math.ceil(min(count * _VALIDATION_SHARE, max(2, _MOST_VALIDATION_TOKENS / length)))]


def _users_rows(author: Author, given: GivenRows) -> Kinds:
    kinds = {_GIVEN: given.rows} if len(given.rows) else {}
    if given.to_answer:
        kinds["answered"] = author.answers(given.prompts, given.to_answer, given.rows.ids.shape[1])
    return kinds


def _own_rows(author: Author, model: PreTrainedModel, config: LadderPruningConfig) -> Kinds:
    count, length = calibration_size(model, head_device(model), config, None)
    if config.covers_all_text:
        return own_text(author, count, length)
    return {"plain text": author.from_start_token(count, length)}
