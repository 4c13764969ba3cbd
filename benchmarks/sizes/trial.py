"""What every method is given, and how its result is scored."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from .. import protocol

Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    model: str
    tokenizer: Any
    calibration_rows: torch.Tensor
    data: Path
    split: str
    measures_kinds: bool
    folder: Path
    libggml: Path | None

    @property
    def short_name(self) -> str:
        return self.model.rpartition("/")[2].lower()

    def dense_model(self, dtype: torch.dtype | str = torch.float32) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype)

    def losses(self, model: Any) -> dict[str, float]:
        return protocol.losses(model, protocol.evaluation_rows(self.data, self.tokenizer, self.split))

    def scores(self, model: Any) -> Row:
        row: Row = {"losses": self.losses(model)}
        if self.measures_kinds:
            row |= protocol.divergences(self.dense_model(), model, self.data, self.tokenizer, self.split)
        return row


def block_layers(model: Any) -> dict[str, torch.nn.Module]:
    """Those whose matrices hf_ladder prunes."""
    head = model.get_output_embeddings()
    return {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head}
