"""Where a run keeps its large tensors, so that the algorithms need not know."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, MutableMapping
from itertools import count
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]


class Store(MutableMapping[str, Tensors]):
    """Named bundles of tensors. `home` is a device or a folder; bundles are read back onto `device`.

    A bundle that is read may be a copy or the stored one: write it back after changing it.
    """

    def __init__(self, home: torch.device | Path, device: torch.device) -> None:
        self._device = device
        self._entries: dict[str, Tensors | Path] = {}
        self._serial = count()
        if isinstance(home, Path):
            home.mkdir(parents=True, exist_ok=True)
            home = Path(tempfile.mkdtemp(prefix="hf-ladder-", dir=home))
            weakref.finalize(self, shutil.rmtree, home, ignore_errors=True)
        self._home = home

    def __setitem__(self, name: str, tensors: Tensors) -> None:
        if name in self:
            del self[name]
        if isinstance(self._home, Path):
            path = self._home / f"{next(self._serial)}.safetensors"
            save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
            self._entries[name] = path
        else:
            self._entries[name] = {key: tensor.contiguous().to(self._home) for key, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Tensors:
        entry = self._entries[name]
        tensors = load_file(entry) if isinstance(entry, Path) else entry
        return {key: tensor.to(self._device) for key, tensor in tensors.items()}

    def __delitem__(self, name: str) -> None:
        entry = self._entries.pop(name)
        if isinstance(entry, Path):
            entry.unlink()

    def clear(self) -> None:
        for name in list(self):  # the inherited method would read each bundle first
            del self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
