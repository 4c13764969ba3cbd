"""Finding a distillation's checkpoint, and refusing one that another run made."""

from pathlib import Path
from typing import Any

from hf_ladder.distillation.best_values import CHECKPOINT_FOLDER, read_index
from hf_ladder.distillation.session import Ledger, Session
from hf_ladder.errors import LadderError
from hf_ladder.family.manifest import MANIFEST_FILE


def require_no_foreign_checkpoints(folder: Path) -> None:
    """Trainer writes over, and deletes, any `checkpoint-*` in its output folder."""
    for checkpoint in sorted(folder.glob("checkpoint-[0-9]*")):
        if not (checkpoint / CHECKPOINT_FOLDER).is_dir() and any(checkpoint.glob("*")):
            raise LadderError(
                f"{checkpoint} is not from a distillation, and this one's checkpoints would replace it. Choose "
                "another output folder, or write no checkpoints, with save_strategy='no'."
            )


def require_no_unfinished_run(folder: Path, identity: dict[str, Any]) -> None:
    """A new run's checkpoints would replace another distillation's. Those older than the family there are spent."""
    saved = [
        path.stat().st_mtime for path in (*folder.glob(MANIFEST_FILE), *folder.glob(f"sparsity-*/{MANIFEST_FILE}"))
    ]
    if (checkpoint := last_checkpoint(folder, after=max(saved, default=0))) is None:
        return
    _require_same_run(read_index(checkpoint)["ledger"]["identity"], identity, checkpoint)


def find_checkpoint(wanted: str | bool | None, folder: str) -> str | None:
    if wanted not in (True, "True", "true"):
        return str(wanted) if wanted else None
    if (checkpoint := last_checkpoint(Path(folder))) is None:
        raise LadderError(f"There is no checkpoint to resume from in {folder}.")
    return checkpoint


def last_checkpoint(folder: Path, after: float = 0) -> str | None:
    """Trainer writes its state last, so a checkpoint that was cut short has none."""
    states = [
        path
        for path in folder.glob("checkpoint-[0-9]*/trainer_state.json")
        if path.with_name(CHECKPOINT_FOLDER).is_dir() and path.stat().st_mtime > after
    ]
    return str(max(states, key=lambda path: path.stat().st_mtime).parent) if states else None


def resumed_ledger(session: Session, checkpoint: str) -> Ledger:
    ledger = Ledger(**session.results.restore(checkpoint))
    _require_same_run(ledger.identity, session.ledger.identity, checkpoint)
    return ledger


def _require_same_run(theirs: dict[str, Any], ours: dict[str, Any], checkpoint: str) -> None:
    for name, value in ours.items():
        if theirs.get(name) != value:
            raise LadderError(
                f"{checkpoint} is from a run with a different {name}. Repeat that run to finish it, or delete its "
                "checkpoints to start afresh."
            )
