"""A family's rungs, stored so that they cannot fail to be nested."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from hf_ladder.sparsity import find_rung, parse_sparsities
from hf_ladder.utils.bits import unpack

Part = Literal["positions", "values"]
_CPU = torch.device("cpu")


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
        return find_rung(sparsity, self.sparsities)

    def chosen(self, sparsities: Any) -> list[float]:
        """The rungs that a user names, in order. By default, all."""
        wanted = [] if sparsities is None else parse_sparsities(sparsities)
        return sorted(set(map(self.find, wanted or self.sparsities)))

    def mask(self, sparsity: float, name: str, device: torch.device = _CPU) -> Tensor:
        """True where the rung keeps a weight."""
        kept = torch.zeros(self.shapes[name], dtype=torch.bool, device=device)
        for _, added in self._additions(sparsity, name, device):
            kept |= added
        return kept

    def tensor(self, sparsity: float, name: str, device: torch.device = _CPU) -> Tensor:
        """A target or an override, whole and dense, as the rung has it."""
        own_values = self.part(sparsity, name, "values")
        if name in self.overrides:
            return own_values.to(device, copy=True)
        weight = torch.zeros(self.shapes[name], dtype=own_values.dtype, device=device)
        if self.shared_values:
            filled = self._additions(sparsity, name, device)
        else:
            filled = iter([(sparsity, self.mask(sparsity, name, device))])
        for rung, places in filled:
            values = self.part(rung, name, "values").to(weight.dtype)
            # As bits, since 0.0 + -0.0 would lose a sign.
            weight.view(torch.uint8).bitwise_or_(spread(values.to(device), places).view(torch.uint8))
        return weight

    def _additions(self, sparsity: float, name: str, device: torch.device) -> Iterator[tuple[float, Tensor]]:
        """The places that each rung adds, from the sparsest down to `sparsity`."""
        free = torch.ones(self.shapes[name], dtype=torch.bool, device=device)
        for rung in (rung for rung in reversed(self.sparsities) if rung >= sparsity):
            bitmap, count = self.part(rung, name, "positions"), int(free.count_nonzero())
            bits = unpack(bitmap.to(device), (count,))
            added = bits.view_as(free) if count == free.numel() else spread(bits, free)
            yield rung, added
            free ^= added

    def __deepcopy__(self, memo: dict[int, Any]) -> "Family":
        return self  # it never changes, so copies of a model can share it


def spread(values: Tensor, places: Tensor) -> Tensor:
    """`values` at the True `places` in order, and zeros elsewhere. Looking up is quicker than masked indexing."""
    flat = places.flatten()
    slots = flat.cumsum(0, dtype=torch.int32 if len(flat) < 2**31 else torch.int64).mul_(flat)
    return torch.cat([values.new_zeros(1), values]).index_select(0, slots).view(places.shape)
