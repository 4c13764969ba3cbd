"""`ladder.json`: what a saved family holds, and in which files."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from ..errors import LadderError
from .schema import check_shape

MANIFEST_FILE = "ladder.json"
FORMAT_VERSION = 1
_MAX_BYTES = 16 << 20
_SHAPE = {
    "shapes": {str: [int]},
    "overrides": [str],
    "shared_values": bool,
    "base": [str],
    "rungs": [{"sparsity": int | float, "positions": [str], "values": [str]}],
    "metadata": [str],
    "has_tokenizer": bool,
}


@dataclass(frozen=True)
class RungFiles:
    sparsity: float
    positions: list[str]
    values: list[str]


@dataclass(frozen=True)
class Manifest:
    shapes: dict[str, tuple[int, ...]]
    overrides: list[str]
    shared_values: bool
    #: The files of the tensors that are the same in every rung.
    base: list[str]
    rungs: list[RungFiles]
    #: The config, tokenizer and report files.
    metadata: list[str]
    has_tokenizer: bool

    @property
    def files(self) -> list[str]:
        return [
            *self.metadata,
            *self.base,
            *(name for rung in self.rungs for name in rung.positions + rung.values),
        ]

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    def needed_files(self, sparsity: float) -> list[str]:
        """What loading a rung reads."""
        sparser = [rung for rung in self.rungs if rung.sparsity >= sparsity]
        values = (name for rung in sparser if self.shared_values or rung.sparsity == sparsity for name in rung.values)
        return [*self.metadata, *self.base, *(name for rung in sparser for name in rung.positions), *values]

    def needed_bytes(self, sizes: Mapping[str, int]) -> dict[float, int]:
        return {rung.sparsity: sum(sizes[name] for name in self.needed_files(rung.sparsity)) for rung in self.rungs}

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
            content = json.loads(path.read_bytes())
            if (version := content.pop("format_version")) != FORMAT_VERSION:
                raise LadderError(
                    f"The family has format version {version!r}, and this hf-ladder reads {FORMAT_VERSION}: upgrade it."
                )
            check_shape(content, _SHAPE, MANIFEST_FILE)
            content["shapes"] = {name: tuple(shape) for name, shape in content["shapes"].items()}
            content["rungs"] = [RungFiles(**r | {"sparsity": float(r["sparsity"])}) for r in content["rungs"]]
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
        sparsities = {rung.sparsity for rung in self.rungs}
        if not 0 < len(sparsities) == len(self.rungs) or not all(0 <= sparsity < 1 for sparsity in sparsities):
            raise ValueError("its rungs must be different sparsities in [0, 1)")
        if len(set(self.files)) < len(self.files):
            raise ValueError("it names a file twice")
        if not self.shapes or self.shapes.keys() & set(self.overrides):
            raise ValueError("it must have targets, and none may be an override too")
