"""The `hf-ladder` command.

Each command is a module with `HELP`, `add_flags` and `run`. Only `run` imports torch, so that `--help` is quick.
"""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hf_ladder.cli import bench, distill, eval, export, inspect, plot, prune, push, quantize
from hf_ladder.errors import LadderError
from hf_ladder.utils.version import __version__

COMMANDS = {
    "prune": prune,
    "distill": distill,
    "quantize": quantize,
    "eval": eval,
    "bench": bench,
    "inspect": inspect,
    "plot": plot,
    "export": export,
    "push": push,
}
_OFFLOAD = "Run the command again with --offload cpu: it goes on from its last checkpoint, if it made one."
_WITH_LESS_MEMORY = {
    "prune": _OFFLOAD,
    "quantize": _OFFLOAD,
    "distill": "Run it again with --activation-checkpointing, which can resume, or start anew with --memory lean.",
}

#: These libraries set a level of their own as they are imported, unless the environment gives one.
_LEVEL_VARIABLES = ("TRANSFORMERS_VERBOSITY", "DATASETS_VERBOSITY", "HF_HUB_VERBOSITY", "LMEVAL_LOG_LEVEL")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page lacks some of our signs, and of users' text
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    args, unknown = parser.parse_known_args(argv)
    if "trainer_flags" in args:
        args.trainer_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        with _tidy_screen(args.quiet, args.verbose):
            COMMANDS[args.command].run(args)
    except (LadderError, OSError, ImportError) as error:
        print("hf-ladder: error:", *str(error).split(), file=sys.stderr)
        return 1
    except RuntimeError as error:
        from torch import OutOfMemoryError

        if not isinstance(error, OutOfMemoryError):
            raise
        advice = _WITH_LESS_MEMORY.get(args.command, "Try --device cpu, or a smaller --dtype.")
        print("hf-ladder: error: The GPU ran out of memory.", advice, "Details:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hf-ladder: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-ladder", description="Prune a causal language model to a nested family of sparsities."
    )
    parser.add_argument("--version", action="version", version=f"hf-ladder {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.HELP, description=module.HELP)
        module.add_flags(command)
        screen = command.add_mutually_exclusive_group()
        screen.add_argument("--quiet", action="store_true", help="show no progress bars")
        screen.add_argument("--verbose", action="store_true", help="show other libraries' messages too")
    return parser


@contextmanager
def _tidy_screen(quiet: bool, verbose: bool) -> Iterator[None]:
    """Let only our own messages and bars, downloads, and other libraries' errors reach the screen."""
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING if verbose else logging.ERROR)
    logging.getLogger("hf_ladder").setLevel(logging.WARNING)
    if verbose:
        yield
        return
    for variable in _LEVEL_VARIABLES:
        os.environ.setdefault(variable, "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # which turns off the Hub's bars too
    with warnings.catch_warnings(action="ignore"):
        if not quiet:
            enable_progress_bars()
        yield
