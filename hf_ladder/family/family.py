"""A family's rungs, stored so that they cannot fail to be nested."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import cast

import torch
from torch import Tensor

from hf_ladder.family.quantized import PARTS, PackedCodes, Quantized
from hf_ladder.rung_names import RungName, Rungs
from hf_ladder.utils.bits import all_ones, deposit, put, spread, unpack
from hf_ladder.utils.rounding import saturate

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Family:
    """The masks and values of some rungs. Its methods take a rung's name, and a tensor's.

    `section(rung, name, ...)` reads a target's positions or values. The positions are a bitmap over only
    the places that no later rung keeps, and mark those that this rung adds. The values belong to the
    added places if `shared_values`, and to all the rung's survivors otherwise. `overrides` are tensors that
    are not pruned but differ between rungs; their values are the whole tensor. A target or an override that
    is `quantized` has the sections of `PackedCodes` in the place of its values, in every rung.
    """

    rungs: Rungs
    shapes: Mapping[str, tuple[int, ...]]
    section: Callable[[RungName, str, str], Tensor]
    shared_values: bool
    overrides: tuple[str, ...] = ()
    quantized: frozenset[str] = frozenset()

    @property
    def names(self) -> tuple[str, ...]:
        """Every tensor that depends on the rung."""
        return (*self.shapes, *self.overrides)

    def rungs_from(self, rung: RungName) -> list[RungName]:
        """A rung, and after it those that are nested in it."""
        order = list(self.rungs)
        return order[order.index(rung) :]

    def mask(self, rung: RungName, name: str, device: torch.device = _CPU) -> Tensor:
        """True where the rung keeps a weight."""
        return unpack(self.packed_mask(rung, name, device), self.shape(rung, name))

    def packed_mask(self, rung: RungName, name: str, device: torch.device = _CPU) -> Tensor:
        if name not in self.shapes:
            return all_ones(math.prod(self.shape(rung, name)), device)
        return reduce(torch.bitwise_or, (added for _, added in self._additions(rung, name, device)))

    def shape(self, rung: RungName, name: str) -> tuple[int, ...]:
        """The shape of a target or an override."""
        if name in self.shapes:
            return self.shapes[name]
        if name in self.quantized:
            return tuple(self.section(rung, name, part).numel() for part in ("row_scales", "column_scales"))
        return tuple(self.section(rung, name, "values").shape)

    def packed(self, rung: RungName, name: str) -> PackedCodes:
        return cast(PackedCodes, {part: self.section(rung, name, part) for part in PARTS})

    def codes(self, rung: RungName, name: str, device: torch.device = _CPU) -> Quantized:
        return Quantized.unpacked(self.packed(rung, name), self.mask(rung, name, device))

    def tensor(self, rung: RungName, name: str, device: torch.device = _CPU) -> Tensor:
        """A target or an override, whole and dense, as the rung has it."""
        if name in self.quantized:
            codes = self.codes(rung, name, device)
            return saturate(codes.weights(), codes.exact_values.dtype).view(self.shape(rung, name))
        own_values = self.section(rung, name, "values")
        if name in self.overrides:
            return own_values.to(device, copy=True)
        if not self.shared_values:
            return spread(own_values.to(device), self.mask(rung, name, device))
        weight = torch.zeros(math.prod(self.shapes[name]), dtype=own_values.dtype, device=device)
        for adding, added in self._additions(rung, name, device):
            values = self.section(adding, name, "values").to(device, weight.dtype)
            put(weight, unpack(added, weight.shape), values)
        return weight.view(self.shapes[name])

    def _additions(self, rung: RungName, name: str, device: torch.device) -> Iterator[tuple[RungName, Tensor]]:
        """The places that each rung adds, packed, from the last rung up to `rung`."""
        kept = None
        for adding in reversed(self.rungs_from(rung)):
            bitmap = self.section(adding, name, "positions").to(device)
            added = bitmap if kept is None else deposit(bitmap, ~kept)
            yield adding, added
            kept = added if kept is None else kept | added

    def __deepcopy__(self, memo: dict[int, object]) -> "Family":
        return self  # it never changes, so copies of a model can share it
