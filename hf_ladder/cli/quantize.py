"""`hf-ladder quantize`."""

import argparse
from functools import cache, partial
from typing import TYPE_CHECKING

from hf_ladder.cli import runs
from hf_ladder.cli.flags import FAMILY_HELP, require_family
from hf_ladder.config import DEFAULT_BITS, NARROWEST, WIDEST, LadderPruningConfig, checked_bits

if TYPE_CHECKING:
    from hf_ladder.pruning.cost.estimate import Estimate

HELP = "round the survivors of a family's rungs to a few bits each, and save the family"
_SETTINGS = (
    *("calibration", "text_column", "read_as", "num_samples", "seq_len"),
    *("seeded_rows", "batch_size", "seed", "precision"),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", metavar="FAMILY", help=FAMILY_HELP)
    widths = f"the mean width of a survivor, from {NARROWEST} to {WIDEST} (default: {DEFAULT_BITS})"
    parser.add_argument("--bits", type=float, default=DEFAULT_BITS, help=widths)
    runs.add_run_flags(parser)
    runs.add_setting_flags(parser, _SETTINGS)


def run(args: argparse.Namespace) -> None:
    config, bits = LadderPruningConfig(**runs.given_settings(args)), checked_bits(args.bits)
    with runs.within_max_memory(args):
        _quantize(args, config, bits)


def _quantize(args: argparse.Namespace, config: LadderPruningConfig, bits: float) -> None:
    from hf_ladder.models.tokenizers import tokenizer_of
    from hf_ladder.pruning.continuation import dense_model_to_quantize_with

    require_family(args.family, args, "To quantize a dense model, use prune with --sizes.")
    estimate = cache(partial(_estimate, args, config))
    runs.check_run(args, config, estimate)
    if args.dry_run:
        return
    model, dense_model = runs.load_models(args.family, None, args, dense_model_to_quantize_with, estimate)
    pruner = runs.make_pruner(args, config)
    pruner.quantize(model, bits, tokenizer=tokenizer_of(model, args.trust_remote_code), dense_model=dense_model)
    runs.finish_run(model, args)


def _estimate(args: argparse.Namespace, config: LadderPruningConfig) -> "Estimate":
    from hf_ladder.family.reader import StoredFamily
    from hf_ladder.pruning.continuation import goes_on_with_dense_model
    from hf_ladder.pruning.cost.estimate import estimate_plan
    from hf_ladder.pruning.plan import quantizing_plan

    report = StoredFamily(args.family, revision=args.revision).report
    skeleton, device = runs.skeleton_and_device(args.family, args)
    plan = quantizing_plan(skeleton, config, report, args.bits)
    has_dense_model = args.dense_model or (
        not args.no_dense and goes_on_with_dense_model(report, min(plan.rungs.values()))
    )
    return estimate_plan(skeleton, plan, None, args.offload, device, skeleton if has_dense_model else None)
