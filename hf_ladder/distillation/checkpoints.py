"""The `checkpoint-N` folders in an output folder: which are a distillation's, which are whole, and deleting old ones.

Each of ours has a list of its files. That is made first and empty, which marks the folder as ours, and is filled in
last, which marks it as whole.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_ladder.errors import LadderError
from hf_ladder.utils.atomic import WORKING_PREFIX, discard, flush, write_errors

#: Inside a checkpoint, for all that Trainer does not write itself.
CHECKPOINT_FOLDER = "ladder"
_FILE_LIST = f"{CHECKPOINT_FOLDER}/files.json"
#: Beside the checkpoints, a line for each file that they were given. It still tells ours from another program's after
#: something has deleted a part of one, and the list with it.
_HISTORY_FILE = f"{WORKING_PREFIX}checkpoint-files"
#: torch.save reports a failed write as a plain RuntimeError, so only its words tell it from a fault.
_FAILED_TORCH_SAVE = re.compile(r"inline_container\.cc|unexpected pos|iostream error|Parent directory")


def begin(checkpoint: Path) -> None:
    """Make an empty checkpoint, in the place of any that an earlier run left under that name."""
    if checkpoint.exists() and not _is_ours(checkpoint):
        raise FileExistsError(f"{checkpoint} is not from a distillation.")
    discard(checkpoint)
    (checkpoint / CHECKPOINT_FOLDER).mkdir(parents=True)
    (checkpoint / _FILE_LIST).touch()


def complete(checkpoint: Path) -> None:
    """Mark a checkpoint as whole, once every process has written its part."""
    flush(checkpoint)
    with (checkpoint.parent / _HISTORY_FILE).open("a", encoding="utf-8") as history:
        history.writelines(f"\n{_stamp(file)}" for file in _files(checkpoint))
    sizes = {file.relative_to(checkpoint).as_posix(): file.stat().st_size for file in _files(checkpoint)}
    del sizes[_FILE_LIST]
    (checkpoint / _FILE_LIST).write_text(json.dumps(sizes), encoding="utf-8")
    flush(checkpoint / CHECKPOINT_FOLDER)


def is_whole(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / _FILE_LIST).read_bytes())
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def finished_at(checkpoint: Path) -> int:
    return (checkpoint / _FILE_LIST).stat().st_mtime_ns


def whole_checkpoints(folder: Path) -> list[Path]:
    """The oldest first. A disk's clock may be too coarse to tell two apart, and then the later update is the newer."""
    return sorted(filter(is_whole, _named(folder)), key=lambda path: (finished_at(path), len(path.name), path.name))


def checkpoint_bytes(folder: Path) -> int:
    """What a distillation's checkpoints take in `folder`, whole or not."""
    return sum(file.stat().st_size for path in filter(_is_ours, _named(folder)) for file in _files(path))


def keep_newest(folder: Path, most: int | None, best: str | None) -> None:
    """Delete our checkpoints that are not whole, and the oldest of those beyond `most`. Trainer's `best` stays."""
    kept = whole_checkpoints(folder)[-most if most and most > 0 else 0 :]
    for checkpoint in _named(folder):
        is_best = best is not None and checkpoint == Path(best)
        if checkpoint not in kept and not is_best and _is_ours(checkpoint):
            discard(checkpoint)


def require_no_foreign_checkpoints(folder: Path) -> None:
    for checkpoint in _named(folder):
        if not _is_ours(checkpoint):
            raise LadderError(
                f"{checkpoint} is not from a distillation, or is from one by hf_ladder 0.3 or older, and this one's "
                "checkpoints could replace it. Move it, choose another output folder, or write no checkpoints, with "
                "save_strategy='no'."
            )


@contextmanager
def failed_writes(checkpoint: Path) -> Iterator[None]:
    """Have every library's way of reporting a failed write raise OSError."""
    try:
        with write_errors(checkpoint):
            yield
    except RuntimeError as error:
        if _FAILED_TORCH_SAVE.search(str(error)):
            raise OSError(f"Cannot write to {checkpoint}: {error}") from error
        raise


def _named(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_dir, folder.glob("checkpoint-[0-9]*")))


def _is_ours(checkpoint: Path) -> bool:
    if (checkpoint / _FILE_LIST).exists():
        return True
    history = checkpoint.parent / _HISTORY_FILE
    written = history.read_text(encoding="utf-8").splitlines() if history.exists() else []
    return checkpoint.is_dir() and all(_stamp(file) in written for file in _files(checkpoint))


def _files(checkpoint: Path) -> list[Path]:
    return [path for path in checkpoint.rglob("*") if path.is_file()]


def _stamp(file: Path) -> str:
    """Tells a file from one of the same name that was written at another time."""
    status = file.stat()
    return f"{file.name} {status.st_size} {status.st_mtime_ns}"
