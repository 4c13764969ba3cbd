"""A family's rungs, stored so that they cannot fail to be nested."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..bits import unpack
from ..errors import LadderError
from ..sparsity import parse_sparsity

Part = Literal["positions", "values"]


@dataclass(frozen=True)
class Family:
    """Rungs, densest first.

    `part(sparsity, name, ...)` reads a target's positions or values. The positions are a bitmap over only
    the places that no sparser rung keeps, and mark those that this rung adds. The values belong to the
    added places if `shared_values`, and to all the rung's survivors otherwise. `overrides` are tensors that
    are not pruned but differ between rungs; their values are the whole tensor.
    """

    sparsities: tuple[float, ...]
    shapes: Mapping[str, tuple[int, ...]]
    part: Callable[[float, str, Part], Tensor]
    shared_values: bool
    overrides: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Every tensor that depends on the rung."""
        return (*self.shapes, *self.overrides)

    def find(self, sparsity: object) -> float:
        wanted = parse_sparsity(sparsity)
        for rung in self.sparsities:
            if math.isclose(rung, wanted, abs_tol=1e-12):
                return rung
        raise LadderError(f"{sparsity} is not a rung of this family. Its rungs are {list(self.sparsities)}.")

    def mask(self, sparsity: float, name: str) -> Tensor:
        """True where the rung keeps a weight."""
        mask = torch.zeros(self.shapes[name], dtype=torch.bool)
        for added in self._additions(sparsity, name).values():
            mask.view(-1)[added] = True
        return mask

    def tensor(self, sparsity: float, name: str) -> Tensor:
        """A target or an override, whole and dense, as the rung has it."""
        own_values = self.part(sparsity, name, "values")
        if name in self.overrides:
            return own_values.clone()
        if self.shared_values:
            places = self._additions(sparsity, name)
        else:
            places = {sparsity: self.mask(sparsity, name).flatten().nonzero()[:, 0]}
        weight = torch.zeros(self.shapes[name], dtype=own_values.dtype)
        for rung, positions in places.items():
            values = self.part(rung, name, "values")
            if values.shape != positions.shape:
                raise LadderError(f"The family is damaged: the values of {name} do not fit its mask at {rung}.")
            weight.view(-1)[positions] = values.to(weight.dtype)
        return weight

    def _additions(self, sparsity: float, name: str) -> dict[float, Tensor]:
        """The flat positions that each rung adds, from the sparsest down to `sparsity`."""
        free = torch.arange(math.prod(self.shapes[name]))
        additions = {}
        for rung in reversed(self.sparsities):
            bitmap = self.part(rung, name, "positions")
            if bitmap.dtype != torch.uint8 or bitmap.shape != (math.ceil(len(free) / 8),):
                raise LadderError(f"The family is damaged: the mask of {name} at {rung} has the wrong size.")
            added = unpack(bitmap, free.shape)
            additions[rung] = free[added]
            if rung == sparsity:
                break
            free = free[~added]
        return additions

    def __deepcopy__(self, memo: dict[int, Any]) -> "Family":
        return self  # it never changes, so copies of a model can share it
