"""What the commands share."""

import argparse
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_ladder.errors import LadderError

FAMILY_HELP = "a folder or a Hub id"
#: How a file of results begins, unless it is empty.
_RESULTS = re.compile(rb'\Z|\{\s*"(losses|speed)": \[')


def command(commands: Any, name: str, run: Callable[[argparse.Namespace], None], help: str, **options: Any) -> Any:
    parser = commands.add_parser(name, help=help, description=help, **options)
    parser.set_defaults(run=run)
    return parser


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="the Hub repo's branch, tag or commit")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


def add_device_flags(
    parser: argparse.ArgumentParser, devices: str = "cpu, cuda, cuda:N, or auto for a device map"
) -> None:
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the checkpoint's")
    parser.add_argument("--device", help=f"{devices} (default: cuda if there is one)")


def add_result_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=path, metavar="FILE.json", help="write the results as JSON too")
    parser.add_argument("--save", action="store_true", help="add the results to a local family's report and card")


def path(text: str) -> Path:
    return Path(text).expanduser()


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"revision": args.revision, "trust_remote_code": args.trust_remote_code}


def require_one_process(name: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise LadderError(f"{name} runs in one process: start it without a launcher.")


def check_result_flags(args: argparse.Namespace) -> Any:
    """With --save, returns the manifest of the family that is about to be measured."""
    from hf_ladder.family.manifest import MANIFEST_FILE, Manifest
    from hf_ladder.utils.atomic import check_writable

    if args.output and args.output.is_dir():
        raise LadderError(f"--output names a JSON file, but {args.output} is a folder.")
    if args.output and args.output.exists() and not _holds_results(args.output):
        raise LadderError(f"{args.output} exists, and does not hold earlier results: choose another name.")
    if args.output:
        check_writable(args.output.parent)
    if not args.save:
        return None
    if not (path(args.family) / MANIFEST_FILE).is_file():
        raise LadderError(f"--save needs a family in a local folder, and {args.family} is not one.")
    check_writable(path(args.family))
    return Manifest.read(path(args.family) / MANIFEST_FILE)


def _holds_results(file: Path) -> bool:
    """Only those may be written over: any other file may be the data, or a part of the family."""
    if not file.is_file():  # such as /dev/stdout
        return True
    with file.open("rb") as opened:
        return _RESULTS.match(opened.read(64)) is not None


def write_results(
    args: argparse.Namespace, content: Any, model: Any, scored: Any, change: Callable[[Any], Any]
) -> None:
    """`scored` is what `check_result_flags` gave, and `change` adds the results to a report."""
    from hf_ladder.publishing.save import update_report

    if args.output:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    if args.save:
        update_report(path(args.family), scored, change, model)
        print(f"Added the results to the report and the card in {args.family}")


def save_or_rescue(model: Any, folder: Path, overwrite: bool) -> None:
    try:
        model.ladder.save_pretrained(folder, overwrite=overwrite)
    except (LadderError, OSError) as error:  # the folder was taken meanwhile, or its disk is full
        rescue = tempfile.mkdtemp(prefix="hf-ladder-family-")
        model.ladder.save_pretrained(rescue)
        raise LadderError(f"{error} The family was saved to {rescue} instead.") from error
    print(f"Saved the family to {folder}")
