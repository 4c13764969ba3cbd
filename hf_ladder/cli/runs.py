"""What `prune` and `quantize` share: their flags, loading the models, and saving the family."""

import argparse
import dataclasses
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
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
from hf_ladder.cli.results import save_or_rescue, warn_of_no_checkpoints
from hf_ladder.config import OWN_CLASSES, LadderPruningConfig
from hf_ladder.errors import LadderError
from hf_ladder.utils.sizes import parse_size
from hf_ladder.utils.user_code import import_from_file

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from hf_ladder.pipeline.cost.disk import DiskSpace
    from hf_ladder.pipeline.cost.estimate import Estimate
    from hf_ladder.pipeline.pruner import LadderPruner
    from hf_ladder.utils.distributed import Ranks

#: In a checkpoint whose run has only its family left to save. Its name is a working file's.
_FINISHED_FILE = ".hf-ladder-finished"


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=path, metavar="DIR", help="the family's folder")
    add_overwrite_flag(parser, "a family that is in DIR")
    add_dry_run_flag(parser)
    add_device_flag(parser)
    add_dtype_flag(parser)
    parser.add_argument("--offload", metavar="cpu|DIR", help="where to keep statistics and finished rungs")
    parser.add_argument("--max-memory", metavar="SIZE", type=_byte_count, help="the most to use of each GPU, as 20GB")
    parser.add_argument("--no-memory-check", action="store_true", help="start even if the run is not expected to fit")
    add_dense_model_flags(parser, "the model that a pruned one should stay close to")
    parser.add_argument("--no-checkpoint", action="store_true", help="keep nothing in DIR to resume from")
    parser.add_argument(
        "--save-rows", type=path, metavar="FILE.jsonl", help="write the calibration sequences and their text"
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
        if base := OWN_CLASSES.get(option.name):
            flag["help"] += f", or FILE.py:CLASS for a subclass of hf_ladder.{base}"
            flag["metavar"] = "{" + ",".join(flag.pop("choices")) + "}"
        group.add_argument(*names, dest=option.name, default=argparse.SUPPRESS, **flag)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    names = {option.name for option in dataclasses.fields(LadderPruningConfig)} & vars(args).keys()
    given = {name: getattr(args, name) for name in names}
    # Only a flag may name a file to import. The settings that come with a family never do.
    return given | {name: import_from_file(given[name]) for name in OWN_CLASSES if ":" in given.get(name, "")}


def check_run(args: argparse.Namespace, config: LadderPruningConfig, estimate: Callable[[], "Estimate"]) -> None:
    """All that can be checked before any weights are downloaded. With --dry-run, print the estimate."""
    import torch

    from hf_ladder.data.names import require_present
    from hf_ladder.loading.checkpoints import load_config
    from hf_ladder.utils.tensor_store import Workspace

    require_present(config.calibration)
    if args.dry_run and args.device == "auto":
        raise LadderError("--dry-run estimates for one device: give --device cuda or cpu.")
    if args.dense_model:
        load_config(args.dense_model, dataclasses.replace(load_options(args), revision=None))
    if args.output is not None:
        _check_folders(args)
    require_output(args)
    if args.dry_run:
        print(estimate())
    else:
        Workspace(args.offload).remove_leftovers()
    # A dry run for a GPU that is not here is about another machine, whose memory and disks are not known.
    if args.no_memory_check or (args.dry_run and args.device == "cuda" and not torch.cuda.is_available()):
        return
    expected = estimate()
    if _usable_device(args) != "auto":  # a device map is checked as it is planned, and again once it is made
        expected.require_fit()
    if args.output is not None:
        _check_disk(args, expected.disk)


def _check_disk(args: argparse.Namespace, space: "DiskSpace") -> None:
    """Turns checkpoints off if they could take the family's room. One that is there already is still resumed."""
    from hf_ladder.pipeline.cost.disk import room_for_checkpoints
    from hf_ladder.utils.tensor_store import Workspace

    room, checkpoint = (
        room_for_checkpoints(space, args.output, Workspace(args.offload).folder),
        _checkpoint_folder(args),
    )
    if checkpoint and not checkpoint.exists() and room < space.checkpoint:
        warn_of_no_checkpoints(space.checkpoint, args.output, room)
        args.no_checkpoint = True


def within_max_memory(args: argparse.Namespace) -> AbstractContextManager[None]:
    import torch

    from hf_ladder.models.memory import gpu_limit

    if args.max_memory and (args.device == "cpu" or not torch.cuda.is_available()):
        raise LadderError("--max-memory limits what is used of each GPU, and this run has none.")
    return gpu_limit(args.max_memory)


def _byte_count(text: str) -> int:
    with suppress(LadderError):  # whose message would offer bits a weight too
        if not (size := parse_size(text)).is_per_weight:
            return int(size.amount)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of bytes: write it as 20GB or 20GiB")


def _checkpoint_folder(args: argparse.Namespace) -> Path | None:
    from hf_ladder.utils.atomic import WORKING_PREFIX

    return None if args.no_checkpoint else args.output / f"{WORKING_PREFIX}checkpoint"


def _check_folders(args: argparse.Namespace) -> None:
    from hf_ladder.publishing.save import check_destination

    if args.offload not in (None, "cpu") and path(args.offload).resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--offload must lie outside --output.")
    if args.save_rows and args.save_rows.resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--save-rows must lie outside --output, since a family holds no calibration text.")
    if not args.dry_run:
        _discard_spent_checkpoint(args)
    check_destination(args.output, args.overwrite)


def _usable_device(args: argparse.Namespace) -> "torch.device | str":
    from hf_ladder.loading.checkpoints import usable_device

    return usable_device(args.device)


def skeleton_and_device(name: str, args: argparse.Namespace) -> tuple["PreTrainedModel", "torch.device | str"]:
    """For an estimate from the model's config alone. A GPU can be asked about on a machine that has none."""
    import torch
    from transformers import AutoModelForCausalLM

    from hf_ladder.loading.checkpoints import load_config

    if args.device == "auto":  # a device map, which is planned as if for one GPU
        device: torch.device | str = "cuda" if torch.cuda.is_available() else "cpu"
    else:
        device = "cuda" if args.device == "cuda" else _usable_device(args)
    settings = load_config(name, load_options(args))
    dtype = (settings.dtype or torch.float32) if args.dtype == "auto" else getattr(torch, args.dtype)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(settings, dtype=dtype, trust_remote_code=args.trust_remote_code), device


def load_models(
    name: str,
    rung: str | None,
    args: argparse.Namespace,
    find_dense: Callable[["PreTrainedModel", bool], "PreTrainedModel | None"],
    estimate: Callable[[], "Estimate"],
) -> tuple["PreTrainedModel", "PreTrainedModel | Literal[False]"]:
    """The model, and the dense model if there is one. `find_dense` looks for a family's own."""
    from hf_ladder.loading.checkpoints import load_model
    from hf_ladder.loading.dense import find_dense_model

    ranks, options = _ranks(args), load_options(args)
    if ranks.count > 1:
        options = dataclasses.replace(options, device=str(ranks.device))
    elif options.device == "auto":
        options = dataclasses.replace(options, max_memory=_room_for_weights(args, estimate))
    model = load_model(name, options, rung)
    if args.dense_model:  # --revision is of the model itself
        return model, find_dense_model(model, args.dense_model, dataclasses.replace(options, revision=None))
    return model, not args.no_dense and (find_dense(model, args.trust_remote_code) or False)


def _room_for_weights(args: argparse.Namespace, estimate: Callable[[], "Estimate"]) -> dict[int | str, int] | None:
    """Left to itself, a device map fills the GPUs, and the run then has no working space."""
    import torch

    from hf_ladder.models.memory import free_bytes

    if not torch.cuda.is_available():
        return None
    free = [free_bytes(torch.device("cuda", number)) for number in range(torch.cuda.device_count())]
    try:
        room = estimate().room_for_weights(free)
    except LadderError:
        if not args.no_memory_check:
            raise
        room = [size // 2 for size in free]  # with no plan to go by, the weights and the run get half each
    return {**dict(enumerate(room)), "cpu": free_bytes(torch.device("cpu"))}


def make_pruner(args: argparse.Namespace, config: LadderPruningConfig) -> "LadderPruner":
    from hf_ladder.pipeline.pruner import LadderPruner

    return LadderPruner(
        config,
        progress_bar=not args.quiet,
        offload=args.offload,
        checkpoint_dir=_checkpoint_folder(args),
        check_memory=not args.no_memory_check,
        rows_file=args.save_rows,
    )


def finish_run(model: "PreTrainedModel", args: argparse.Namespace) -> None:
    """Save the family, and only then delete its checkpoint."""
    from hf_ladder.utils.atomic import discard

    if _ranks(args).is_first:
        print(model.ladder)
        if checkpoint := _checkpoint_folder(args):
            with suppress(OSError):  # the disk may have had no room for a checkpoint
                (checkpoint / _FINISHED_FILE).touch()
        save_or_rescue(model, args.output, args.overwrite)
        if checkpoint:
            discard(checkpoint)


def _discard_spent_checkpoint(args: argparse.Namespace) -> None:
    """Finish the tidying of a run that was killed after it had saved its family."""
    from hf_ladder.family.manifest import MANIFEST_FILE
    from hf_ladder.utils.atomic import discard

    if checkpoint := _checkpoint_folder(args):
        with suppress(FileNotFoundError, NotADirectoryError):
            saved_at = (args.output / MANIFEST_FILE).stat().st_mtime_ns
            if not checkpoint.exists() or (checkpoint / _FINISHED_FILE).stat().st_mtime_ns <= saved_at:
                discard(checkpoint)


def _ranks(args: argparse.Namespace) -> "Ranks":
    import torch

    from hf_ladder.utils.distributed import Ranks

    return Ranks.launched(on_cpu=_usable_device(args) == torch.device("cpu") or not torch.cuda.is_available())
