"""Sequences of token ids with their prompts marked, and saving them for people to read."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_ladder.errors import LadderError
from hf_ladder.utils.seeds import keyed_generator

_SAVED_LINE = re.compile(rb'\{"kind": "[a-z ]+", .*"input_ids": \[')


@dataclass(frozen=True)
class Sequences:
    #: Token ids, (sequences, tokens), with no padding.
    ids: Tensor
    #: True at each token that the model is given and would not write itself: a user's words, a template, a seed.
    is_prompt: Tensor

    @classmethod
    def plain(cls, ids: Tensor) -> Self:
        return cls(ids, torch.zeros_like(ids, dtype=torch.bool))

    @classmethod
    def empty(cls, length: int) -> Self:
        return cls.plain(torch.zeros(0, length, dtype=torch.long))

    @classmethod
    def join(cls, parts: Sequence["Sequences"]) -> Self:
        return cls(torch.cat([part.ids for part in parts]), torch.cat([part.is_prompt for part in parts]))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int | slice | Tensor | list[bool] | tuple[slice, slice]) -> "Sequences":
        return Sequences(self.ids[index], self.is_prompt[index])

    def to(self, device: torch.device) -> "Sequences":
        return Sequences(self.ids.to(device), self.is_prompt.to(device))

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.ids.numpy().tobytes()).hexdigest()


#: Sequences by the kind of text that they hold, such as "chat".
Kinds = dict[str, Sequences]


def is_among(ids: Tensor, others: Tensor) -> Tensor:
    """For each sequence of `ids`, whether `others` has one with the same tokens."""
    theirs = {sequence.numpy().tobytes() for sequence in others}
    return torch.tensor([sequence.numpy().tobytes() in theirs for sequence in ids], dtype=torch.bool)


def check_sequences_file(path: Path, data: object) -> None:
    """Refuse a path at which saving would replace anything but an earlier run's sequences."""
    if path.suffix != ".jsonl":
        raise LadderError(f"The sequences are saved as JSON Lines, so {path} must end in .jsonl.")
    if isinstance(data, str | os.PathLike) and path.resolve().is_relative_to(Path(data).expanduser().resolve()):
        raise LadderError(
            f"The sequences would be saved over, or into, the data itself: choose another name than {path}."
        )
    if path.exists():
        with path.open("rb") as file:
            if not _SAVED_LINE.match(file.readline()):
                raise LadderError(f"{path} exists, and does not hold saved sequences: choose another name.")


def save_sequences(path: Path, kinds: Kinds, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Write JSON Lines that people can read, and that can be given as data again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for kind, sequences in kinds.items():
            for ids in sequences.ids.tolist():
                text = {} if tokenizer is None else {"text": tokenizer.decode(ids)}
                file.write(json.dumps({"kind": kind, **text, "input_ids": ids}, ensure_ascii=False) + "\n")


def validation_order(count: int, seed: int) -> Tensor:
    """Shuffle the numbers of `count` sequences into the order in which a run sets them aside to judge by."""
    return torch.randperm(count, generator=keyed_generator(seed, "held out"))
