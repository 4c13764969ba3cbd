"""`hf-ladder prune`."""

import argparse
import dataclasses
import shutil
from typing import TYPE_CHECKING

from hf_ladder.cli.flags import (
    add_dense_model_flags,
    add_device_flag,
    add_dry_run_flag,
    add_dtype_flag,
    add_overwrite_flag,
    add_source_flags,
    load_options,
    path,
)
from hf_ladder.cli.results import save_or_rescue
from hf_ladder.config import PRESETS, LadderPruningConfig
from hf_ladder.errors import LadderError

if TYPE_CHECKING:
    from hf_ladder.pruning.cost.estimate import Estimate

HELP = "prune a model, or go on from a family's rung, and save the family"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or a family: a folder or a Hub id")
    parser.add_argument("--output", type=path, metavar="DIR", help="the family's folder")
    add_overwrite_flag(parser, "a family that is in DIR")
    add_dry_run_flag(parser)
    add_device_flag(parser)
    add_dtype_flag(parser)
    parser.add_argument("--offload", metavar="cpu|DIR", help="where to keep statistics and finished rungs")
    parser.add_argument("--no-memory-check", action="store_true", help="start even if the run is not expected to fit")
    parser.add_argument("--from-sparsity", metavar="S", help="the rung of a family to go on from (default: its last)")
    add_dense_model_flags(parser, "the model that a pruned MODEL should stay close to")
    parser.add_argument("--no-checkpoint", action="store_true", help="keep nothing in DIR to resume from")
    parser.add_argument(
        "--save-rows", type=path, metavar="FILE.jsonl", help="write the calibration rows and their text"
    )
    add_source_flags(parser)
    base = parser.add_mutually_exclusive_group()
    base.add_argument("--preset", choices=tuple(PRESETS), help="settings to start from")
    base.add_argument("--config", metavar="FILE", help="a ladder_config.json to start from")

    group = parser.add_argument_group("settings")
    for option in dataclasses.fields(LadderPruningConfig):
        if not (flag := dict(option.metadata)):
            continue
        if option.default is not None:
            shown = option.default if isinstance(option.default, tuple) else (option.default,)
            flag["help"] += f" (default: {' '.join(map(str, shown))})"
        names = ["--" + option.name.replace("_", "-")]
        if option.name == "calibration":
            names.insert(0, "--data")
            flag["metavar"] = "DATA"
        group.add_argument(*names, dest=option.name, default=argparse.SUPPRESS, **flag)


def run(args: argparse.Namespace) -> None:
    config = _config(args)

    from hf_ladder.data.names import require_present

    require_present(config.calibration)
    if args.output is not None:
        _check_folders(args)
    if args.dry_run:
        estimate = _estimate(args, config)
        print(estimate)
        estimate.require_fit()
    elif args.output is None:
        raise LadderError("Say where the family goes, with --output DIR.")
    else:
        _prune(args, config)


def _config(args: argparse.Namespace) -> LadderPruningConfig:
    given = {option.name for option in dataclasses.fields(LadderPruningConfig)} & vars(args).keys()
    settings = {name: getattr(args, name) for name in given}
    if args.config:
        return LadderPruningConfig.from_pretrained(args.config, **settings)
    return LadderPruningConfig(**PRESETS.get(args.preset, {}) | settings)


def _check_folders(args: argparse.Namespace) -> None:
    from hf_ladder.publishing.save import check_destination

    if args.offload not in (None, "cpu") and path(args.offload).resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--offload must lie outside --output.")
    if args.save_rows and args.save_rows.resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--save-rows must lie outside --output, since a family holds no calibration text.")
    check_destination(args.output, args.overwrite)


def _prune(args: argparse.Namespace, config: LadderPruningConfig) -> None:
    import torch

    from hf_ladder.loading.checkpoints import load_model, usable_device
    from hf_ladder.loading.dense import load_dense_model
    from hf_ladder.models.tokenizers import tokenizer_of
    from hf_ladder.pruning.continuation import dense_model_to_go_on_with
    from hf_ladder.pruning.pruner import LadderPruner
    from hf_ladder.utils.atomic import WORKING_PREFIX
    from hf_ladder.utils.distributed import Ranks

    place = usable_device(args.device)
    ranks = Ranks.launched(on_cpu=place == torch.device("cpu") or not torch.cuda.is_available())
    if place != "auto" and not args.no_memory_check:  # before the weights are downloaded
        _estimate(args, config).require_fit()
    options = load_options(args)
    if ranks.count > 1:
        options = dataclasses.replace(options, device=str(ranks.device))
    model = load_model(args.model, options, args.from_sparsity)
    dense_model = None
    if args.dense_model:  # --revision is of MODEL
        dense_model = load_dense_model(args.dense_model, model, dataclasses.replace(options, revision=None))
    elif not args.no_dense:
        dense_model = dense_model_to_go_on_with(model, args.trust_remote_code)

    working_files = None if args.no_checkpoint else args.output / f"{WORKING_PREFIX}checkpoint"
    pruner = LadderPruner(
        config,
        progress_bar=not args.quiet,
        offload=args.offload,
        checkpoint_dir=working_files,
        check_memory=not args.no_memory_check,
        rows_file=args.save_rows,
    )
    pruner.prune(model, tokenizer=tokenizer_of(model, args.trust_remote_code), dense_model=dense_model or False)
    if ranks.is_first:
        print(model.ladder)
        save_or_rescue(model, args.output, args.overwrite)
        if working_files:
            shutil.rmtree(working_files, ignore_errors=True)


def _estimate(args: argparse.Namespace, config: LadderPruningConfig) -> "Estimate":
    """From the model's config alone. A GPU can be asked about on a machine that has none."""
    import torch
    from transformers import AutoModelForCausalLM

    from hf_ladder.loading.checkpoints import load_config, usable_device
    from hf_ladder.pruning.cost.estimate import estimate_pruning

    if args.device == "auto":
        raise LadderError("--dry-run estimates for one device: give --device cuda or cpu.")
    device = torch.device("cuda") if args.device == "cuda" else usable_device(args.device)
    settings = load_config(args.model, load_options(args))
    dtype = (settings.dtype or torch.float32) if args.dtype == "auto" else getattr(torch, args.dtype)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(settings, dtype=dtype, trust_remote_code=args.trust_remote_code)
    dense_model = skeleton if args.dense_model else None
    return estimate_pruning(skeleton, config, offload=args.offload, device=device, dense_model=dense_model)
