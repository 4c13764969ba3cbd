"""A family's rungs, stored so that they cannot fail to be nested."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import cast

import torch
from torch import Tensor

from hf_ladder.family.quantized import PARTS, PackedCodes, Quantized
from hf_ladder.sparsity import find_rung
from hf_ladder.utils.bits import all_ones, deposit, put, spread, unpack
from hf_ladder.utils.rounding import saturate

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Family:
    """Rungs, densest first.

    `section(sparsity, name, ...)` reads a target's positions or values. The positions are a bitmap over only
    the places that no sparser rung keeps, and mark those that this rung adds. The values belong to the
    added places if `shared_values`, and to all the rung's survivors otherwise. `overrides` are tensors that
    are not pruned but differ between rungs; their values are the whole tensor. A target or an override that
    is `quantized` has the sections of `PackedCodes` in the place of its values, in every rung.
    """

    sparsities: tuple[float, ...]
    shapes: Mapping[str, tuple[int, ...]]
    section: Callable[[float, str, str], Tensor]
    shared_values: bool
    overrides: tuple[str, ...] = ()
    quantized: frozenset[str] = frozenset()

    @property
    def names(self) -> tuple[str, ...]:
        """Every tensor that depends on the rung."""
        return (*self.shapes, *self.overrides)

    def find(self, sparsity: object) -> float:
        return find_rung(sparsity, self.sparsities)

    def mask(self, sparsity: float, name: str, device: torch.device = _CPU) -> Tensor:
        """True where the rung keeps a weight."""
        return unpack(self.packed_mask(sparsity, name, device), self.shape(sparsity, name))

    def packed_mask(self, sparsity: float, name: str, device: torch.device = _CPU) -> Tensor:
        if name not in self.shapes:
            return all_ones(math.prod(self.shape(sparsity, name)), device)
        return reduce(torch.bitwise_or, (added for _, added in self._additions(sparsity, name, device)))

    def shape(self, sparsity: float, name: str) -> tuple[int, ...]:
        """Of a target or an override."""
        if name in self.shapes:
            return self.shapes[name]
        if name in self.quantized:
            return tuple(self.section(sparsity, name, part).numel() for part in ("row_scales", "column_scales"))
        return tuple(self.section(sparsity, name, "values").shape)

    def packed(self, sparsity: float, name: str) -> PackedCodes:
        return cast(PackedCodes, {part: self.section(sparsity, name, part) for part in PARTS})

    def codes(self, sparsity: float, name: str, device: torch.device = _CPU) -> Quantized:
        return Quantized.unpacked(self.packed(sparsity, name), self.mask(sparsity, name, device))

    def tensor(self, sparsity: float, name: str, device: torch.device = _CPU) -> Tensor:
        """A target or an override, whole and dense, as the rung has it."""
        if name in self.quantized:
            codes = self.codes(sparsity, name, device)
            return saturate(codes.weights(), codes.exact_values.dtype).view(self.shape(sparsity, name))
        own_values = self.section(sparsity, name, "values")
        if name in self.overrides:
            return own_values.to(device, copy=True)
        if not self.shared_values:
            return spread(own_values.to(device), self.mask(sparsity, name, device))
        weight = torch.zeros(math.prod(self.shapes[name]), dtype=own_values.dtype, device=device)
        for rung, added in self._additions(sparsity, name, device):
            values = self.section(rung, name, "values").to(device, weight.dtype)
            put(weight, unpack(added, weight.shape), values)
        return weight.view(self.shapes[name])

    def _additions(self, sparsity: float, name: str, device: torch.device) -> Iterator[tuple[float, Tensor]]:
        """The places that each rung adds, packed, from the sparsest down to `sparsity`."""
        kept = None
        for rung in reversed(self.sparsities):
            if rung < sparsity:
                break
            bitmap = self.section(rung, name, "positions").to(device)
            added = bitmap if kept is None else deposit(bitmap, ~kept)
            yield rung, added
            kept = added if kept is None else kept | added

    def __deepcopy__(self, memo: dict[int, object]) -> "Family":
        return self  # it never changes, so copies of a model can share it
