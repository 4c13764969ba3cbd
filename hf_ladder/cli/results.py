"""Where the commands put what they have made: a JSON file, a family's report, or a folder."""

import argparse
import logging
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hf_ladder.cli.flags import add_overwrite_flag, path
from hf_ladder.errors import LadderError
from hf_ladder.utils.sizes import show_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from hf_ladder.family.entries import Report
    from hf_ladder.family.manifest import Manifest

logger = logging.getLogger(__name__)

#: How a file of results begins, unless it is empty.
_RESULTS = re.compile(rb'\Z|\{\s*"(losses|speed)": \[')


def add_result_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=path, metavar="FILE.json", help="write the results as JSON too")
    add_overwrite_flag(parser, "FILE.json even if it does not hold earlier results")
    parser.add_argument("--save", action="store_true", help="add the results to a local family's report and card")


def check_result_flags(args: argparse.Namespace, data: Sequence[str] = ()) -> "Manifest | None":
    """Check --output and --save. With --save, return the manifest of the family that is about to be measured."""
    from hf_ladder.family.manifest import MANIFEST_FILE, Manifest
    from hf_ladder.utils.atomic import check_writable

    if args.output:
        _check_output(args.output, args.overwrite, inputs=[args.family, *data])
        check_writable(args.output.parent)
    if not args.save:
        return None
    if not (path(args.family) / MANIFEST_FILE).is_file():
        raise LadderError(f"--save needs a family in a local folder, and {args.family} is not one.")
    check_writable(path(args.family))
    return Manifest.read(path(args.family) / MANIFEST_FILE)


def _check_output(file: Path, overwrite: bool, inputs: Sequence[str]) -> None:
    if file.is_dir():
        raise LadderError(f"--output names a JSON file, but {file} is a folder.")
    if not file.is_file():  # it is new, or a device such as /dev/stdout
        return
    with file.open("rb") as opened:
        if _RESULTS.match(opened.read(64)):
            return
    if any(file.resolve().is_relative_to(path(name).resolve()) for name in inputs):
        raise LadderError(f"{file} is a part of what is to be measured: choose another name.")
    if not overwrite:
        raise LadderError(f"{file} exists, and does not hold earlier results: choose another name, or use --overwrite.")


def add_to_family(
    folder: Path, measured: "Manifest", change: "Callable[[Report], Report]", model: "PreTrainedModel"
) -> None:
    from hf_ladder.publishing.save import update_report

    update_report(folder, measured, change, model)
    print(f"Added the results to the report and the card in {folder}")


def save_or_rescue(model: "PreTrainedModel", folder: Path, overwrite: bool) -> None:
    try:
        model.ladder.save_pretrained(folder, overwrite=overwrite)
    except (LadderError, OSError) as error:  # the folder was taken meanwhile, or its disk is full
        rescue = tempfile.mkdtemp(prefix="hf-ladder-family-")
        model.ladder.save_pretrained(rescue)
        raise LadderError(f"{error} The family was saved to {rescue} instead.") from error
    print(f"Saved the family to {folder}")


def warn_of_no_checkpoints(needed: int, output: Path, spare: int) -> None:
    logger.warning(
        "Checkpoints would need %s, and the disk of %s has %s to spare. The run makes none, and cannot resume.",
        show_bytes(needed),
        output,
        show_bytes(spare),
    )
