"""Writing a folder so that a crash leaves what was there before, or all that is new. Writers take turns."""

import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from hf_ladder.errors import LadderError

logger = logging.getLogger(__name__)

#: Begins the names of the working files that hf_ladder keeps inside a folder that it is to fill.
WORKING_PREFIX = ".hf-ladder-"
LOCK_FILE = f"{WORKING_PREFIX}lock"
_STAGING = f"{WORKING_PREFIX}staging-"
_DISCARDED = f"{WORKING_PREFIX}discarded-"
#: In a staging folder: the entries that are being moved into place, the index last.
_PLAN_FILE = "moves.json"


def is_vacant(folder: Path, allowed: Collection[str] = ()) -> bool:
    """Whether the folder is absent or empty, but for working files, a killed save's, and those that match `allowed`."""
    if not folder.is_dir():
        return not folder.exists()
    undone = {name for scratch in folder.glob(f"{_STAGING}*") for name in _added_by(scratch)}
    entries = [entry for entry in folder.iterdir() if entry.name not in undone]
    return all(any(map(entry.match, (f"{WORKING_PREFIX}*", *allowed))) for entry in entries)


def nearest_existing(folder: Path) -> Path:
    """The folder itself, or the one that it would be made in."""
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError as error:
        raise LadderError(f"Cannot write to {folder}: {error.strerror}.") from None


@contextmanager
def taking_turns(folder: Path, waits: bool = True) -> Iterator[None]:
    """Wait for other writers, and undo what a killed one left. After an error, no new, empty folder is left."""
    check_writable(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    # A thread that holds it may take it again.
    lock = FileLock(folder.resolve() / LOCK_FILE, is_singleton=True)
    try:
        held = lock.acquire(blocking=waits)
    except Timeout:
        raise LadderError(f"Another run is using {folder}: wait for it, or choose another folder.") from None
    with held:
        if lock.lock_counter == 1:
            _recover(folder)
        try:
            yield
        except BaseException:
            if is_new and [entry.name for entry in folder.iterdir()] == [LOCK_FILE]:
                shutil.rmtree(folder, ignore_errors=True)
            raise


@contextmanager
def write_errors(folder: Path) -> Iterator[None]:
    """Raise an OSError for a full disk, which safetensors reports in its own way, and tokenizers as an Exception."""
    try:
        yield
    except Exception as error:
        if type(error) is Exception or isinstance(error, SafetensorError):
            raise OSError(f"Cannot write to {folder}: {error}") from error
        raise


@contextmanager
def staged(folder: Path, index: str, replaces: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, and afterwards move its entries into `folder`, the file `index` last.

    The index is the file that tells readers what the folder holds, so its rename is the moment of the save. Only
    then are the entries in `replaces` deleted. Staging happens inside `folder`, which may be a mount point or
    hold files of the user's own.
    """
    with taking_turns(folder), tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name:
        scratch = Path(name)
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        with write_errors(folder):
            yield new
        names = sorted((entry.name for entry in new.iterdir()), key=lambda name: name == index)
        (scratch / _PLAN_FILE).write_text(json.dumps(names), encoding="utf-8")
        flush(scratch)
        try:
            for name in names:
                _set_aside(folder / name, old)
                (new / name).replace(folder / name)
        except BaseException:
            _roll_back(folder, scratch)
            raise
        for name in set(replaces) - set(names):
            try:
                (folder / name).rename(old / name)
            except FileNotFoundError:
                pass
            except PermissionError:  # Windows moves no file that is open, as those of a loaded family are
                logger.warning("%s is no longer needed, but is in use. Delete it afterwards.", folder / name)


def discard(folder: Path) -> None:
    """Delete a folder, if it is there. It is renamed first, so that a kill cannot leave a part of it under its name."""
    with suppress(FileNotFoundError):
        folder.rename(folder.with_name(f"{_DISCARDED}{uuid.uuid4().hex}"))
    for remains in folder.parent.glob(f"{_DISCARDED}*"):
        shutil.rmtree(remains, ignore_errors=True)


def _set_aside(path: Path, old: Path) -> None:
    """Keep an entry that is about to be replaced. A file is copied, so that readers never find it missing."""
    if path.is_dir():
        path.rename(old / path.name)
    elif path.exists():
        shutil.copy2(path, old / path.name)


def flush(folder: Path) -> None:
    """Have all its files reach the disk."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _unfinished_moves(scratch: Path) -> list[str]:
    """The plan of a save that has begun to move its entries, and has not moved its index."""
    with suppress(OSError, ValueError, TypeError):
        names = json.loads((scratch / _PLAN_FILE).read_bytes())
        # The folder may be a stranger's, whose plan must not reach outside it.
        is_inside = all(Path(name).name == name and name not in ("", "..") for name in names)
        has_links = any(path.is_symlink() for path in (scratch, scratch / "new", scratch / "old"))
        if names and is_inside and not has_links and (scratch / "new" / names[-1]).exists():
            return names
    return []


def _added_by(scratch: Path) -> list[str]:
    """The entries that an unfinished save has put where there were none."""
    moves = _unfinished_moves(scratch)
    return [name for name in moves if not any((scratch / side / name).exists() for side in ("new", "old"))]


def _roll_back(folder: Path, scratch: Path) -> None:
    new, old = scratch / "new", scratch / "old"
    for name in _unfinished_moves(scratch):
        if not (new / name).exists() and (folder / name).exists():
            (folder / name).rename(new / name)
        if (old / name).exists() and not (folder / name).exists():
            (old / name).rename(folder / name)


def _recover(folder: Path) -> None:
    """Undo the saves of killed writers. With the lock held, any staging folder is such a writer's."""
    for scratch in folder.glob(f"{_STAGING}*"):
        _roll_back(folder, scratch)
        shutil.rmtree(scratch, ignore_errors=True)


def files_set_aside(folder: Path) -> dict[str, Path]:
    """Where an unfinished save keeps the entries that it has replaced. They belong with the index that is there."""
    return {
        name: scratch / "old" / name
        for scratch in folder.glob(f"{_STAGING}*")
        for name in _unfinished_moves(scratch)
        if (scratch / "old" / name).exists() and not (scratch / "new" / name).exists()
    }
