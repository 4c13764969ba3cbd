"""The `hf-ladder` command. Heavy libraries are imported only once a command needs them."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence

from hf_ladder import __version__
from hf_ladder.cli import distill, prune
from hf_ladder.cli import eval as measure
from hf_ladder.cli import inspect as show
from hf_ladder.cli import push as share
from hf_ladder.errors import LadderError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page lacks some of our signs, and of users' text
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="hf-ladder", description="Prune a causal language model to a nested family of sparsities."
    )
    parser.add_argument("--version", action="version", version=f"hf-ladder {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (prune, distill, measure, show, share):
        module.register(commands)
    args, unknown = parser.parse_known_args(argv)
    if "trainer_flags" in args:
        args.trainer_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        args.run(args)
    except (LadderError, OSError, ImportError) as error:
        print("hf-ladder: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hf-ladder: interrupted", file=sys.stderr)
        return 130
    return 0
