"""Finding a distillation's checkpoint, and refusing one that another run made."""

from pathlib import Path

from hf_ladder.distillation.best_values import CHECKPOINT_FOLDER, read_index
from hf_ladder.distillation.session import Session, TrainingLog
from hf_ladder.errors import LadderError, require_same_run
from hf_ladder.family.manifest import MANIFEST_FILE


def require_no_foreign_checkpoints(folder: Path) -> None:
    """Trainer writes over, and deletes, any `checkpoint-*` in its output folder."""
    for checkpoint in sorted(folder.glob("checkpoint-[0-9]*")):
        if not (checkpoint / CHECKPOINT_FOLDER).is_dir() and any(checkpoint.glob("*")):
            raise LadderError(
                f"{checkpoint} is not from a distillation, and this one's checkpoints would replace it. Choose "
                "another output folder, or write no checkpoints, with save_strategy='no'."
            )


def require_no_unfinished_run(folder: Path, identity: dict[str, object]) -> None:
    """A new run's checkpoints would replace another distillation's."""
    if (checkpoint := unfinished_checkpoint(folder)) is not None:
        require_same_run(read_index(checkpoint)["log"]["identity"], identity, checkpoint)


def unfinished_checkpoint(folder: Path) -> str | None:
    """The last one, unless a family was saved after it: then it is of the run that made that family."""
    manifests = (*folder.glob(MANIFEST_FILE), *folder.glob(f"sparsity-*/{MANIFEST_FILE}"))
    return _last_checkpoint(folder, after=max((path.stat().st_mtime for path in manifests), default=0))


def find_checkpoint(wanted: str | bool | None, folder: str) -> str | None:
    if wanted not in (True, "True", "true"):
        return str(wanted) if wanted else None
    if (checkpoint := _last_checkpoint(Path(folder))) is None:
        raise LadderError(f"There is no checkpoint to resume from in {folder}.")
    return checkpoint


def _last_checkpoint(folder: Path, after: float = 0) -> str | None:
    """Trainer writes its state last, so a checkpoint that was cut short has none."""
    states = [
        path
        for path in folder.glob("checkpoint-[0-9]*/trainer_state.json")
        if path.with_name(CHECKPOINT_FOLDER).is_dir() and path.stat().st_mtime > after
    ]
    return str(max(states, key=lambda path: path.stat().st_mtime).parent) if states else None


def recorded_way(checkpoint: str) -> tuple[bool, bool]:
    """Whether the run was lean, and whether it ran its blocks again."""
    log = TrainingLog(**read_index(checkpoint)["log"])
    return log.identity.get("memory") == "lean", log.recomputes


def resumed_log(session: Session, checkpoint: str) -> TrainingLog:
    log = TrainingLog(**session.best.restore(checkpoint))
    require_same_run(log.identity, session.log.identity, checkpoint)
    return log
