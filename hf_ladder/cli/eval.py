"""`hf-ladder eval` and `hf-ladder bench`."""

import argparse
from typing import Any

from hf_ladder.cli.common import (
    FAMILY_HELP,
    add_device_flags,
    add_result_flags,
    add_source_flags,
    check_result_flags,
    command,
    require_one_process,
    source_options,
    write_results,
)


def register(commands: Any) -> None:
    parser = command(commands, "eval", _eval, "score every rung, and the dense model, on corpora and tasks")
    parser.add_argument("family", metavar="FAMILY", help="a family or a plain checkpoint: " + FAMILY_HELP)
    parser.add_argument("--data", nargs="+", help="wikitext2, ptb, c4 (the default), files, folders or Hub data sets")
    parser.add_argument("--seq-len", type=int, help="tokens in a window (default: 2048, or the context)")
    parser.add_argument("--max-windows", type=int, metavar="N", help="score only the first N windows of each corpus")
    parser.add_argument("--paper-windows", action="store_true", help="give only the first window the start token")
    parser.add_argument(
        "--generate", action="store_true", help="answer the data's first prompts, and count answers that end and loop"
    )
    parser.add_argument("--text-column", help="the data set's column of text")
    parser.add_argument("--tasks", nargs="+", default=[], help="lm-eval's tasks, YAML files, or paper for its seven")
    parser.add_argument("--limit", type=float, help="examples of each task, or below 1 a share of them")
    parser.add_argument("--include-path", metavar="DIR", help="a folder of lm-eval task files")
    parser.add_argument("--task-data", metavar="DIR", help="a folder with TASK.jsonl for the paper's tasks")
    parser.add_argument("--batch-size", type=int)
    dense = parser.add_mutually_exclusive_group()
    dense.add_argument("--dense-model", default=True, metavar="MODEL", help="default: the family's base model")
    dense.add_argument("--no-dense", action="store_true", help="leave the dense model out")
    add_device_flags(parser)

    bench = command(commands, "bench", _bench, "time each rung's sparse runtime beside dense, on this machine")
    bench.add_argument("family", metavar="FAMILY", help=FAMILY_HELP)
    bench.add_argument("--new-tokens", type=int, default=32, metavar="N", help="tokens to generate (default: 32)")
    bench.add_argument("--prompt-tokens", type=int, metavar="N", help="the long prompt (default: 512, or the context)")
    bench.add_argument("--repeats", type=int, default=3, metavar="N", help="the median is reported (default: 3)")
    add_device_flags(bench, "cpu, cuda or cuda:N")
    for each in (parser, bench):
        each.add_argument("--sparsities", nargs="+", metavar="S", help="the rungs (default: all)")
        add_result_flags(each)
        add_source_flags(each)


def _eval(args: argparse.Namespace) -> None:
    require_one_process("eval")
    scored = check_result_flags(args)

    from hf_ladder.evaluation.quality import evaluate_ladder
    from hf_ladder.family.report import empty_report, with_scores_of
    from hf_ladder.loading.rungs import load_model

    model, tokenizer = load_model(args.family, device=args.device, dtype=args.dtype or "auto", **source_options(args))
    same = ("sparsities", "seq_len", "max_windows", "text_column", "limit", "include_path", "task_data", "batch_size")
    if args.save:  # so that its report ends with the new results alone
        model.ladder.report["evaluation"] = empty_report()["evaluation"]
    results = evaluate_ladder(
        model,
        args.data,
        tasks=[task for group in args.tasks for task in group.split(",")],
        dense_model=False if args.no_dense else args.dense_model,
        generate=args.generate,
        paper_windows=args.paper_windows,
        tokenizer=tokenizer,
        trust_remote_code=args.trust_remote_code,
        **{name: getattr(args, name) for name in same},
    )
    print(results)
    write_results(args, results.to_dict(), model, scored, lambda report: with_scores_of(report, model.ladder.report))


def _bench(args: argparse.Namespace) -> None:
    require_one_process("bench")
    scored = check_result_flags(args)

    from hf_ladder.display.terminal import speed_table
    from hf_ladder.evaluation.speed import bench_ladder
    from hf_ladder.loading.rungs import load_ladder

    same = ("sparsities", "new_tokens", "prompt_tokens", "repeats", "device")
    rows = bench_ladder(
        args.family, dtype=args.dtype, **{name: getattr(args, name) for name in same}, **source_options(args)
    )
    print(speed_table(rows))
    model = load_ladder(args.family, **source_options(args)) if args.save else None
    write_results(args, {"speed": rows}, model, scored, lambda report: report | {"speed": rows})
