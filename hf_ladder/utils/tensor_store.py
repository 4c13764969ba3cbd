"""Where a run keeps its large tensors, so that the algorithms need not know."""

import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
from filelock import BaseFileLock, FileLock
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.utils.atomic import write_errors

Tensors = dict[str, Tensor]

_FOLDER_PREFIX = "hf-ladder-"
#: A store holds this lock in its folder for as long as it lives. Some shared disks do not share their locks, so each
#: machine has its own name for it, and leaves the others' folders alone.
_LOCK_FILE = f"in-use-on-{socket.gethostname()}.lock"
#: As an `offload`, these are more likely mistakes than the names of folders.
_NOT_FOLDERS = ("cpu", "cuda", "gpu", "none", "off")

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
            home = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=home))
            lock = FileLock(home / _LOCK_FILE, thread_local=False)
            lock.acquire()
            weakref.finalize(self, _remove_folder, home, lock)
        self._home = home

    def __setitem__(self, name: str, bundle: Bundle) -> None:
        tensors = as_tensors(bundle)
        if name in self:
            del self[name]
        if isinstance(self._home, Path):
            path = self._home / f"{next(self._serial)}.safetensors"
            with write_errors(self._home.parent):
                save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
            self._entries[name] = path
        else:
            home = self._home or self._device_of(name)
            self._entries[name] = {key: tensor.contiguous().to(home) for key, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Bundle:
        entry = self._entries[name]
        # Read and not mapped, since Windows cannot delete a file that is mapped.
        tensors = load_file(entry, backend="pread") if isinstance(entry, Path) else entry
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


def _remove_folder(folder: Path, lock: BaseFileLock) -> None:
    lock.release()
    shutil.rmtree(folder, ignore_errors=True)


class Resumable:
    """A part of a run that a checkpoint can save and restore."""

    #: The attributes that change as the run goes on. Each is plain JSON, a `Store`, or itself `Resumable`.
    saved: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        """Collect the saved attributes. Those of a part of it get dotted names, as in torch."""
        state: dict[str, Any] = {}
        for name in self.saved:
            value = getattr(self, name)
            if isinstance(value, Resumable):
                state |= {f"{name}.{key}": inner for key, inner in value.state_dict().items()}
            else:
                state[name] = value
        return state

    def load_state_dict(self, state: Mapping[str, Any], prefix: str = "") -> None:
        for name in self.saved:
            value = getattr(self, name)
            if isinstance(value, Resumable):
                value.load_state_dict(state, f"{prefix}{name}.")
            elif isinstance(value, Store):
                value.update(state[prefix + name])
            else:
                setattr(self, name, state[prefix + name])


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
        if isinstance(self.offload, str) and self.offload != "cpu" and self.offload.lower() in _NOT_FOLDERS:
            raise LadderError(f"offload takes 'cpu' or a folder. For a folder of that name, write ./{self.offload}.")

    def remove_leftovers(self) -> None:
        """Delete the stores of killed runs, which could not delete their own."""
        for file in self.folder.glob(f"{_FOLDER_PREFIX}*/{_LOCK_FILE}") if self.folder else ():
            # An empty store may be so new that it has not taken its lock yet.
            if any(file.parent.glob("*.safetensors")):
                lock = FileLock(file)
                with suppress(OSError):  # it is in use, or another user's
                    lock.acquire(blocking=False)
                    _remove_folder(file.parent, lock)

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
