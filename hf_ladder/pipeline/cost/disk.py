"""The disk space that a run will need."""

import shutil
from pathlib import Path
from typing import NamedTuple

from hf_ladder.calibration.working_mode import changed_in_place
from hf_ladder.errors import LadderError
from hf_ladder.models.memory import gigabytes
from hf_ladder.pipeline.backup import backup_folder
from hf_ladder.pipeline.cost.memory import averaging_bytes, kept_bytes, store_bytes
from hf_ladder.pipeline.plan import Plan
from hf_ladder.runtime.size import held_bytes
from hf_ladder.utils.atomic import check_writable, nearest_existing


class DiskSpace(NamedTuple):
    """In bytes."""

    family: int
    #: A checkpoint's state is replaced only once the next is whole, so there may be two.
    checkpoint: int
    #: What goes to the offload folder or, with none, the backup of a model that is large for its CPU.
    offloaded: int


def disk_space(plan: Plan) -> DiskSpace:
    targets = sum(target.parameter.nbytes for target in plan.targets)
    rungs = sum(kept_bytes(plan, target, list(plan.rungs.values())) for target in plan.targets)
    stores = sum(parts.total() for parts in store_bytes(plan).values())
    averaging = sum(averaging_bytes(plan, target) for target in plan.targets)
    backup = targets if backup_folder(changed_in_place(plan.targets), plan.workspace) else 0
    return DiskSpace(
        family=held_bytes(plan.model) - targets + rungs,
        checkpoint=rungs + 2 * (targets + stores),
        offloaded=backup + (rungs + stores + targets + averaging if plan.workspace.folder else 0),
    )


def room_for_checkpoints(space: DiskSpace, output: Path, offload: Path | None) -> int:
    """Count what is left in `output` beside the family, which must fit. Offloaded files last until that is saved."""
    if offload and nearest_existing(offload).stat().st_dev == nearest_existing(output).stat().st_dev:
        return require_room(output, space.family + space.offloaded, "the family and offloading")
    return require_room(output, space.family, "the family")


def require_room(folder: Path, needed: int, what: str) -> int:
    """Refuse a disk without room, and return the bytes to spare. `folder` need not exist yet."""
    check_writable(folder)
    if needed > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise LadderError(
            f"About {gigabytes(needed)} are needed in {folder} for {what}, and its disk has {gigabytes(free)} free. "
            "To try all the same, use check_memory=False (--no-memory-check)."
        )
    return free - needed
