"""`hf-ladder prune`."""

import argparse
from functools import cache, partial
from typing import TYPE_CHECKING

from hf_ladder.cli import runs
from hf_ladder.config import PRESETS, LadderPruningConfig, overridden
from hf_ladder.rung_names import find_rung, is_size, parse_rung

if TYPE_CHECKING:
    from hf_ladder.pipeline.cost.estimate import Estimate

HELP = "prune a model to sparsities or to sizes, or go on from a family's rung, and save the family"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or a family: a folder or a Hub id")
    runs.add_run_flags(parser)
    parser.add_argument(
        "--from-rung", "--from-sparsity", metavar="RUNG", help="a family's rung to go on from (default: its last)"
    )
    base = parser.add_mutually_exclusive_group()
    base.add_argument("--preset", choices=tuple(PRESETS), help="settings to start from")
    base.add_argument("--config", metavar="FILE", help="a ladder_config.json to start from")
    parser.add_argument("--rungs", nargs="+", metavar="RUNG", help="the same as --sparsities, or for sizes, as --sizes")
    runs.add_setting_flags(parser)


def run(args: argparse.Namespace) -> None:
    config = _config(args)
    with runs.within_max_memory(args):
        _prune(args, config)


def _prune(args: argparse.Namespace, config: LadderPruningConfig) -> None:
    estimate = cache(partial(_estimate, args, config))
    runs.check_run(args, config, estimate)
    if args.dry_run:
        return

    from hf_ladder.models.tokenizers import tokenizer_of
    from hf_ladder.pipeline.continuation import dense_model_to_go_on_with

    model, dense_model = runs.load_models(args.model, args.from_rung, args, dense_model_to_go_on_with, estimate)
    pruner = runs.make_pruner(args, config)
    pruner.prune(model, tokenizer=tokenizer_of(model, args.trust_remote_code), dense_model=dense_model)
    runs.finish_run(model, args)


def _config(args: argparse.Namespace) -> LadderPruningConfig:
    given = runs.given_settings(args)
    for rung in args.rungs or ():
        given.setdefault("sizes" if is_size(parse_rung(rung)) else "sparsities", []).append(rung)
    if args.config:
        return LadderPruningConfig.from_pretrained(args.config, **given)
    return LadderPruningConfig(**overridden(PRESETS.get(args.preset, {}), given))


def _estimate(args: argparse.Namespace, config: LadderPruningConfig) -> "Estimate":
    from hf_ladder.family.reader import StoredFamily, is_family
    from hf_ladder.pipeline.continuation import goes_on_with_dense_model, rungs_to_add
    from hf_ladder.pipeline.cost.estimate import estimate_pruning
    from hf_ladder.pipeline.plan import with_family_targets

    has_dense_model = bool(args.dense_model)
    if is_family(args.model, args.revision):
        family = StoredFamily(args.model, revision=args.revision)
        rung = list(family.rungs)[-1] if args.from_rung is None else find_rung(args.from_rung, family.rungs)
        rungs_to_add(family.report, rung, config)
        has_dense_model |= not args.no_dense and goes_on_with_dense_model(family.report, family.rungs[rung])
        config = with_family_targets(config, family.report)
    skeleton, device = runs.skeleton_and_device(args.model, args)
    dense_model = skeleton if has_dense_model else None
    return estimate_pruning(skeleton, config, offload=args.offload, device=device, dense_model=dense_model)
