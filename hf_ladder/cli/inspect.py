"""`hf-ladder inspect` and `hf-ladder plot`."""

import argparse
import json
from pathlib import Path
from typing import Any

from hf_ladder.cli.common import FAMILY_HELP, add_source_flags, command, path, source_options
from hf_ladder.errors import LadderError
from hf_ladder.utils.extras import require


def register(commands: Any) -> None:
    inspect = command(commands, "inspect", _inspect, "show a family's rungs, or compare the zeros of any checkpoints")
    inspect.add_argument("families", nargs="+", metavar="FAMILY", help="families or checkpoints: folders or Hub ids")
    view = inspect.add_mutually_exclusive_group()
    view.add_argument("--matrices", action="store_true", help="add each matrix's sparsity, for one family")
    view.add_argument("--json", action="store_true", help="print a family's whole report, or the comparison")
    add_source_flags(inspect)

    plot = command(commands, "plot", _plot, "draw loss, accuracy, allocation and distillation from families' reports")
    plot.add_argument("families", nargs="+", metavar="FAMILY", help=FAMILY_HELP)
    plot.add_argument("--output", required=True, type=path, metavar="DIR", help="the folder for the PNG files")
    plot.add_argument("--labels", nargs="+", help="a name for each family")
    plot.add_argument("--revision", help="the Hub repos' branch, tag or commit")


def _inspect(args: argparse.Namespace) -> None:
    from hf_ladder.display import tables
    from hf_ladder.display import terminal as summary
    from hf_ladder.evaluation.compare import compare, comparison_table
    from hf_ladder.family.reader import StoredFamily
    from hf_ladder.loading.rungs import is_family

    if len(args.families) > 1 or not is_family(args.families[0], revision=args.revision):
        if args.matrices:
            raise LadderError("--matrices is for one family.")
        rows = compare(args.families, **source_options(args))
        print(json.dumps(rows, indent=1) if args.json else comparison_table(rows))
        return
    stored = StoredFamily(args.families[0], {"revision": args.revision})
    if args.json:
        print(json.dumps(stored.report, indent=1))
        return
    stored.verify_local_tensors()
    sizes = stored.file_sizes()
    needed = stored.manifest.needed_bytes(sizes) if any(sizes.values()) else {}
    print(summary.describe(stored.report, stored.manifest.shared_values, sum(sizes.values()), needed))
    if args.matrices:
        print("\n" + tables.align(tables.matrices(stored.report)))


def _plot(args: argparse.Namespace) -> None:
    require("matplotlib")

    from hf_ladder.display.plots import write_plots
    from hf_ladder.family.reader import StoredFamily

    labels = args.labels or [Path(family).absolute().name for family in args.families]
    if len(set(labels)) != len(args.families):
        raise LadderError("Give --labels with a different name for each family.")
    reports = [StoredFamily(family, {"revision": args.revision}).report for family in args.families]
    for picture in write_plots(dict(zip(labels, reports, strict=True)), args.output):
        print(f"Wrote {picture}")
