"""Collecting rungs as a run finds them, largest first, and nesting them at the end."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import torch
from torch import Tensor

from hf_ladder.family.family import Family
from hf_ladder.family.quantized import Quantized
from hf_ladder.rung_names import RungName, Rungs
from hf_ladder.utils.bits import pack, picked, unpack
from hf_ladder.utils.tensor_store import Store, Tensors, as_tensors

#: What a rung holds of one tensor: its "values" or the parts of its codes. A target also has a "mask" at first, and
#: "positions" once the rungs are nested.
RungTensors = Tensors


class FamilyBuilder:
    """Holds each finished rung complete in a store of its own, so that it depends on none that comes later."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], rungs: Rungs, new_store: Callable[[], Store[RungTensors]]
    ) -> None:
        """`shapes` are those of the targets, and `rungs` are all that the family is to have."""
        self._shapes = shapes
        self._sparsities = dict(rungs)
        self._rungs = {rung: new_store() for rung in rungs}

    def rung(self, rung: RungName) -> Store[RungTensors]:
        return self._rungs[rung]

    def add(self, rung: RungName, name: str, tensor: Tensor, mask: Tensor | None) -> None:
        """Record a target with its mask or, with no mask, an override."""
        if mask is None:
            self._rungs[rung][name] = {"values": tensor.clone()}
        else:
            self._rungs[rung][name] = {"mask": pack(mask), "values": picked(tensor, mask)}

    def add_quantized(self, rung: RungName, name: str, codes: Quantized) -> None:
        mask = {"mask": pack(codes.mask)} if name in self._shapes else {}
        self._rungs[rung][name] = as_tensors(codes.packed()) | mask

    def build(self, device: torch.device) -> Family:
        """Nest the rungs, which uses up the builder. Each matrix is converted on `device`, and put back."""
        sparsest_first = list(reversed(self._rungs.values()))
        quantized = frozenset(name for name, held in sparsest_first[0].items() if "codes" in held)
        shared = not quantized and all(
            self._agree(sparser, denser, name, device)
            for sparser, denser in pairwise(sparsest_first)
            for name in self._shapes
        )
        for name, shape in self._shapes.items():
            taken = torch.zeros(shape, dtype=torch.bool, device=device)
            for rung in sparsest_first:
                held = rung[name]
                mask = unpack(held.pop("mask").to(device), shape)
                if (taken & ~mask).any():
                    raise AssertionError(f"The masks of {name} are not nested.")
                if shared:
                    held["values"] = picked(held["values"].to(device), ~picked(taken, mask))
                rung[name] = held | {"positions": pack(picked(mask, ~taken))}
                taken = mask
        overrides = tuple(name for name in sparsest_first[0] if name not in self._shapes)
        return Family(self._sparsities, self._shapes, self._section, shared, overrides, quantized)

    def _section(self, rung: RungName, name: str, section: str) -> Tensor:
        return self._rungs[rung][name][section]

    def _read(self, rung: Store[RungTensors], name: str, device: torch.device) -> tuple[Tensor, Tensor]:
        held = rung[name]
        return unpack(held["mask"].to(device), self._shapes[name]), held["values"].to(device)

    def _agree(self, sparser: Store[RungTensors], denser: Store[RungTensors], name: str, device: torch.device) -> bool:
        """Whether two rungs have the same values where both keep a weight."""
        inner, inner_values = self._read(sparser, name, device)
        outer, outer_values = self._read(denser, name, device)
        return torch.equal(picked(outer_values, picked(inner, outer)), inner_values)
