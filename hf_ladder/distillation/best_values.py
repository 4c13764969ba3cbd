"""Each rung's best values so far: the input family's, under whatever training has improved."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.attachment import attached
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.family import Family
from hf_ladder.family.shards import read_shards, write_shards
from hf_ladder.rung_names import RungName, file_stem
from hf_ladder.utils.bits import picked, spread, unpack
from hf_ladder.utils.tensor_store import Tensors, Workspace

_SHARED = "shared"


class BestValues:
    """Gives each rung's values: those that training has kept for it, or else those that it came with."""

    def __init__(
        self, models: Sequence[PreTrainedModel], rungs: Sequence[RungName], own: Tensors, device: torch.device
    ) -> None:
        """`rungs` are those of all the models, the densest first. `own` has the first model's parameters."""
        self.rungs = rungs
        self._families: dict[RungName, Family] = {}
        self._inputs: dict[RungName, Tensors] = {}
        for model in models:
            family = attached(model).family
            tensors = own if model is models[0] else {name: p.detach() for name, p in model.named_parameters()}
            self._families |= dict.fromkeys(family.rungs, family)
            self._inputs |= dict.fromkeys(family.rungs, tensors)
        self.shapes = attached(models[0]).family.shapes
        self.dtypes = {name: tensor.dtype for name, tensor in own.items()}
        self._device = device
        #: By rung, or _SHARED. A rung holds only the survivors of its targets.
        self._kept: dict[str, Tensors] = {}
        self._waiting_bits = lru_cache(maxsize=None)(self._decode_bits)
        #: A rung's packed masks, on the device. Those of nine rungs would take over a byte for each weight there.
        self.bits = lru_cache(maxsize=1)(self._fetch_bits)

    @property
    def has_shared_values(self) -> bool:
        return _SHARED in self._kept

    def changed_rungs(self) -> list[RungName]:
        return [rung for rung in self.rungs if self.has_shared_values or str(rung) in self._kept]

    def mask(self, rung: RungName, name: str) -> Tensor:
        return unpack(self._waiting_bits(rung)[name].to(self._device), self.shapes[name])

    def tensor(self, rung: RungName, name: str) -> Tensor:
        """A rung's best values for a tensor, in the checkpoint's dtype, decoded on the training device."""
        device = self._device
        if (own := self._kept.get(str(rung), {}).get(name)) is not None:
            return spread(own.to(device), self.mask(rung, name)) if name in self.shapes else own.to(device)
        if (shared := self._kept.get(_SHARED, {}).get(name)) is not None:
            shared = shared.to(device)
            return shared.masked_fill(~self.mask(rung, name), 0) if name in self.shapes else shared
        if name in self._families[rung].names:
            return self._families[rung].tensor(rung, name, device).to(self.dtypes[name])
        return self._inputs[rung][name].to(device)

    def merged(self, name: str) -> Tensor:
        """A start for shared values: each weight as the densest rung that keeps it has it."""
        families = set(map(id, self._families.values()))
        weight = self.tensor(self.rungs[0], name)
        # In one family, the densest rung keeps every weight that any does.
        if name in self.shapes and len(families) > 1:
            for rung in self.rungs[1:]:
                weight = torch.where(weight == 0, self.tensor(rung, name), weight)
        return weight

    def differs(self, name: str) -> bool:
        """Whether a tensor that is not a target is not the same in all the rungs."""
        first = self.tensor(self.rungs[0], name)
        return any(not torch.equal(first, self.tensor(rung, name)) for rung in self.rungs[1:])

    def keep(self, rung: RungName | None, tensors: Tensors) -> None:
        """Take these as the best values of a rung or, with no `rung`, of all."""
        kept = self._kept[_SHARED if rung is None else str(rung)] = {}
        for name, tensor in tensors.items():
            if rung is not None and name in self.shapes:
                kept[name] = picked(tensor.to(self._device), self.mask(rung, name)).cpu()
            else:
                kept[name] = tensor.to("cpu", copy=True)

    def family(self, old: Family) -> tuple[Family, Tensors]:
        """One model's new family, and the new values of the tensors that are the same in all its rungs."""
        builder, rungs, base = FamilyBuilder(self.shapes, old.rungs, Workspace().host_store), old.rungs, {}
        for name in self.shapes:
            for rung in rungs:
                builder.add(rung, name, self.tensor(rung, name), self.mask(rung, name))
        others = {name for kept in self._kept.values() for name in kept} | set(old.overrides)
        for name in sorted(others - self.shapes.keys()):
            tensors = [self.tensor(rung, name) for rung in rungs]
            if all(tensor is tensors[0] or torch.equal(tensor, tensors[0]) for tensor in tensors):
                base[name] = tensors[0].cpu()
            else:
                for rung, tensor in zip(rungs, tensors, strict=True):
                    builder.add(rung, name, tensor, None)
        return builder.build(self._device), base

    def save(self, folder: Path) -> dict[str, list[str]]:
        """Write what is kept, and return the names of the files, which `restore` needs."""
        return {key: write_shards(folder, file_stem(key), kept.items()) for key, kept in self._kept.items()}

    def restore(self, folder: Path, files: Mapping[str, list[str]]) -> None:
        for key, names in files.items():
            # Copies, because old checkpoints are deleted.
            self._kept[key] = {name: tensor.clone() for name, tensor in read_shards(folder.joinpath, names).items()}

    def _decode_bits(self, rung: RungName) -> Tensors:
        return {name: self._families[rung].packed_mask(rung, name, self._device).cpu() for name in self.shapes}

    def _fetch_bits(self, rung: RungName) -> Tensors:
        return {name: bits.to(self._device) for name, bits in self._waiting_bits(rung).items()}
