"""Keeping room on the disk for the family that a command will save."""

import logging
from pathlib import Path

from hf_ladder.utils.sizes import show_bytes

logger = logging.getLogger(__name__)


def warn_of_no_checkpoints(needed: int, output: Path, spare: int) -> None:
    logger.warning(
        "Checkpoints would need %s, and the disk of %s has %s to spare. The run makes none, and cannot resume.",
        show_bytes(needed),
        output,
        show_bytes(spare),
    )
