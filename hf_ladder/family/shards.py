"""A family's tensors as safetensors files."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.family.family import Family
from hf_ladder.family.manifest import Manifest, RungFiles
from hf_ladder.family.verify import VerifiedSections
from hf_ladder.rung_names import RungName, Rungs, file_stem
from hf_ladder.utils.bits import raw_bytes
from hf_ladder.utils.tensor_store import Tensors, as_tensors

#: Gives the local path of a file of the family, downloading it if need be.
Fetch = Callable[[str], Path]

SHARD_BYTES = 2 << 30


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of each tensor's name, dtype, shape and bytes, in the order of the names."""
    return _checksum(tensors, tensors.__getitem__)


def _checksum(names: Iterable[str], read: Callable[[str], Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(names):
        tensor = read(name)
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def shards(stem: str, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensors]]:
    """Each file's name and tensors, one at a time, so that no more than that is held."""
    shard: Tensors = {}
    size, number = 0, 1
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield f"{stem}-{number:05d}.safetensors", shard
            shard, size, number = {}, 0, number + 1
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield f"{stem}-{number:05d}.safetensors", shard


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Returns the files' names."""
    return [_write(folder, name, shard) for name, shard in shards(stem, tensors)]


def _write(folder: Path, name: str, shard: Tensors) -> str:
    (folder / name).parent.mkdir(exist_ok=True)
    save_file(shard, folder / name)
    return name


class ShardWriter:
    """Writes a family's tensors and notes their checksums. With no `folder`, it only notes them."""

    def __init__(self, folder: Path | None, subfolder: str) -> None:
        self._folder, self._subfolder = folder, subfolder
        self.checksums: dict[str, str] = {}

    def __call__(self, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
        names = []
        for name, shard in shards(f"{self._subfolder}/{stem}", tensors):
            self.checksums[name] = checksum(shard)
            names.append(name if self._folder is None else _write(self._folder, name, shard))
        return names


def read_shards(fetch: Fetch, names: Sequence[str]) -> Tensors:
    """The tensors are mapped, not read: they cost no memory until used."""
    tensors: Tensors = {}
    for name in names:
        with _reading(name):
            tensors |= load_file(fetch(name))
    return tensors


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, KeyError) as error:
        raise LadderError(f"The family's file {name} is damaged: {error}") from None


def write_rungs(family: Family, write: ShardWriter, like: Mapping[str, Tensor]) -> list[RungFiles]:
    """Write every rung, with values in the dtypes of the tensors in `like`."""

    def values(rung: RungName) -> Iterator[tuple[str, Tensor]]:
        for name in family.names:
            if name in family.quantized:
                for part, tensor in as_tensors(family.packed(rung, name)).items():
                    yield _key(name, part), tensor
            else:
                yield name, family.section(rung, name, "values").to(like[name].dtype)

    rungs = []
    for rung, sparsity in family.rungs.items():
        positions = ((name, family.section(rung, name, "positions")) for name in family.shapes)
        files = write(f"{file_stem(rung)}-positions", positions), write(f"{file_stem(rung)}-values", values(rung))
        rungs.append(RungFiles(sparsity, *files))
    return rungs


def _key(name: str, section: str) -> str:
    """The parts of a tensor's codes lie side by side in the values files."""
    return name if section in ("positions", "values") else f"{name}.{section}"


class _OpenFile:
    """One of a family's files. Each tensor that is read is a copy, so writing over the file changes no model.

    The file is checked against its checksum before the first read, and again if it has been written to since.
    """

    def __init__(self, name: str, path: Path, expected: str | None) -> None:
        """`expected` is None in a family that has no checksums."""
        self._name, self._expected = name, expected
        with _reading(name):
            self._tensors = safe_open(path, framework="pt", backend="pread")
        self.names = frozenset(self._tensors.keys())
        # The path may come to name another file, while this one stays open.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened_as = self._stamp()
        self._checked_as = self._opened_as if expected is None else None

    def read(self, name: str) -> Tensor:
        if (stamp := self._stamp()) != self._checked_as:
            if self._expected is None or _checksum(self.names, self._read) != self._expected:
                raise self._error("its checksum differs")
            self._checked_as = stamp
        tensor = self._read(name)
        if self._stamp() != stamp:
            raise self._error("it changed while it was read")
        return tensor

    def _read(self, name: str) -> Tensor:
        try:
            return self._tensors.get_tensor(name)
        except (SafetensorError, RuntimeError, OSError) as error:
            raise self._error(str(error)) from None

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _error(self, sign: str) -> LadderError:
        if self._stamp() != self._opened_as:
            return LadderError(f"The family's file {self._name} was written over after it was loaded: load it again.")
        return LadderError(f"The family's file {self._name} is damaged: {sign}. Copy or download it again.")


class StoredShards:
    """Some of a family's files. They are opened when first needed, and none of their tensors stays in memory."""

    def __init__(self, names: Sequence[str], fetch: Fetch, checksums: Mapping[str, str]) -> None:
        self._names, self._fetch, self._checksums = names, fetch, checksums
        self._files: list[_OpenFile] = []
        #: The tensors themselves, in a copy that was pickled.
        self._held: Tensors | None = None

    def open(self) -> list[_OpenFile]:
        if not self._files:
            self._files = [
                _OpenFile(name, self._fetch(name), self._checksums.get(name, "") if self._checksums else None)
                for name in self._names
            ]
        return self._files

    def read(self) -> Tensors:
        if self._held is not None:
            return dict(self._held)
        return {name: file.read(name) for file in self.open() for name in sorted(file.names)}

    def get(self, name: str) -> Tensor | None:
        if self._held is not None:
            return self._held.get(name)
        return next((file.read(name) for file in self.open() if name in file.names), None)

    def __getstate__(self) -> dict[str, object]:
        # An open file cannot be pickled.
        return vars(self) | {"_held": self.read(), "_files": []} if self._files else vars(self)


def open_family(manifest: Manifest, rungs: Rungs, fetch: Fetch, eagerly: bool) -> Family:
    """A family that reads its files when asked. Opened `eagerly`, it survives their being deleted or saved over."""
    stored = {
        (rung, kind): StoredShards(getattr(files, kind), fetch, manifest.checksums)
        for rung, files in zip(rungs, manifest.rungs, strict=True)
        for kind in ("positions", "values")
    }
    if eagerly:
        for files in stored.values():
            files.open()
    section, overrides = partial(_read_section, stored), tuple(manifest.overrides)
    unchecked = Family(
        rungs, manifest.shapes, section, manifest.shared_values, overrides, frozenset(manifest.quantized)
    )
    return replace(unchecked, section=VerifiedSections(unchecked))


def _read_section(
    stored: Mapping[tuple[RungName, str], StoredShards], rung: RungName, name: str, section: str
) -> Tensor:
    files = stored[rung, "positions" if section == "positions" else "values"]
    if (tensor := files.get(_key(name, section))) is None:
        raise LadderError(f"The family is damaged: rung {rung} lacks the {section} of {name}.")
    return tensor
