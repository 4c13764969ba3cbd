"""All the rows of a pruning run: the calibration set, those that the model adds, and those that are held out."""

import logging
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.calibration import (
    Calibration,
    Prompts,
    calibration_size,
    check_given,
    is_id_table,
    is_self,
    read_rows,
)
from hf_ladder.data.generated.author import Author
from hf_ladder.data.generated.mixture import added_rows, own_text, seeded_count
from hf_ladder.data.generated.writer import CannotWrite
from hf_ladder.data.rows import Kinds, Rows
from hf_ladder.errors import LadderError
from hf_ladder.models.placement import head_device
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.progress import Meter

logger = logging.getLogger(__name__)

_GIVEN = "given"
_MAIN, _ADDED, _HELD_OUT = "main: ", "added: ", "held out: "


@dataclass(frozen=True)
class RunRows:
    #: The user's rows, or what the model wrote in their place.
    main: Kinds
    added: Kinds
    #: Nothing is fitted to these. They measure what a rung is worth.
    held_out: Kinds
    origin: dict[str, Any]

    @property
    def calibration(self) -> Calibration:
        return Calibration(Rows.join(list(self.main.values())), self.origin)

    @property
    def fitted(self) -> Tensor:
        """The main rows, and then the added ones."""
        return Rows.join([*self.main.values(), *self.added.values()]).ids

    @property
    def provenance(self) -> dict[str, Any]:
        kinds = {kind: len(rows) for kind, rows in (self.main | self.added).items()}
        return self.calibration.provenance | {"kinds": kinds}

    def flattened(self) -> Kinds:
        groups = {_MAIN: self.main, _ADDED: self.added, _HELD_OUT: self.held_out}
        return {prefix + kind: rows for prefix, kinds in groups.items() for kind, rows in kinds.items()}

    @classmethod
    def unflattened(cls, flat: Kinds, origin: dict[str, Any]) -> "RunRows":
        def group(prefix: str) -> Kinds:
            return {name.removeprefix(prefix): rows for name, rows in flat.items() if name.startswith(prefix)}

        return cls(group(_MAIN), group(_ADDED), group(_HELD_OUT), origin)


def given_rows(
    model: PreTrainedModel, config: LadderPruningConfig, data: Any, tokenizer: Any
) -> Calibration | Prompts | None:
    """What the user gives, or None if the model is to write all the rows."""
    data = config.calibration if data is None else data
    count, length = calibration_size(model.config, head_device(model), config, data)
    if is_self(data):
        return None
    exact = config.num_samples is not None
    given = read_rows(
        data, tokenizer, count, length, config.seed, config.text_column, exact, can_answer=config.covers_all_text
    )
    check_given(model, given)
    if isinstance(given, Calibration) and len(given.rows) < count and not is_id_table(data):
        logger.warning(
            "The data fills only %d of %d calibration rows; more would prune better.", len(given.rows), count
        )
    return given


def complete_rows(
    model: PreTrainedModel,
    config: LadderPruningConfig,
    given: Calibration | Prompts | None,
    tokenizer: Any,
    ranks: Ranks = ALONE,
    meter: Meter | None = None,
) -> RunRows:
    """Have `model`, which should be the dense one, write whatever is still needed."""
    author = Author(model, tokenizer, config.seed, "calibration", ranks, meter)
    try:
        held_out = held_out_rows(model, tokenizer, ranks, meter)
    except CannotWrite as error:
        if not isinstance(given, Calibration):
            raise LadderError(f"{error} Give it data instead.") from error
        logger.warning("%s It gets no seeded rows, and its rungs no held-out KL.", error)
        return RunRows({_GIVEN: given.rows}, {}, {}, given.origin)
    main = {_GIVEN: given.rows} if isinstance(given, Calibration) else _written_rows(author, model, config, given)
    joined = Rows.join(list(main.values()))
    added = added_rows(author, joined, seeded_count(config, *joined.ids.shape), given is not None)
    return RunRows(main, added, held_out, {"source": "self"} if given is None else given.origin)


def _written_rows(
    author: Author, model: PreTrainedModel, config: LadderPruningConfig, prompts: Prompts | None
) -> Kinds:
    count, length = calibration_size(model.config, head_device(model), config, None)
    if prompts is not None:
        return {"answered": author.answers(prompts.tokens, config.num_samples or min(count, prompts.most_rows), length)}
    if config.covers_all_text:
        return own_text(author, count, length)
    return {"plain text": author.from_start_token(count, length)}


def held_out_rows(model: PreTrainedModel, tokenizer: Any, ranks: Ranks, meter: Meter | None) -> Kinds:
    """They do not depend on a run's settings, so that the figures of different runs can be compared."""
    return Author(model, tokenizer, 0, "held out", ranks, meter).held_out()
