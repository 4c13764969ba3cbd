"""Writing a folder so that a crash leaves what was there before, or all that is new."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import LadderError

#: Begins the names of the working files that hf_ladder keeps inside a folder that it is to fill.
WORKING_PREFIX = ".hf-ladder-"


def is_vacant(folder: Path, allowed: Collection[str] = ()) -> bool:
    """Whether the folder is absent or empty, leaving aside working files and entries that match `allowed`."""
    if not folder.is_dir():
        return not folder.exists()
    return all(any(map(entry.match, (f"{WORKING_PREFIX}*", *allowed))) for entry in folder.iterdir())


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise LadderError(f"Cannot write to {folder}: {error.strerror}.") from None


@contextmanager
def staged(folder: Path, seal: str, replaces: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, and afterwards move its entries into `folder`, the file `seal` last.

    Readers go by the seal, so its rename is the moment of the save. Only then are the entries in `replaces`
    deleted. Staging happens inside `folder`, which may be a mount point or hold files of the user's own.
    """
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{WORKING_PREFIX}staging-", dir=folder) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        names: list[str] = []
        try:
            yield new
            _flush(new)
            names = sorted((entry.name for entry in new.iterdir()), key=lambda name: name == seal)
            for name in names:
                if (folder / name).is_dir():
                    (folder / name).rename(old / name)
                elif (folder / name).exists():
                    shutil.copy2(folder / name, old / name)
                (new / name).replace(folder / name)
        except BaseException:
            if not names or (new / seal).exists():
                _roll_back(folder, names, new, old)
                if created:
                    shutil.rmtree(folder)
            raise
        for name in set(replaces) - set(names):
            if (folder / name).exists():
                (folder / name).rename(old / name)


def _flush(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _roll_back(folder: Path, names: list[str], new: Path, old: Path) -> None:
    for name in names:
        if not (new / name).exists():
            (folder / name).rename(new / name)
        if (old / name).exists() and not (folder / name).exists():
            (old / name).rename(folder / name)


def displaced(folder: Path, seal: str) -> dict[str, Path]:
    """The files that killed saves had replaced before their seal. They belong with the seal that is there."""
    sealed_at = (folder / seal).stat().st_mtime_ns
    unsealed = {path: path.stat().st_mtime_ns for path in folder.glob(f"{WORKING_PREFIX}staging-*/new/{seal}")}
    found: dict[str, Path] = {}
    for path in sorted((path for path, time in unsealed.items() if time >= sealed_at), key=unsealed.__getitem__):
        for old in (path.parents[1] / "old").glob("*"):
            if not (path.parent / old.name).exists():
                found.setdefault(old.name, old)
    return found
