"""`hf-ladder distill`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from hf_ladder.cli.flags import (
    FAMILY_HELP,
    add_device_flag,
    add_dry_run_flag,
    add_dtype_flag,
    add_overwrite_flag,
    add_rungs_flag,
    add_source_flags,
    path,
    require_family,
    require_output,
    source_options,
)
from hf_ladder.cli.results import save_or_rescue, warn_of_no_checkpoints
from hf_ladder.errors import LadderError

if TYPE_CHECKING:
    from hf_ladder.distillation.arguments import LadderDistillationArguments
    from hf_ladder.distillation.distiller import LadderDistiller
    from hf_ladder.distillation.plan import DistillationPlan

HELP = "train a family's rungs to imitate the dense model, and save the family"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Every field of LadderDistillationArguments is a flag too, Trainer's among them: --max-steps, "
        "--learning-rate, --bf16, --memory, --seq-len, --push-to-hub and so on. --help-all lists them."
    )
    parser.allow_abbrev = False  # or one of Trainer's flags could be taken for the start of one of these
    parser.set_defaults(trainer_flags=[])
    parser.add_argument("families", nargs="+", metavar="FAMILY", help=f"{FAMILY_HELP}; or several of one rung each")
    parser.add_argument(
        "--output", "--output-dir", "--output_dir", type=path, metavar="DIR", help="the new family's folder"
    )
    add_overwrite_flag(parser, "a family that is in DIR")
    add_dry_run_flag(parser)
    parser.add_argument("--data", help="self (the default), c4, wikitext2, a file, a folder or a Hub data set id")
    parser.add_argument("--eval-data", metavar="DATA", help="the text to validate on (default: part of --data)")
    parser.add_argument("--dense-model", "--teacher", metavar="MODEL", help="default: the family's base model")
    parser.add_argument("--values", choices=("shared", "per_rung"), help="default: the kind that the family has")
    add_rungs_flag(parser, "train")
    parser.add_argument("--preset", choices=("paper",), help="settings to start from")
    parser.add_argument("--no-memory-check", action="store_true", help="start even if the run is not expected to fit")
    add_device_flag(parser, "cpu or cuda")
    add_dtype_flag(parser)
    add_source_flags(parser)
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="list the other flags")


def run(args: argparse.Namespace) -> None:
    from hf_ladder.data.names import require_present
    from hf_ladder.distillation import checkpoints
    from hf_ladder.distillation.distiller import LadderDistiller, family_folders
    from hf_ladder.distillation.plan import DistillationPlan
    from hf_ladder.loading.rungs import load_ladder
    from hf_ladder.publishing.save import check_destination

    require_output(args)
    settings = _arguments(args)
    require_present(settings.data)
    require_present(args.eval_data)
    for family in args.families:
        require_family(family, args, "Prune it first, with hf-ladder prune.")
    models = [load_ladder(family, dtype=args.dtype, **source_options(args)) for family in args.families]
    folders = family_folders(models, args.output) if args.output else []
    for folder in folders:
        check_destination(folder, args.overwrite)
    checkpoint = checkpoints.find_checkpoint(settings.resume_from_checkpoint, settings.output_dir)
    if args.output and not checkpoint:
        checkpoint = checkpoints.unfinished_checkpoint(args.output)
    if args.output and settings.save_strategy != "no":
        checkpoints.require_no_foreign_checkpoints(args.output)
    plan = DistillationPlan(
        models, args.dense_model, settings, validation=args.eval_data, trust_remote_code=args.trust_remote_code
    )
    if checkpoint:
        plan.go_on_from(checkpoint)
    if args.output and settings.check_memory:
        _check_disk(args.output, plan)
    if args.dry_run:
        print(plan)
        return

    distiller = LadderDistiller(plan)
    if not args.verbose:
        _show_only_a_bar(distiller)
    distiller.train(checkpoint)
    if distiller.is_world_process_zero():
        for model, folder in zip(models, folders, strict=True):
            print(model.ladder)
            save_or_rescue(model, folder, args.overwrite)
    if settings.push_to_hub:
        distiller.push_to_hub()


def _check_disk(output: Path, plan: "DistillationPlan") -> None:
    """Refuse a disk with no room for the family, and have the plan keep no more checkpoints than fit beside it."""
    from transformers.trainer_utils import SaveStrategy

    from hf_ladder.distillation.checkpoints import checkpoint_bytes
    from hf_ladder.pipeline.cost.disk import require_room

    settings, footprint = plan.args, plan.footprint
    spare = require_room(output, footprint.family_bytes, "the family")
    if settings.save_strategy == "no":
        return
    spare += checkpoint_bytes(output)  # those that are there already will be replaced
    # An old checkpoint is deleted only once the new one is whole, so for a while there is one more than is kept.
    if (most := spare // footprint.checkpoint_bytes - 1) > 0:
        plan.most_checkpoints = min(most, plan.most_checkpoints or most)
    else:
        warn_of_no_checkpoints(2 * footprint.checkpoint_bytes, output, spare)
        settings.save_strategy = SaveStrategy.NO


def _show_only_a_bar(distiller: "LadderDistiller") -> None:
    """Show a plain bar, in place of the dictionaries that Trainer prints."""
    from transformers import PrinterCallback, ProgressCallback

    class Bar(ProgressCallback):
        def on_train_begin(self, *args: object, **kwargs: object) -> None:
            super().on_train_begin(*args, **kwargs)
            if self.training_bar is not None:
                self.training_bar.set_description_str("Distilling")

        def on_log(self, *args: object, logs: dict[str, float], **kwargs: object) -> None:
            if self.training_bar is not None and "loss" in logs:
                self.training_bar.set_postfix_str(f"KL {logs['loss']:.3f}")

    distiller.remove_callback(PrinterCallback)
    if distiller.pop_callback(ProgressCallback) is not None:
        distiller.add_callback(Bar)


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        _trainer_parser().print_help()
        parser.exit()


def _trainer_parser() -> argparse.ArgumentParser:
    from transformers import HfArgumentParser

    from hf_ladder.distillation.arguments import LadderDistillationArguments

    class Parser(HfArgumentParser):
        def error(self, message: str) -> NoReturn:  # and not pages of usage
            raise LadderError(message)

    return Parser(LadderDistillationArguments, prog="hf-ladder distill", allow_abbrev=False)


def _arguments(args: argparse.Namespace) -> "LadderDistillationArguments":
    from hf_ladder.distillation.arguments import PAPER, LadderDistillationArguments
    from hf_ladder.loading.checkpoints import usable_device

    if args.device not in (None, "cpu", "cuda"):
        raise LadderError("distill takes --device cpu or cuda. To choose among GPUs, set CUDA_VISIBLE_DEVICES.")
    parser = _trainer_parser()
    if args.preset:
        parser.set_defaults(**PAPER)
    # Without use_cpu, launched processes on a CPU would not connect.
    parser.set_defaults(use_cpu=str(usable_device(args.device)) == "cpu", disable_tqdm=args.quiet)
    settings: dict[str, Any] = vars(parser.parse_args(args.trainer_flags))
    if args.output:
        settings["output_dir"] = str(args.output)
    if args.rungs:
        settings["sparsities"] = args.rungs
    for name in ("data", "values", "overwrite"):
        if getattr(args, name):
            settings[name] = getattr(args, name)
    settings["check_memory"] &= not args.no_memory_check
    try:
        return LadderDistillationArguments(**settings)
    except (ValueError, ImportError) as error:
        raise LadderError(str(error)) from error
