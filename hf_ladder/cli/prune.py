"""`hf-ladder prune`."""

import argparse
import dataclasses
import shutil
from typing import Any

from hf_ladder.cli.common import add_device_flags, add_source_flags, command, path, save_or_rescue, source_options
from hf_ladder.config import PRESETS, LadderPruningConfig
from hf_ladder.errors import LadderError


def register(commands: Any) -> None:
    parser = command(commands, "prune", _prune, "prune a model, or go on from a family's rung, and save the family")
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or a family: a folder or a Hub id")
    parser.add_argument("--output", type=path, metavar="DIR", help="the family's folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a family that is in DIR")
    parser.add_argument("--dry-run", action="store_true", help="only estimate the memory and the time")
    add_device_flags(parser)
    parser.add_argument("--offload", metavar="cpu|DIR", help="where to keep statistics and finished rungs")
    parser.add_argument("--no-memory-check", action="store_true", help="start even if the run is not expected to fit")
    parser.add_argument("--from-sparsity", metavar="S", help="the rung of a family to go on from (default: its last)")
    dense = parser.add_mutually_exclusive_group()
    dense.add_argument(
        "--dense-model", metavar="MODEL", help="the model that a pruned MODEL should stay close to (default: its base)"
    )
    dense.add_argument("--no-dense", action="store_true", help="go on from a family without loading its base")
    parser.add_argument("--no-checkpoint", action="store_true", help="keep nothing in DIR to resume from")
    parser.add_argument(
        "--save-rows", type=path, metavar="FILE.jsonl", help="write the calibration rows, with their text"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress bars")
    add_source_flags(parser)
    base = parser.add_mutually_exclusive_group()
    base.add_argument("--preset", choices=tuple(PRESETS), help="settings to start from")
    base.add_argument("--config", metavar="FILE", help="a ladder_config.json to start from")
    group = parser.add_argument_group("settings")
    for option in dataclasses.fields(LadderPruningConfig):
        if flag := dict(option.metadata):
            if option.default is not None:
                shown = option.default if isinstance(option.default, tuple) else (option.default,)
                flag["help"] += f" (default: {' '.join(map(str, shown))})"
            group.add_argument("--" + option.name.replace("_", "-"), default=argparse.SUPPRESS, **flag)


def _config(args: argparse.Namespace) -> LadderPruningConfig:
    given = {option.name for option in dataclasses.fields(LadderPruningConfig)} & vars(args).keys()
    settings = {name: getattr(args, name) for name in given}
    if args.config:
        return LadderPruningConfig.from_pretrained(args.config, **settings)
    return LadderPruningConfig(**PRESETS.get(args.preset, {}) | settings)


def _prune(args: argparse.Namespace) -> None:
    config = _config(args)

    from hf_ladder.data.sources import require_present

    require_present(config.calibration)
    if args.dry_run:
        estimate = _estimate(args, config)
        print(estimate)
        estimate.require_fit()
        return
    if args.output is None:
        raise LadderError("Say where the family goes, with --output DIR.")
    if args.offload not in (None, "cpu") and path(args.offload).resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--offload must lie outside --output.")
    if args.save_rows and args.save_rows.resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--save-rows must lie outside --output, since a family holds no calibration text.")

    import torch
    from transformers.utils.logging import disable_progress_bar

    from hf_ladder.loading.dense import dense_model_to_go_on_with
    from hf_ladder.loading.rungs import load_dense, load_model, usable_device
    from hf_ladder.pruning.pruner import LadderPruner
    from hf_ladder.publishing.save import check_destination
    from hf_ladder.utils.atomic import WORKING_PREFIX
    from hf_ladder.utils.distributed import Ranks

    check_destination(args.output, args.overwrite)
    place = usable_device(args.device)
    ranks = Ranks.launched(on_cpu=place == torch.device("cpu") or not torch.cuda.is_available())
    if place != "auto" and not args.no_memory_check:  # before the weights are downloaded
        _estimate(args, config).require_fit()
    if args.quiet or not ranks.is_first:
        disable_progress_bar()
    options = {"device": str(ranks.device) if ranks.count > 1 else args.device, "dtype": args.dtype or "auto"}
    model, tokenizer = load_model(args.model, args.from_sparsity, **options, **source_options(args))
    trust = {"trust_remote_code": args.trust_remote_code}
    if args.dense_model:
        dense_model = load_dense(args.dense_model, **trust, **options)
    else:
        dense_model = None if args.no_dense else dense_model_to_go_on_with(model, **trust)
    working_files = None if args.no_checkpoint else args.output / f"{WORKING_PREFIX}checkpoint"
    pruner = LadderPruner(
        config,
        offload=args.offload,
        checkpoint_dir=working_files,
        check_memory=not args.no_memory_check,
        rows_file=args.save_rows,
    )
    pruner.prune(model, tokenizer=tokenizer, dense_model=dense_model or False)
    if ranks.is_first:
        print(model.ladder)
        save_or_rescue(model, args.output, args.overwrite)
        if working_files:
            shutil.rmtree(working_files, ignore_errors=True)


def _estimate(args: argparse.Namespace, config: LadderPruningConfig) -> Any:
    """From the model's config alone. A GPU can be asked about on a machine that has none."""
    import torch
    from transformers import AutoModelForCausalLM

    from hf_ladder.loading.rungs import load_config, usable_device
    from hf_ladder.pruning.cost.estimate import estimate_pruning

    if args.device == "auto":
        raise LadderError("--dry-run estimates for one device: give --device cuda or cpu.")
    device = torch.device("cuda") if args.device == "cuda" else usable_device(args.device)
    settings = load_config(args.model, **source_options(args))
    dtype = getattr(torch, args.dtype) if args.dtype else settings.dtype or torch.float32
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(settings, dtype=dtype, trust_remote_code=args.trust_remote_code)
    dense_model = skeleton if args.dense_model else None
    return estimate_pruning(skeleton, config, offload=args.offload, device=device, dense_model=dense_model)
