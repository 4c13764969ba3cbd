"""The flags that several commands have. Each is declared once, so that it means the same in all of them."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_ladder.errors import LadderError

if TYPE_CHECKING:
    from hf_ladder.loading.checkpoints import LoadOptions

FAMILY_HELP = "a folder or a Hub id"


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--quiet", action="store_true", help="show no progress bars")
    group.add_argument("--verbose", action="store_true", help="show other libraries' messages too")


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="the Hub repo's branch, tag or commit")
    add_trust_flag(parser)


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


def add_device_flag(
    parser: argparse.ArgumentParser, devices: str = "cpu, cuda, cuda:N, or auto for a device map"
) -> None:
    parser.add_argument("--device", help=f"{devices} (default: cuda if there is one)")


def add_dtype_flag(parser: argparse.ArgumentParser) -> None:
    dtypes = ("auto", "float32", "bfloat16", "float16")
    parser.add_argument("--dtype", choices=dtypes, default="auto", help="of the weights (default: the checkpoint's)")


def add_dense_model_flags(parser: argparse.ArgumentParser, purpose: str) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--dense-model", metavar="MODEL", help=f"{purpose} (default: a family's base model)")
    group.add_argument("--no-dense", action="store_true", help="do without the dense model")


def add_rungs_flag(parser: argparse.ArgumentParser, verb: str) -> None:
    wanted = f"the rungs to {verb}, by name or by sparsity (default: all)"
    parser.add_argument("--rungs", "--sparsities", nargs="+", metavar="RUNG", help=wanted)


def add_overwrite_flag(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--overwrite", action="store_true", help=f"replace {what}")


def add_dry_run_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="check the command, and only say what it would do")


def load_options(args: argparse.Namespace) -> "LoadOptions":
    """A command with no --device does no arithmetic, and stays on the CPU."""
    from hf_ladder.loading.checkpoints import LoadOptions

    device, dtype = getattr(args, "device", "cpu"), getattr(args, "dtype", "auto")
    return LoadOptions(device, dtype, args.revision, args.trust_remote_code)


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    """For `load_ladder`."""
    return {"revision": args.revision, "trust_remote_code": args.trust_remote_code}


def require_one_process(command: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise LadderError(f"{command} runs in one process: start it without a launcher.")


def require_family(name: str, args: argparse.Namespace, advice: str) -> None:
    from hf_ladder.family.reader import is_family
    from hf_ladder.loading.checkpoints import load_config

    if not is_family(name, args.revision):
        load_config(name, load_options(args))  # which says so if there is no model at all
        raise LadderError(f"{name} is not a family. {advice}")


def require_output(args: argparse.Namespace) -> None:
    if args.output is None and not args.dry_run:
        raise LadderError("Say where the family goes, with --output DIR.")
