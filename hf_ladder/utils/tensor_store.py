"""Where a run keeps its large tensors, so that the algorithms need not know."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_ladder.errors import LadderError

Tensors = dict[str, Tensor]

#: A dict of tensors. Most are TypedDicts, which name their keys.
Bundle = TypeVar("Bundle", bound=Mapping[str, object])


def as_tensors(bundle: Mapping[str, object]) -> Tensors:
    """For code that handles any bundle. To a type checker, a TypedDict of tensors is not a dict of them."""
    return cast(Tensors, bundle)


class Store(MutableMapping[str, Bundle]):
    """Named bundles of tensors. `home` is a device or a folder; bundles are read back onto `device`.

    `device` may be given for each name, with the CPU for other names. With no `home`, bundles are kept there.

    A bundle that is read may be a copy or the stored one: write it back after changing it.
    """

    def __init__(self, home: torch.device | Path | None, device: torch.device | Mapping[str, torch.device]) -> None:
        self._device = device
        self._entries: dict[str, Tensors | Path] = {}
        self._serial = count()
        if isinstance(home, Path):
            home.mkdir(parents=True, exist_ok=True)
            home = Path(tempfile.mkdtemp(prefix="hf-ladder-", dir=home))
            weakref.finalize(self, shutil.rmtree, home, ignore_errors=True)
        self._home = home

    def __setitem__(self, name: str, bundle: Bundle) -> None:
        tensors = as_tensors(bundle)
        if name in self:
            del self[name]
        if isinstance(self._home, Path):
            path = self._home / f"{next(self._serial)}.safetensors"
            save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
            self._entries[name] = path
        else:
            home = self._home or self._device_of(name)
            self._entries[name] = {key: tensor.contiguous().to(home) for key, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Bundle:
        entry = self._entries[name]
        tensors = load_file(entry) if isinstance(entry, Path) else entry
        return cast(Bundle, {key: tensor.to(self._device_of(name)) for key, tensor in tensors.items()})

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

    def _device_of(self, name: str) -> torch.device:
        return self._device.get(name, torch.device("cpu")) if isinstance(self._device, Mapping) else self._device


@dataclass(frozen=True)
class Workspace:
    """Where a run's stores are."""

    #: "cpu" or a folder. With None, what is in constant use stays beside the model.
    offload: str | os.PathLike[str] | None = None
    #: Where each bundle is used.
    devices: Mapping[str, torch.device] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.offload is not None and not (self.offload and isinstance(self.offload, str | os.PathLike)):
            raise LadderError(f"offload must be None, 'cpu' or a folder, got {self.offload!r}.")

    @property
    def offloads(self) -> bool:
        return self.offload is not None

    @property
    def folder(self) -> Path | None:
        return None if self.offload is None or self.offload == "cpu" else Path(self.offload).expanduser()

    def working_store(self) -> Store[Any]:
        return Store(self._home if self.offloads else None, self.devices)

    def host_store(self) -> Store[Any]:
        """For what is seldom read."""
        return Store(self._home, torch.device("cpu"))

    @property
    def _home(self) -> torch.device | Path:
        return self.folder or torch.device("cpu")
