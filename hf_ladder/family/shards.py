"""A family's tensors as safetensors files."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.family.family import Family
from hf_ladder.family.manifest import Manifest, RungFiles
from hf_ladder.family.original import FOLDER, Original
from hf_ladder.family.verify import VerifiedSections
from hf_ladder.utils.bits import raw_bytes
from hf_ladder.utils.tensor_store import Tensors, as_tensors

#: Gives the local path of a file of the family, downloading it if need be.
Fetch = Callable[[str], Path]

SHARD_BYTES = 2 << 30


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of each tensor's name, dtype, shape and bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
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

    def values(sparsity: float) -> Iterator[tuple[str, Tensor]]:
        for name in family.names:
            if name in family.quantized:
                for part, tensor in as_tensors(family.packed(sparsity, name)).items():
                    yield _key(name, part), tensor
            else:
                yield name, family.section(sparsity, name, "values").to(like[name].dtype)

    rungs = []
    for sparsity in family.sparsities:
        stem = f"rung-{sparsity}"
        positions = ((name, family.section(sparsity, name, "positions")) for name in family.shapes)
        files = write(f"{stem}-positions", positions), write(f"{stem}-values", values(sparsity))
        rungs.append(RungFiles(sparsity, *files))
    return rungs


def _key(name: str, section: str) -> str:
    """The parts of a tensor's codes lie side by side in the values files."""
    return name if section in ("positions", "values") else f"{name}.{section}"


class StoredShards:
    """Some of a family's files. They are mapped when first needed, and checked when first read."""

    def __init__(self, names: Sequence[str], fetch: Fetch, checksums: Mapping[str, str]) -> None:
        self._names, self._fetch, self._checksums = names, fetch, checksums
        self._open: dict[str, Any] = {}

    def map_now(self) -> None:
        """Its tensors are not made yet, since that brings a page or more of each into memory."""
        for name in self._names:
            if name not in self._open:
                with _reading(name):
                    self._open[name] = safe_open(self._fetch(name), framework="pt")

    def __getstate__(self) -> dict[str, object]:
        if not self._open:
            return vars(self)
        # An open file cannot be pickled. An empty tensor has the address of the next, which torch.save refuses.
        tensors = {name: tensor if tensor.numel() else tensor.clone() for name, tensor in self._checked.items()}
        return vars(self) | {"_checked": tensors, "_open": {}}

    @cached_property
    def _checked(self) -> Tensors:
        self.map_now()
        found: Tensors = {}
        for name in self._names:
            with _reading(name):
                tensors = self._open[name].get_tensors()
            found |= tensors
            if self._checksums and checksum(tensors) != self._checksums.get(name):
                raise LadderError(
                    f"The family's file {name} is damaged: its checksum differs. Copy or download it again."
                )
        return found

    def read(self) -> Tensors:
        return dict(self._checked)

    def get(self, name: str) -> Tensor | None:
        return self._checked.get(name)


class StoredSections:
    def __init__(self, manifest: Manifest, fetch: Fetch) -> None:
        self.shards = {
            (rung.sparsity, section): StoredShards(getattr(rung, section), fetch, manifest.checksums)
            for rung in manifest.rungs
            for section in ("positions", "values")
        }

    def __call__(self, sparsity: float, name: str, section: str) -> Tensor:
        files = self.shards[sparsity, "positions" if section == "positions" else "values"]
        if (tensor := files.get(_key(name, section))) is None:
            raise LadderError(f"The family is damaged: rung {sparsity} lacks the {section} of {name}.")
        return tensor


def open_family(manifest: Manifest, fetch: Fetch, eagerly: bool) -> Family:
    """With `eagerly`, every file is mapped now, so the family survives its files being deleted or saved over."""
    sections = StoredSections(manifest, fetch)
    if eagerly:
        for files in sections.shards.values():
            files.map_now()
    sparsities = tuple(sorted(rung.sparsity for rung in manifest.rungs))
    overrides, quantized = tuple(manifest.overrides), frozenset(manifest.quantized)
    unchecked = Family(sparsities, manifest.shapes, sections, manifest.shared_values, overrides, quantized)
    return replace(unchecked, section=VerifiedSections(unchecked))


def open_original(manifest: Manifest, fetch: Fetch, eagerly: bool) -> Original | None:
    stored = manifest.original
    if not stored.files:
        return None
    unloaded = StoredShards(stored.tensors, fetch, manifest.checksums)
    files: Callable[[], dict[str, bytes]] = partial(_read_original_files, stored.files, fetch)
    if eagerly:
        unloaded.map_now()
        files = partial(dict, files())
    return Original(tuple(stored.tensor_names), files, unloaded.read)


def _read_original_files(names: Sequence[str], fetch: Fetch) -> dict[str, bytes]:
    return {name.removeprefix(f"{FOLDER}/"): fetch(name).read_bytes() for name in names}
