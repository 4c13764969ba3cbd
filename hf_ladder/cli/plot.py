"""`hf-ladder plot`."""

import argparse
from pathlib import Path

from hf_ladder.cli.flags import FAMILY_HELP, path
from hf_ladder.errors import LadderError, require_extra

HELP = "draw loss, accuracy, allocation and distillation from families' reports"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("families", nargs="+", metavar="FAMILY", help=FAMILY_HELP)
    parser.add_argument("--output", required=True, type=path, metavar="DIR", help="the folder for the PNG files")
    parser.add_argument("--labels", nargs="+", help="a name for each family")
    parser.add_argument("--revision", help="the Hub repos' branch, tag or commit")


def run(args: argparse.Namespace) -> None:
    require_extra("matplotlib")

    from hf_ladder.display.plots import write_plots
    from hf_ladder.family.reader import StoredFamily

    labels = args.labels or [Path(family).absolute().name for family in args.families]
    if len(set(labels)) != len(args.families):
        raise LadderError("Give --labels with a different name for each family.")
    reports = [StoredFamily(family, revision=args.revision).report for family in args.families]
    for picture in write_plots(dict(zip(labels, reports, strict=True)), args.output):
        print(f"Wrote {picture}")
