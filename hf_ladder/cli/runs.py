"""What `prune` and `quantize` share: their flags, loading the models, and saving the family."""

import argparse
import dataclasses
import logging
import shutil
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hf_ladder.cli.flags import (
    add_dense_model_flags,
    add_device_flag,
    add_dry_run_flag,
    add_dtype_flag,
    add_overwrite_flag,
    add_source_flags,
    load_options,
    path,
    require_output,
)
from hf_ladder.cli.results import save_or_rescue
from hf_ladder.config import LadderPruningConfig
from hf_ladder.errors import LadderError
from hf_ladder.utils.sizes import parse_size, show_bytes

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from hf_ladder.pruning.cost.disk import DiskSpace
    from hf_ladder.pruning.cost.estimate import Estimate
    from hf_ladder.pruning.pruner import LadderPruner
    from hf_ladder.utils.distributed import Ranks

logger = logging.getLogger(__name__)


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=path, metavar="DIR", help="the family's folder")
    add_overwrite_flag(parser, "a family that is in DIR")
    add_dry_run_flag(parser)
    add_device_flag(parser)
    add_dtype_flag(parser)
    parser.add_argument("--offload", metavar="cpu|DIR", help="where to keep statistics and finished rungs")
    parser.add_argument("--max-memory", metavar="SIZE", help="with --device auto, the most to use of each GPU, as 20GB")
    parser.add_argument("--no-memory-check", action="store_true", help="start even if the run is not expected to fit")
    add_dense_model_flags(parser, "the model that a pruned one should stay close to")
    parser.add_argument("--no-checkpoint", action="store_true", help="keep nothing in DIR to resume from")
    parser.add_argument(
        "--save-rows", type=path, metavar="FILE.jsonl", help="write the calibration rows and their text"
    )
    add_source_flags(parser)


def add_setting_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    group = parser.add_argument_group("settings")
    for option in dataclasses.fields(LadderPruningConfig):
        if not (flag := dict(option.metadata)) or (only is not None and option.name not in only):
            continue
        if option.default is not None:
            shown = option.default if isinstance(option.default, tuple) else (option.default,)
            flag["help"] += f" (default: {' '.join(map(str, shown))})"
        names = ["--" + option.name.replace("_", "-")]
        if option.name == "calibration":
            names.insert(0, "--data")
            flag["metavar"] = "DATA"
        group.add_argument(*names, dest=option.name, default=argparse.SUPPRESS, **flag)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = {option.name for option in dataclasses.fields(LadderPruningConfig)} & vars(args).keys()
    return {name: getattr(args, name) for name in names}


def check_run(args: argparse.Namespace, config: LadderPruningConfig, estimate: Callable[[], "Estimate"]) -> None:
    """All that can be checked before any weights are downloaded. With --dry-run, print the estimate."""
    from hf_ladder.data.names import require_present
    from hf_ladder.loading.checkpoints import load_config

    require_present(config.calibration)
    if args.dry_run and (args.device == "auto" or args.max_memory):
        raise LadderError("--dry-run estimates for one whole device: give --device cuda or cpu, and no --max-memory.")
    if args.max_memory:
        _check_max_memory(args)
    if args.dense_model:
        load_config(args.dense_model, dataclasses.replace(load_options(args), revision=None))
    if args.output is not None:
        _check_folders(args)
    require_output(args)
    if args.dry_run:
        print(estimate())
    if args.no_memory_check:
        return
    expected = estimate()
    if args.dry_run or _usable_device(args) != "auto":  # a device map is checked once it is made
        expected.require_fit()
    if args.output is not None:
        _check_disk(args, expected.disk)


def _check_disk(args: argparse.Namespace, space: "DiskSpace") -> None:
    """Turns checkpoints off if they could take the family's room. One that is there already is still resumed."""
    from hf_ladder.pruning.cost.disk import room_for_checkpoints
    from hf_ladder.utils.tensor_store import Workspace

    room, checkpoint = (
        room_for_checkpoints(space, args.output, Workspace(args.offload).folder),
        _checkpoint_folder(args),
    )
    if checkpoint and not checkpoint.exists() and room < space.checkpoint:
        logger.warning(
            "Checkpoints would need %s, and the disk of %s has %s to spare. The run makes none, and cannot resume.",
            show_bytes(space.checkpoint),
            args.output,
            show_bytes(room),
        )
        args.no_checkpoint = True


def _check_max_memory(args: argparse.Namespace) -> None:
    import torch

    if args.device != "auto" or parse_size(args.max_memory).is_per_weight:
        raise LadderError("--max-memory takes bytes, such as 20GB, and needs --device auto.")
    if not torch.cuda.is_available():
        raise LadderError("--max-memory limits what is used of each GPU, and there is none here.")


def _checkpoint_folder(args: argparse.Namespace) -> Path | None:
    from hf_ladder.utils.atomic import WORKING_PREFIX

    return None if args.no_checkpoint else args.output / f"{WORKING_PREFIX}checkpoint"


def _check_folders(args: argparse.Namespace) -> None:
    from hf_ladder.publishing.save import check_destination

    if args.offload not in (None, "cpu") and path(args.offload).resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--offload must lie outside --output.")
    if args.save_rows and args.save_rows.resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--save-rows must lie outside --output, since a family holds no calibration text.")
    check_destination(args.output, args.overwrite)


def _usable_device(args: argparse.Namespace) -> "torch.device | str":
    from hf_ladder.loading.checkpoints import usable_device

    return usable_device(args.device)


def skeleton_and_device(name: str, args: argparse.Namespace) -> tuple["PreTrainedModel", "torch.device | str"]:
    """For an estimate from the model's config alone. A GPU can be asked about on a machine that has none."""
    import torch
    from transformers import AutoModelForCausalLM

    from hf_ladder.loading.checkpoints import load_config

    device = torch.device("cuda") if args.device in ("cuda", "auto") else _usable_device(args)
    settings = load_config(name, load_options(args))
    dtype = (settings.dtype or torch.float32) if args.dtype == "auto" else getattr(torch, args.dtype)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(settings, dtype=dtype, trust_remote_code=args.trust_remote_code), device


def load_models(
    name: str,
    sparsity: float | None,
    args: argparse.Namespace,
    find_dense: Callable[["PreTrainedModel", bool], "PreTrainedModel | None"],
    estimate: Callable[[], "Estimate"],
) -> tuple["PreTrainedModel", "PreTrainedModel | Literal[False]"]:
    """The model, and the dense model if there is one. `find_dense` looks for a family's own."""
    from hf_ladder.loading.checkpoints import load_model
    from hf_ladder.loading.dense import load_dense_model

    ranks, options = _ranks(args), load_options(args)
    if ranks.count > 1:
        options = dataclasses.replace(options, device=str(ranks.device))
    elif options.device == "auto":
        options = dataclasses.replace(options, max_memory=_room_for_weights(args, estimate))
    model = load_model(name, options, sparsity)
    if args.dense_model:  # --revision is of the model itself
        return model, load_dense_model(args.dense_model, model, dataclasses.replace(options, revision=None))
    return model, not args.no_dense and (find_dense(model, args.trust_remote_code) or False)


def _room_for_weights(args: argparse.Namespace, estimate: Callable[[], "Estimate"]) -> dict[int | str, int] | None:
    """Left to itself, a device map fills the GPUs, and the run then has no working space."""
    import torch

    from hf_ladder.models.memory import free_bytes

    if not torch.cuda.is_available():
        return None
    expected, limits = estimate(), [int(parse_size(args.max_memory).amount)] if args.max_memory else []
    room: dict[int | str, int] = {"cpu": free_bytes(torch.device("cpu"))}
    for number in range(torch.cuda.device_count()):
        room[number] = expected.room_for_weights(min([free_bytes(torch.device("cuda", number)), *limits]))
    if not any(size for place, size in room.items() if place != "cpu"):
        raise LadderError("No GPU has room for the run's working space: lower --batch-size or --seq-len.")
    return room


def make_pruner(args: argparse.Namespace, config: LadderPruningConfig) -> "LadderPruner":
    from hf_ladder.pruning.pruner import LadderPruner

    return LadderPruner(
        config,
        progress_bar=not args.quiet,
        offload=args.offload,
        checkpoint_dir=_checkpoint_folder(args),
        check_memory=not args.no_memory_check,
        rows_file=args.save_rows,
    )


def finish_run(model: "PreTrainedModel", pruner: "LadderPruner", args: argparse.Namespace) -> None:
    if _ranks(args).is_first:
        print(model.ladder)
        save_or_rescue(model, args.output, args.overwrite)
        if pruner.checkpoint_dir:
            shutil.rmtree(pruner.checkpoint_dir, ignore_errors=True)


def _ranks(args: argparse.Namespace) -> "Ranks":
    import torch

    from hf_ladder.utils.distributed import Ranks

    return Ranks.launched(on_cpu=_usable_device(args) == torch.device("cpu") or not torch.cuda.is_available())
