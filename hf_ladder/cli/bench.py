"""`hf-ladder bench`."""

import argparse

from hf_ladder.cli.flags import (
    FAMILY_HELP,
    add_device_flag,
    add_dry_run_flag,
    add_dtype_flag,
    add_rungs_flag,
    add_source_flags,
    path,
    require_one_process,
    source_options,
)
from hf_ladder.cli.results import add_result_flags, add_to_family, check_result_flags, write_json
from hf_ladder.rung_names import find_rungs, show_rungs

HELP = "time each rung's sparse runtime beside the dense model's, on this machine"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", metavar="FAMILY", help=FAMILY_HELP)
    add_rungs_flag(parser, "time")
    parser.add_argument("--new-tokens", type=int, default=32, metavar="N", help="tokens to generate (default: 32)")
    parser.add_argument("--prompt-tokens", type=int, metavar="N", help="the long prompt (default: 512, or the context)")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="the median is reported (default: 3)")
    add_device_flag(parser, "cpu, cuda or cuda:N")
    add_dtype_flag(parser)
    add_result_flags(parser)
    add_dry_run_flag(parser)
    add_source_flags(parser)


def run(args: argparse.Namespace) -> None:
    require_one_process("bench")
    measured = check_result_flags(args)

    from hf_ladder.display.terminal import speed_table
    from hf_ladder.evaluation.speed import bench_ladder
    from hf_ladder.family.reader import StoredFamily
    from hf_ladder.family.report import with_speed
    from hf_ladder.loading.checkpoints import usable_device
    from hf_ladder.loading.rungs import load_ladder

    if args.dry_run:
        rungs = find_rungs(args.rungs, StoredFamily(args.family, revision=args.revision).rungs)
        print(f"Would time the rungs {show_rungs(rungs)} on {usable_device(args.device)}.")
        return
    rows = bench_ladder(
        args.family,
        args.rungs,
        new_tokens=args.new_tokens,
        prompt_tokens=args.prompt_tokens,
        repeats=args.repeats,
        device=args.device,
        dtype=args.dtype,
        **source_options(args),
    )
    print(speed_table(rows))
    if args.output:
        write_json(args.output, {"speed": rows})
    if measured:
        model = load_ladder(args.family, **source_options(args))
        add_to_family(path(args.family), measured, lambda report: with_speed(report, rows), model)
