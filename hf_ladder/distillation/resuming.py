"""Finding a distillation's checkpoint, and refusing one that another run made."""

from pathlib import Path

from hf_ladder.distillation.best_values import read_index
from hf_ladder.distillation.checkpoints import finished_at, is_whole, whole_checkpoints
from hf_ladder.distillation.session import TrainingLog
from hf_ladder.errors import LadderError, require_same_run
from hf_ladder.family.manifest import MANIFEST_FILE


def require_own_checkpoint(checkpoint: str, identity: dict[str, object]) -> None:
    require_same_run(read_index(checkpoint)["log"]["identity"], identity, checkpoint)


def require_no_unfinished_run(folder: Path, identity: dict[str, object]) -> None:
    """A new run's checkpoints would replace another distillation's."""
    if (checkpoint := unfinished_checkpoint(folder)) is not None:
        require_own_checkpoint(checkpoint, identity)


def unfinished_checkpoint(folder: Path) -> str | None:
    """The last whole one, unless a family was saved after it: then it is of the run that made that family."""
    manifests = (*folder.glob(MANIFEST_FILE), *folder.glob(f"sparsity-*/{MANIFEST_FILE}"))
    saved_at = max((path.stat().st_mtime_ns for path in manifests), default=0)
    found = whole_checkpoints(folder)
    return str(found[-1]) if found and finished_at(found[-1]) > saved_at else None


def find_checkpoint(wanted: str | bool | None, folder: str) -> str | None:
    if not wanted:
        return None
    if wanted in (True, "True", "true"):
        if not (found := whole_checkpoints(Path(folder))):
            raise LadderError(f"There is no checkpoint to resume from in {folder}.")
        return str(found[-1])
    if not is_whole(Path(str(wanted))):
        raise LadderError(f"{wanted} is not a checkpoint of a distillation, or not a whole one.")
    return str(wanted)


def recorded_way(checkpoint: str) -> tuple[bool, bool]:
    """Whether the run was lean, and whether it ran its blocks again."""
    log = TrainingLog(**read_index(checkpoint)["log"])
    return log.identity.get("memory") == "lean", log.recomputes
