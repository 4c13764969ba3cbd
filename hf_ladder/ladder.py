"""`model.ladder`: moving a model between its rungs, and saving them."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_NAME, GenerationConfig, PreTrainedModel

from .access.borrowing import swapped_generation_config
from .errors import LadderError
from .family.family import Family
from .family.staging import check_writable, is_vacant, staged
from .outputs.saving import save_family, write_generation_config
from .outputs.summary import rung_table


class Ladder:
    """A model's family. It is a plain attribute: the model's modules and state dict know nothing of it."""

    def __init__(
        self, model: PreTrainedModel, family: Family, sparsity: float, report: dict[str, Any], tokenizer: Any
    ) -> None:
        self._model = model
        self._sparsity = sparsity
        self.family = family
        #: Settings, versions, steps and losses; see docs/format.md.
        self.report = report
        #: Saved with the family. None if the model came without one.
        self.tokenizer = tokenizer

    @property
    def sparsities(self) -> tuple[float, ...]:
        return self.family.sparsities

    @property
    def sparsity(self) -> float:
        """The rung that the model stands on."""
        return self._sparsity

    def select(self, sparsity: float, *, discard_changes: bool = False) -> None:
        """Put a rung's weights into the model, in place.

        Weights that were changed since the last `select`, by training for instance, are in no rung and
        would be lost, so this refuses unless `discard_changes` is set.
        """
        rung = self.family.find(sparsity)
        tensors = self._tensors_of(self._model)
        if not discard_changes:
            self.require_unchanged()
        try:
            self._write(rung, tensors)
        except BaseException:  # a failed download or Ctrl-C must not leave half of each rung
            self._write(self._sparsity, tensors)
            raise
        self._sparsity = rung

    def masks(self, sparsity: float | None = None) -> dict[str, Tensor]:
        """For each target parameter, a CPU tensor of its shape that is True where the rung keeps a weight."""
        rung = self._sparsity if sparsity is None else self.family.find(sparsity)
        return {name: self.family.mask(rung, name) for name in self.family.shapes}

    def apply_masks(self, model: nn.Module, sparsity: float | None = None) -> None:
        """Zero a rung's masked weights in another model of the same shapes. Its survivors are untouched."""
        tensors = self._tensors_of(model)
        for name, mask in self.masks(sparsity).items():
            tensors[name].masked_fill_(~mask.to(tensors[name].device), 0)

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write every rung, the model's config, the tokenizer and the report. `load_ladder` reads them."""
        self.require_unchanged()
        save_family(Path(folder).expanduser(), self.family, self._model, self.tokenizer, self.report, overwrite)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the model as it stands, with its tokenizer, as a checkpoint that needs no hf_ladder."""
        folder = Path(folder).expanduser()
        check_export_folder(folder)
        with staged(folder, CONFIG_NAME) as staging:
            with swapped_generation_config(self._model, GenerationConfig()):
                self._model.save_pretrained(staging)
            write_generation_config(self._model.generation_config, staging)
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(staging)

    def changed_tensor(self) -> str | None:
        """The name of a tensor that no longer holds the current rung's values, if there is one."""
        for name, tensor in self._tensors_of(self._model).items():
            if not torch.equal(tensor, self.family.tensor(self._sparsity, name, tensor.device).to(tensor.dtype)):
                return name
        return None

    def require_unchanged(self) -> None:
        if name := self.changed_tensor():
            raise LadderError(
                f"{name} was changed after rung {self._sparsity} was selected, and the family does not hold the new "
                "values. Keep them with model.save_pretrained(), or drop them with "
                "model.ladder.select(sparsity, discard_changes=True)."
            )

    def __repr__(self) -> str:
        return f"Ladder(sparsities={self.sparsities}, sparsity={self._sparsity})"

    def __str__(self) -> str:
        return rung_table(self.report)

    def _write(self, rung: float, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            tensor.copy_(self.family.tensor(rung, name, tensor.device))

    def _tensors_of(self, model: nn.Module) -> dict[str, Tensor]:
        tensors = model.state_dict(keep_vars=True)
        for name in self.family.names:
            shape = self.family.shapes.get(name)
            if name not in tensors or shape not in (None, tensors[name].shape):
                raise LadderError(f"The model has no tensor {name} of shape {shape}, as this family needs.")
            if tensors[name].is_meta:
                raise LadderError(f"{name} is offloaded, so it cannot be changed: load the rung with load_ladder.")
        return {name: tensors[name].data for name in self.family.names}


def check_export_folder(folder: Path) -> None:
    check_writable(folder)
    if not is_vacant(folder):
        raise LadderError(f"{folder} exists and is not an empty folder: choose another.")
