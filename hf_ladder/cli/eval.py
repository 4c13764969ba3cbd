"""`hf-ladder eval`."""

import argparse
import dataclasses

from hf_ladder.cli.flags import (
    FAMILY_HELP,
    add_dense_model_flags,
    add_device_flag,
    add_dry_run_flag,
    add_dtype_flag,
    add_rungs_flag,
    add_source_flags,
    load_options,
    path,
    require_one_process,
)
from hf_ladder.cli.results import add_result_flags, add_to_family, check_result_flags, write_json
from hf_ladder.config import READ_AS_HELP
from hf_ladder.rung_names import show_rungs

HELP = "score every rung, and the dense model, on corpora and tasks"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", metavar="FAMILY", help=f"a family or a plain checkpoint: {FAMILY_HELP}")
    parser.add_argument("--data", nargs="+", help="files, folders or Hub data sets (default: wikitext2, ptb and c4)")
    add_rungs_flag(parser, "score")
    parser.add_argument("--seq-len", type=int, help="tokens in a window (default: 2048, or the context)")
    parser.add_argument("--max-windows", type=int, metavar="N", help="score only the first N windows of each corpus")
    parser.add_argument("--paper-windows", action="store_true", help="give only the first window the start token")
    parser.add_argument(
        "--generate", action="store_true", help="answer the data's first prompts, and count answers that end and loop"
    )
    parser.add_argument("--text-column", help="the data set's column of text")
    parser.add_argument("--read-as", nargs="+", metavar="NAME=PART", help=READ_AS_HELP)
    parser.add_argument("--tasks", nargs="+", default=[], help="lm-eval's tasks, YAML files, or paper for its seven")
    parser.add_argument("--limit", type=float, help="examples of each task, or below 1 a share of them")
    parser.add_argument("--include-path", metavar="DIR", help="a folder of lm-eval task files")
    parser.add_argument("--task-data", metavar="DIR", help="a folder with TASK.jsonl for the paper's tasks")
    parser.add_argument("--batch-size", type=int, help="rows in one forward pass")
    add_dense_model_flags(parser, "the model to compare with")
    add_device_flag(parser)
    add_dtype_flag(parser)
    add_result_flags(parser)
    add_dry_run_flag(parser)
    add_source_flags(parser)


def run(args: argparse.Namespace) -> None:
    require_one_process("eval")
    measured = check_result_flags(args, args.data or ())

    from hf_ladder.evaluation.evaluator import Evaluator, Request
    from hf_ladder.evaluation.quality import Evaluation
    from hf_ladder.loading.checkpoints import load_model
    from hf_ladder.models.tokenizers import tokenizer_of

    args.tasks = [task for group in args.tasks for task in group.split(",")]
    request = Request(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Request)})
    model = load_model(args.family, load_options(args))
    evaluator = Evaluator(model, tokenizer_of(model, args.trust_remote_code), request)
    if args.dry_run:
        rungs = f"the rungs {show_rungs(evaluator.rungs)}" if evaluator.rungs else args.family
        corpora = [f"{len(corpus.rows)} rows of {corpus.name}" for corpus in evaluator.corpora]
        print(f"Would score {rungs} on {', '.join([*corpora, *args.tasks])}.")
        return

    dense_model = False if args.no_dense else args.dense_model or True
    results = Evaluation(**evaluator.run(dense_model, args.trust_remote_code))
    print(results)
    if args.output:
        write_json(args.output, results.to_dict())
    if measured:
        add_to_family(path(args.family), measured, evaluator.added_to, model)
