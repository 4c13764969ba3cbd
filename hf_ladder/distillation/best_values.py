"""Each rung's best values so far: the input family's, under whatever training has improved."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.attachment import attached
from hf_ladder.distillation.checkpoints import CHECKPOINT_FOLDER
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.family import Family
from hf_ladder.family.shards import read_shards, write_shards
from hf_ladder.utils.bits import picked, spread, unpack
from hf_ladder.utils.tensor_store import Tensors, Workspace

SHARED = "shared"
_INDEX_FILE = "distillation.json"


class BestValues:
    def __init__(self, models: Sequence[PreTrainedModel], own: Mapping[str, Tensor], device: torch.device) -> None:
        """`own` has the parameters of the first model, which is the one being trained."""
        self._families: dict[float, Family] = {}
        self._inputs: dict[float, Mapping[str, Tensor]] = {}
        for model in models:
            tensors = own if model is models[0] else {name: p.detach() for name, p in model.named_parameters()}
            self._families |= dict.fromkeys(model.ladder.sparsities, attached(model).family)
            self._inputs |= dict.fromkeys(model.ladder.sparsities, tensors)
        self.names = {sparsity: name for each in self._families.values() for name, sparsity in each.rungs.items()}
        self.rungs = tuple(sorted(self._families))
        self.shapes = attached(models[0]).family.shapes
        self.dtypes = {name: tensor.dtype for name, tensor in own.items()}
        self._device = device
        #: By rung, or SHARED. A rung holds only the survivors of its targets.
        self._kept: dict[str, Tensors] = {}
        self._waiting_bits = lru_cache(maxsize=None)(self._decode_bits)
        #: A rung's packed masks, on the device. Those of nine rungs would take over a byte for each weight there.
        self.bits = lru_cache(maxsize=1)(self._fetch_bits)

    @property
    def has_shared_values(self) -> bool:
        return SHARED in self._kept

    def changed_rungs(self) -> list[float]:
        return [rung for rung in self.rungs if self.has_shared_values or str(rung) in self._kept]

    def mask(self, rung: float, name: str) -> Tensor:
        return unpack(self._waiting_bits(rung)[name].to(self._device), self.shapes[name])

    def tensor(self, rung: float, name: str) -> Tensor:
        """In the checkpoint's dtype. Values wait on the CPU, and are decoded on the training device."""
        device = self._device
        if (own := self._kept.get(str(rung), {}).get(name)) is not None:
            return spread(own.to(device), self.mask(rung, name)) if name in self.shapes else own.to(device)
        if (shared := self._kept.get(SHARED, {}).get(name)) is not None:
            shared = shared.to(device)
            return shared.masked_fill(~self.mask(rung, name), 0) if name in self.shapes else shared
        if name in self._families[rung].names:
            return self._families[rung].tensor(self.names[rung], name, device).to(self.dtypes[name])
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

    def keep(self, rung: float | None, tensors: Tensors) -> None:
        """With no `rung`, for all of them."""
        kept = self._kept[SHARED if rung is None else str(rung)] = {}
        for name, tensor in tensors.items():
            if rung is not None and name in self.shapes:
                kept[name] = picked(tensor.to(self._device), self.mask(rung, name)).cpu()
            else:
                kept[name] = tensor.to("cpu", copy=True)

    def family(self, rungs: Sequence[float]) -> tuple[Family, Tensors]:
        """One model's new family, and the new values of the tensors that are the same in all its rungs."""
        old = self._families[rungs[0]]
        builder, base = FamilyBuilder(self.shapes, old.rungs, Workspace().host_store), {}
        for name in self.shapes:
            for rung in rungs:
                builder.add(self.names[rung], name, self.tensor(rung, name), self.mask(rung, name))
        others = {name for kept in self._kept.values() for name in kept} | set(old.overrides)
        for name in sorted(others - self.shapes.keys()):
            tensors = [self.tensor(rung, name) for rung in rungs]
            if all(tensor is tensors[0] or torch.equal(tensor, tensors[0]) for tensor in tensors):
                base[name] = tensors[0].cpu()
            else:
                for rung, tensor in zip(rungs, tensors, strict=True):
                    builder.add(self.names[rung], name, tensor, None)
        return builder.build(self._device), base

    def save(self, checkpoint: str | os.PathLike[str], log: dict[str, object]) -> None:
        folder = Path(checkpoint, CHECKPOINT_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        files = {key: write_shards(folder, f"kept-{key}", kept.items()) for key, kept in self._kept.items()}
        (folder / _INDEX_FILE).write_text(json.dumps({"log": log, "files": files}), encoding="utf-8")

    def restore(self, checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
        """Returns the log that was saved."""
        folder = Path(checkpoint, CHECKPOINT_FOLDER)
        index = read_index(checkpoint)
        # Copies, because old checkpoints are deleted.
        self._kept = {key: dict(_copies(read_shards(folder.joinpath, files))) for key, files in index["files"].items()}
        return index["log"]

    def _decode_bits(self, rung: float) -> Tensors:
        family = self._families[rung]
        return {name: family.packed_mask(self.names[rung], name, self._device).cpu() for name in self.shapes}

    def _fetch_bits(self, rung: float) -> Tensors:
        return {name: bits.to(self._device) for name, bits in self._waiting_bits(rung).items()}


def read_index(checkpoint: str | os.PathLike[str]) -> dict[str, Any]:
    return json.loads(Path(checkpoint, CHECKPOINT_FOLDER, _INDEX_FILE).read_bytes())


def _copies(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor.clone()) for name, tensor in tensors.items())
