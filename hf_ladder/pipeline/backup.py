"""Putting the caller's weights back after a failure."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from huggingface_hub import constants

from hf_ladder.calibration.working_mode import is_large_for_a_cpu
from hf_ladder.models.targets import Target
from hf_ladder.utils.atomic import nearest_existing
from hf_ladder.utils.bits import raw_bytes
from hf_ladder.utils.tensor_store import Workspace


def backup_folder(targets: Sequence[Target], workspace: Workspace) -> Path | None:
    """Choose where the copy waits, with None for memory. It is seldom read, so a disk costs little time."""
    if workspace.folder or not is_large_for_a_cpu(targets):
        return workspace.folder
    # Beside the Hub's cache, where models are known to fit. The system's own folder is often in memory.
    folder = nearest_existing(Path(constants.HF_ASSETS_CACHE))
    has_room = shutil.disk_usage(folder).free > 2 * sum(target.parameter.nbytes for target in targets)
    return folder if has_room and os.access(folder, os.W_OK) else None


@contextmanager
def restored_on_failure(targets: Sequence[Target], folder: Path | None) -> Iterator[None]:
    """Put the weights back after any exception, Ctrl-C included. The file has no name, so a kill leaves nothing."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) if folder else io.BytesIO() as backup:
        for target in targets:
            backup.write(raw_bytes(target.parameter))
        backup.seek(0)
        try:
            yield
        except BaseException:
            for target in targets:
                weight = target.parameter.data
                saved = torch.frombuffer(bytearray(backup.read(weight.nbytes)), dtype=weight.dtype)
                weight.copy_(saved.view(weight.shape))
            raise
