"""A family's tensors as safetensors files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..errors import LadderError
from ..store import Tensors
from .family import Family, Part
from .manifest import Manifest, RungFiles
from .verify import VerifiedParts

#: Gives the local path of a file of the family, downloading it if need be.
Fetch = Callable[[str], Path]

SHARD_BYTES = 2 << 30


def write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Write one shard at a time, so that no more than that is held. Returns the files' names."""
    names: list[str] = []
    shard: Tensors = {}
    size = 0

    def flush() -> None:
        names.append(f"{stem}-{len(names) + 1:05d}.safetensors")
        (folder / names[-1]).parent.mkdir(exist_ok=True)
        save_file(shard, folder / names[-1])
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    flush()
    return names


def read_shards(fetch: Fetch, names: Sequence[str]) -> Tensors:
    """The tensors are mapped, not read: they cost no memory until used."""
    tensors: Tensors = {}
    for name in names:
        try:
            tensors |= load_file(fetch(name))
        except (SafetensorError, RuntimeError, KeyError) as error:
            raise LadderError(f"The family's file {name} is damaged: {error}") from None
    return tensors


def write_rungs(family: Family, folder: Path, subfolder: str, like: Mapping[str, Tensor]) -> list[RungFiles]:
    """Write every rung, with values in the dtypes of the tensors in `like`."""
    rungs = []
    for sparsity in family.sparsities:
        stem = f"{subfolder}/rung-{sparsity}"
        positions = ((name, family.part(sparsity, name, "positions")) for name in family.shapes)
        values = ((name, family.part(sparsity, name, "values").to(like[name].dtype)) for name in family.names)
        rungs.append(
            RungFiles(
                sparsity,
                write_shards(folder, f"{stem}-positions", positions),
                write_shards(folder, f"{stem}-values", values),
            )
        )
    return rungs


class StoredParts:
    """Opens a rung's files when they are first needed."""

    def __init__(self, rungs: Sequence[RungFiles], fetch: Fetch) -> None:
        self._rungs = {rung.sparsity: rung for rung in rungs}
        self._fetch = fetch
        self._opened: dict[tuple[float, Part], Tensors] = {}

    def __call__(self, sparsity: float, name: str, part: Part) -> Tensor:
        tensors = self.open(sparsity, part)
        if name not in tensors:
            raise LadderError(f"The family is damaged: rung {sparsity} lacks the {part} of {name}.")
        return tensors[name]

    def open(self, sparsity: float, part: Part) -> Tensors:
        if (sparsity, part) not in self._opened:
            self._opened[sparsity, part] = read_shards(self._fetch, getattr(self._rungs[sparsity], part))
        return self._opened[sparsity, part]


def open_family(manifest: Manifest, fetch: Fetch, eagerly: bool) -> Family:
    """With `eagerly`, every file is mapped now, so the family survives its folder being replaced."""
    parts = StoredParts(manifest.rungs, fetch)
    sparsities = tuple(sorted(rung.sparsity for rung in manifest.rungs))
    for sparsity in sparsities if eagerly else ():
        parts.open(sparsity, "positions")
        parts.open(sparsity, "values")
    unchecked = Family(sparsities, manifest.shapes, parts, manifest.shared_values, tuple(manifest.overrides))
    return replace(unchecked, part=VerifiedParts(unchecked))
