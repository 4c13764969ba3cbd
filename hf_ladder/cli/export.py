"""`hf-ladder export`."""

import argparse

from hf_ladder.cli.flags import (
    FAMILY_HELP,
    add_dry_run_flag,
    add_dtype_flag,
    add_overwrite_flag,
    add_source_flags,
    path,
    source_options,
)
from hf_ladder.rung_names import find_rung

HELP = "write one rung as a plain transformers checkpoint"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", metavar="FAMILY", help=FAMILY_HELP)
    parser.add_argument("--rung", "--sparsity", required=True, help="its name, or its sparsity")
    parser.add_argument("--output", required=True, type=path, metavar="DIR", help="a new or empty folder")
    add_overwrite_flag(parser, "an earlier export that is in DIR")
    add_dry_run_flag(parser)
    add_dtype_flag(parser)
    add_source_flags(parser)


def run(args: argparse.Namespace) -> None:
    from hf_ladder.family.reader import StoredFamily
    from hf_ladder.loading.rungs import load_ladder
    from hf_ladder.publishing.export import check_export_folder

    check_export_folder(args.output, args.overwrite)
    if args.dry_run:
        rung = find_rung(args.rung, StoredFamily(args.family, revision=args.revision).rungs)
        print(f"Would export rung {rung} to {args.output}")
        return
    model = load_ladder(args.family, args.rung, dtype=args.dtype, **source_options(args))
    model.ladder.export(args.output, overwrite=args.overwrite)
    print(f"Exported rung {model.ladder.rung} to {args.output}")
