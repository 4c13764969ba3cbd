"""The `checkpoint-N` folders in an output folder: writing one whole, finding the newest, deleting old ones.

Each of ours has a list of its files. That is made first and empty, which marks the folder as ours, and is filled in
last, which marks it as whole.
"""

import json
import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hf_ladder.errors import LadderError
from hf_ladder.family.manifest import MANIFEST_FILE
from hf_ladder.utils.atomic import WORKING_PREFIX, discard, flush, write_errors
from hf_ladder.utils.distributed import Ranks

logger = logging.getLogger(__name__)

#: Inside a checkpoint, for all that Trainer does not write itself.
CHECKPOINT_FOLDER = "ladder"
#: Has the training log, and names the files of the best values.
INDEX_FILE = f"{CHECKPOINT_FOLDER}/distillation.json"
_FILE_LIST = f"{CHECKPOINT_FOLDER}/files.json"
#: Beside the checkpoints, a line for each file that they were given. It still tells ours from another program's after
#: something has deleted a part of one, and the list with it.
_HISTORY_FILE = f"{WORKING_PREFIX}checkpoint-files"
#: torch.save reports a failed write as a plain RuntimeError, so only its words tell it from a fault.
_FAILED_TORCH_SAVE = re.compile(r"inline_container\.cc|unexpected pos|iostream error|Parent directory")


def write_whole(
    checkpoint: Path, write: Callable[[], None], tidy: Callable[[], None], ranks: Ranks, is_main: bool, is_sharded: bool
) -> bool:
    """Have every process `write` its part, and return whether all did. The main one runs `tidy` before and after.

    A full disk does not end the run, which is worth more, unless other processes may be waiting for this one's shards.
    """

    def works(step: Callable[[], object], takes_part: bool = is_main) -> bool:
        has_worked = True
        try:
            with write_errors(checkpoint):
                if takes_part:
                    step()
        except (OSError, RuntimeError) as error:
            if is_sharded or not (isinstance(error, OSError) or _FAILED_TORCH_SAVE.search(str(error))):
                raise
            logger.warning("No checkpoint could be written to %s; the run goes on: %s", checkpoint, error)
            has_worked = False
        return all(ranks.gather(has_worked))

    is_begun = works(tidy) and works(partial(_begin, checkpoint))
    is_whole = is_begun and works(write, takes_part=True) and works(partial(_complete, checkpoint))
    works(tidy)
    return is_whole


def keep_newest(folder: Path, most: int | None, best: str | None) -> None:
    """Delete our checkpoints that are not whole, and the oldest of those beyond `most`. Trainer's `best` stays."""
    kept = _whole_checkpoints(folder)[-most if most and most > 0 else 0 :]
    for checkpoint in _named(folder):
        is_best = best is not None and checkpoint == Path(best)
        if checkpoint not in kept and not is_best and _is_ours(checkpoint):
            discard(checkpoint)


def read_index(checkpoint: str) -> dict[str, Any]:
    return json.loads(Path(checkpoint, INDEX_FILE).read_bytes())


def find_checkpoint(wanted: str | bool | None, folder: str) -> str | None:
    """The checkpoint that `resume_from_checkpoint` means. True is the newest whole one in `folder`, if it has one."""
    if wanted in (True, "True", "true"):
        if found := _whole_checkpoints(Path(folder)):
            return str(found[-1])
        logger.warning("There is no whole checkpoint in %s, so the run starts from the beginning.", folder)
        return None
    if wanted and not _is_whole(Path(str(wanted))):
        raise LadderError(f"{wanted} is not a checkpoint of a distillation, or not a whole one.")
    return str(wanted) if wanted else None


def unfinished_checkpoint(folder: Path) -> str | None:
    """The newest whole checkpoint, unless a family was saved after it: then it is of the run that made that family."""
    manifests = (*folder.glob(MANIFEST_FILE), *folder.glob(f"sparsity-*/{MANIFEST_FILE}"))
    saved_at = max((path.stat().st_mtime_ns for path in manifests), default=0)
    found = _whole_checkpoints(folder)
    return str(found[-1]) if found and _finished_at(found[-1]) > saved_at else None


def checkpoint_bytes(folder: Path) -> int:
    """What a distillation's checkpoints take in `folder`, whole or not."""
    return sum(file.stat().st_size for path in filter(_is_ours, _named(folder)) for file in _files(path))


def require_no_foreign_checkpoints(folder: Path) -> None:
    for checkpoint in _named(folder):
        if not _is_ours(checkpoint):
            raise LadderError(
                f"{checkpoint} is not from a distillation, or is from one by hf_ladder 0.3 or older, and this one's "
                "checkpoints could replace it. Move it, choose another output folder, or write no checkpoints, with "
                "save_strategy='no'."
            )


def _begin(checkpoint: Path) -> None:
    """Make an empty checkpoint, in the place of any that an earlier run left under that name."""
    if checkpoint.exists() and not _is_ours(checkpoint):
        raise FileExistsError(f"{checkpoint} is not from a distillation.")
    discard(checkpoint)
    (checkpoint / CHECKPOINT_FOLDER).mkdir(parents=True)
    (checkpoint / _FILE_LIST).touch()


def _complete(checkpoint: Path) -> None:
    """Mark a checkpoint as whole, once every process has written its part."""
    flush(checkpoint)
    with (checkpoint.parent / _HISTORY_FILE).open("a", encoding="utf-8") as history:
        history.writelines(f"\n{_stamp(file)}" for file in _files(checkpoint))
    sizes = {file.relative_to(checkpoint).as_posix(): file.stat().st_size for file in _files(checkpoint)}
    del sizes[_FILE_LIST]
    (checkpoint / _FILE_LIST).write_text(json.dumps(sizes), encoding="utf-8")
    flush(checkpoint / CHECKPOINT_FOLDER)


def _is_whole(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / _FILE_LIST).read_bytes())
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _finished_at(checkpoint: Path) -> int:
    return (checkpoint / _FILE_LIST).stat().st_mtime_ns


def _whole_checkpoints(folder: Path) -> list[Path]:
    """The whole ones, the oldest first. Where a disk's clock cannot tell two apart, the later update is the newer."""
    return sorted(filter(_is_whole, _named(folder)), key=lambda path: (_finished_at(path), len(path.name), path.name))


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
    """A file's name, size and time, which tell it from one of the same name that was written at another time."""
    status = file.stat()
    return f"{file.name} {status.st_size} {status.st_mtime_ns}"
