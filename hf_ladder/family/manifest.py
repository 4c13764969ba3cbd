"""`ladder.json`: what a saved family holds, and in which files."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any, Self

from hf_ladder.errors import LadderError
from hf_ladder.family.original import FOLDER, is_carried
from hf_ladder.rung_names import RungName
from hf_ladder.utils.typed_json import check_json

MANIFEST_FILE = "ladder.json"
FORMAT_VERSION = 3

_MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class RungFiles:
    sparsity: float
    positions: list[str]
    values: list[str]


@dataclass(frozen=True)
class OriginalFiles:
    """Where a family keeps what it carries of its base checkpoint. Loading a rung downloads none of it."""

    files: list[str] = field(default_factory=list)
    #: The files of the tensors that the model does not load.
    tensors: list[str] = field(default_factory=list)
    tensor_names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Manifest:
    shapes: dict[str, tuple[int, ...]]
    overrides: list[str]
    #: The targets and overrides that every rung holds as codes.
    quantized: list[str]
    shared_values: bool
    #: The files of the tensors that are the same in every rung.
    base: list[str]
    #: Largest first. The report has their names, in the same order.
    rungs: list[RungFiles]
    #: The config, tokenizer and report files.
    metadata: list[str]
    has_tokenizer: bool
    #: Of the tensors in each safetensors file. Format 1 has none.
    checksums: dict[str, str]
    original: OriginalFiles

    @property
    def files(self) -> list[str]:
        return [
            *self.metadata,
            *self.base,
            *self.original.files,
            *self.original.tensors,
            *(name for rung in self.rungs for name in rung.positions + rung.values),
        ]

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    def needed_bytes(self, sizes: Mapping[str, int], names: Iterable[RungName]) -> dict[RungName, int]:
        """How much loading each rung reads, given the size of each file."""
        needed = {}
        for place, name in enumerate(names):
            files = [*self.metadata, *self.base, *self.rungs[place].positions, *self.rungs[place].values]
            for later in self.rungs[place + 1 :]:
                files += later.positions + later.values if self.shared_values else later.positions
            needed[name] = sum(sizes[file] for file in files)
        return needed

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
            content = json.loads(path.read_bytes())
            content = _in_current_format(content)
            check_json(content, cls, MANIFEST_FILE)
            _require_known(content, cls)
            for rung in content["rungs"]:
                _require_known(rung, RungFiles)

            _require_known(content["original"], OriginalFiles)
            content["shapes"] = {name: tuple(shape) for name, shape in content["shapes"].items()}
            content["rungs"] = [RungFiles(**rung | {"sparsity": float(rung["sparsity"])}) for rung in content["rungs"]]
            content["original"] = OriginalFiles(**content["original"])
            manifest = cls(**content)
            manifest._check()
        except LadderError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise LadderError(f"{path} is damaged: {error!r}") from None
        return manifest

    def _check(self) -> None:
        for name in self.files:
            parts = PurePosixPath(name).parts
            if not parts or name.startswith("/") or ".." in parts or set(name) & set("\\:") or not name.isprintable():
                raise LadderError(f"{MANIFEST_FILE} names a file outside the family: {name!r}.")
        if strange := [name for name in self.original.files if not is_carried(name.removeprefix(f"{FOLDER}/"))]:
            raise ValueError(f"{strange[0]!r} is not among the files that a family carries of its base")
        sparsities = [rung.sparsity for rung in self.rungs]
        if not sparsities or sparsities != sorted(sparsities) or not all(0 <= each < 1 for each in sparsities):
            raise ValueError("its rungs must have sparsities in [0, 1) that never fall")
        if len(set(self.files)) < len(self.files):
            raise ValueError("it names a file twice")
        if not self.shapes or self.shapes.keys() & set(self.overrides):
            raise ValueError("it must have targets, and none may be an override too")
        is_whole = self.shapes.keys() <= set(self.quantized) <= {*self.shapes, *self.overrides}
        if self.quantized and (self.shared_values or not is_whole):
            raise ValueError("if it is quantized, every rung must have its own codes for all the targets")


def _in_current_format(content: dict[str, Any]) -> dict[str, Any]:
    version = content.pop("format_version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{version!r} is no format version")
    if version > FORMAT_VERSION:
        raise _from_a_newer_version(f"has format version {version}")
    if version == 1:  # format 2 differs from 3 only in its report
        content |= {"checksums": {}, "original": asdict(OriginalFiles()), "quantized": []}
    return content


def _require_known(content: dict[str, object], kind: type) -> None:
    if unknown := content.keys() - {each.name for each in fields(kind)}:
        raise _from_a_newer_version(f"has the key {min(unknown)!r} in {MANIFEST_FILE}")


def _from_a_newer_version(sign: str) -> LadderError:
    return LadderError(f"The family {sign}, which this hf-ladder does not know: upgrade it.")
