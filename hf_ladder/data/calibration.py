"""Choosing the source and the size of the calibration set, and checking it against the model."""

import hashlib
import logging
import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.c4 import sample_c4
from hf_ladder.data.chats import encode_prompt
from hf_ladder.data.rows import Rows
from hf_ladder.data.sources import is_named, open_source
from hf_ladder.data.windows import as_the_model_reads, pool_tokens, sample_windows, split_off_prompts
from hf_ladder.errors import LadderError
from hf_ladder.models.architecture import context_length
from hf_ladder.models.checkpoint_files import loaded_commit

logger = logging.getLogger(__name__)

_DEFAULT_SIZES = {"cpu": (32, 256), "cuda": (128, 1024)}
#: Where the model would fill a small set up anyway, the user's own text should be most of it.
_LEAST_WITH_SEEDED_ROWS = 96
_CHARACTERS_PER_TOKEN = 5
#: With few prompts, each is answered this many times at most.
_ANSWERS_PER_PROMPT = 4
#: How many records tell whether a source is one of prompts. They are held at once.
_LEAST_RECORDS_SEEN, _MOST_PROMPTS = 256, 16_384


@dataclass(frozen=True)
class Calibration:
    rows: Rows
    #: Where they came from, for the report. It holds no text and no local path.
    origin: dict[str, Any]

    @property
    def digest(self) -> str:
        return self.rows.digest

    @property
    def provenance(self) -> dict[str, Any]:
        return self.origin | {
            "num_samples": len(self.rows),
            "seq_len": self.rows.ids.shape[1],
            "sha256": self.rows.digest,
        }


def calibration_size(
    model_config: PreTrainedConfig, device: torch.device, config: LadderPruningConfig, data: Any
) -> tuple[int, int]:
    """The rows that are wanted, and their length."""
    context = context_length(model_config)
    count, length = _DEFAULT_SIZES["cuda" if device.type == "cuda" else "cpu"]
    if config.covers_all_text and config.seeded_rows is None:
        count = max(count, _LEAST_WITH_SEEDED_ROWS)
    count, length = config.num_samples or count, config.seq_len or min(length, context or length)
    if is_id_table(data):
        count, length = as_id_table(data).shape
    if context and context < length:
        raise LadderError(f"Rows of {length} tokens exceed the model's context: use at most {context}.")
    return count, length


def is_id_table(data: Any) -> bool:
    return hasattr(data, "__array__") and hasattr(data, "dtype")


@dataclass(frozen=True)
class Prompts:
    """Chats that the dense model is to answer, as their tokens."""

    tokens: list[list[int]]
    origin: dict[str, Any]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.tokens).encode()).hexdigest()

    @property
    def most_rows(self) -> int:
        return _ANSWERS_PER_PROMPT * len(self.tokens)


def is_self(data: Any) -> bool:
    return isinstance(data, str) and data == "self"


def read_rows(
    data: Any,
    tokenizer: Any,
    count: int,
    length: int,
    seed: int,
    column: str | None = None,
    exact: bool = False,
    for_training: bool = False,
    can_answer: bool = True,
) -> Calibration | Prompts:
    """Rows from any source but "self". Unless `exact`, `count` is the most that is wanted.

    A source of prompts alone gives `Prompts` if the caller `can_answer` them.
    """
    if is_id_table(data):
        return Calibration(Rows.plain(as_id_table(data)), {"source": "token ids"})
    if is_named(data, ["c4"]):
        ids, origin = sample_c4(tokenizer, count, length, seed, not for_training)
        return Calibration(Rows.plain(ids), origin)
    documents = open_source(data, column, seed, _CHARACTERS_PER_TOKEN * pool_tokens(count, length))
    documents = as_the_model_reads(documents, tokenizer)
    origin = {"source": label(data)}
    if can_answer:
        documents, chats = split_off_prompts(documents, min(max(2 * count, _LEAST_RECORDS_SEEN), _MOST_PROMPTS))
        if chats:
            return Prompts(_with_room_to_answer([encode_prompt(chat, tokenizer) for chat in chats], length), origin)
    rows = sample_windows(documents, tokenizer, count, length, seed, exact)
    if can_answer and rows.is_prompt.all():
        raise LadderError(f"No answer begins within a row of {length} tokens: raise seq_len.")
    return Calibration(rows, origin)


def _with_room_to_answer(prompts: list[list[int]], length: int) -> list[list[int]]:
    longest = length * 3 // 4
    fitting = [prompt for prompt in prompts if len(prompt) <= longest]
    if not fitting:
        raise LadderError(f"Every prompt is over {longest} tokens, which leaves no room to answer: raise seq_len.")
    if left_out := len(prompts) - len(fitting):
        logger.warning("%d prompts of over %d tokens are left out. To use them, raise seq_len.", left_out, longest)
    return fitting


def check_given(model: PreTrainedModel, given: Calibration | Prompts) -> None:
    check_vocabulary(model, given.rows.ids if isinstance(given, Calibration) else torch.tensor([*chain(*given.tokens)]))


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


def tokenizer_of(model: PreTrainedModel) -> Any:
    """The tokenizer that was saved with a model, at the commit that the model came from."""
    return find_tokenizer(model.config.name_or_path, revision=loaded_commit(model))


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
