"""`ladder.json`: what a saved family holds, and in which files."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from ..errors import LadderError
from ..sparsity import parse_sparsity

MANIFEST_FILE = "ladder.json"
REPORT_FILE = "ladder_report.json"
FORMAT_VERSION = 1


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

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            if (version := content.pop("format_version")) != FORMAT_VERSION:
                raise LadderError(
                    f"The family has format version {version}, and this hf-ladder reads {FORMAT_VERSION}: upgrade it."
                )
            content["shapes"] = {name: tuple(map(int, shape)) for name, shape in content["shapes"].items()}
            content["rungs"] = [RungFiles(**r | {"sparsity": parse_sparsity(r["sparsity"])}) for r in content["rungs"]]
            manifest = cls(**content)
            for name in manifest.files:
                parts = PurePosixPath(name).parts
                if not parts or parts[0] == "/" or ".." in parts or set(name) & set("\\:"):
                    raise LadderError(f"{MANIFEST_FILE} names a file outside the family: {name!r}.")
            if not manifest.rungs:
                raise ValueError("it has no rungs")
        except LadderError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise LadderError(f"{path} is damaged: {error!r}") from None
        return manifest


def read_report(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
        return {key: report[key] for key in ("model", "rungs", "runs")} | report
    except (ValueError, KeyError, TypeError) as error:
        raise LadderError(f"{path} is damaged: {error!r}") from None
