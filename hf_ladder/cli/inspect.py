"""`hf-ladder inspect`."""

import argparse
import json

from hf_ladder.cli.flags import add_source_flags, load_options
from hf_ladder.errors import LadderError

HELP = "show a family's rungs, or compare the zeros of any checkpoints"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("families", nargs="+", metavar="FAMILY", help="families or checkpoints: folders or Hub ids")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--matrices", action="store_true", help="add each matrix's sparsity, for one family")
    view.add_argument("--json", action="store_true", help="print a family's whole report, or the comparison")
    add_source_flags(parser)


def run(args: argparse.Namespace) -> None:
    from hf_ladder.display import tables, terminal
    from hf_ladder.family.reader import StoredFamily, is_family

    if len(args.families) > 1 or not is_family(args.families[0], args.revision):
        _compare(args)
        return
    stored = StoredFamily(args.families[0], revision=args.revision)
    if args.json:
        print(json.dumps(stored.report, indent=1))
        return
    stored.verify_local_tensors()
    sizes = stored.file_sizes()
    needed = stored.manifest.needed_bytes(sizes, stored.rungs) if any(sizes.values()) else {}
    print(terminal.describe(stored.report, stored.manifest.shared_values, sum(sizes.values()), needed))
    if args.matrices:
        print("\n" + tables.align(tables.matrices(stored.report)))


def _compare(args: argparse.Namespace) -> None:
    """Only this loads models, and importing their code takes seconds."""
    from hf_ladder.evaluation.compare import compare, comparison_table

    if args.matrices:
        raise LadderError("--matrices is for one family.")
    rows = compare(args.families, load_options(args))
    print(json.dumps(rows, indent=1) if args.json else comparison_table(rows))
