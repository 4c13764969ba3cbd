"""`hf-ladder distill`."""

import argparse
from typing import Any, NoReturn

from hf_ladder.cli.common import add_source_flags, command, path, save_or_rescue, source_options
from hf_ladder.errors import LadderError


def register(commands: Any) -> None:
    parser = command(
        commands,
        "distill",
        _distill,
        "train a family's rungs to imitate the dense model, and save the family",
        epilog="Every field of LadderDistillationArguments is a flag too, Trainer's among them: --max-steps, "
        "--learning-rate, --bf16, --seq-len, --push-to-hub and so on. --help-all lists them.",
        allow_abbrev=False,
    )
    parser.set_defaults(trainer_flags=[])
    parser.add_argument(
        "families", nargs="+", metavar="FAMILY", help="a folder or a Hub id; or several of one rung each"
    )
    parser.add_argument("--output", "--output-dir", "--output_dir", required=True, type=path, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace a family that is in DIR")
    parser.add_argument("--data", help="self (the default), c4, wikitext2, a file, a folder or a Hub data set id")
    parser.add_argument("--eval-data", metavar="DATA", help="the text that judges the rungs (default: part of --data)")
    parser.add_argument("--teacher", metavar="MODEL", help="default: the family's base model")
    parser.add_argument("--values", choices=("shared", "per_rung"), help="default: the kind that the family has")
    parser.add_argument("--sparsities", nargs="+", metavar="S", help="the rungs to train (default: all)")
    parser.add_argument("--preset", choices=("paper",), help="settings to start from")
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help="list the other flags")
    add_source_flags(parser)


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        _trainer_parser().print_help()
        parser.exit()


def _trainer_parser() -> Any:
    from transformers import HfArgumentParser

    from hf_ladder.distillation.arguments import LadderDistillationArguments

    class Parser(HfArgumentParser):
        def error(self, message: str) -> NoReturn:  # and not pages of usage
            raise LadderError(message)

    return Parser(LadderDistillationArguments, prog="hf-ladder distill", allow_abbrev=False)


def _arguments(args: argparse.Namespace) -> Any:
    import torch

    from hf_ladder.distillation.arguments import PAPER, LadderDistillationArguments

    parser = _trainer_parser()
    own = {name: value for name in ("data", "values", "sparsities", "overwrite") if (value := getattr(args, name))}
    # Without use_cpu, launched processes on a CPU would not connect.
    parser.set_defaults(**PAPER if args.preset else {}, use_cpu=not torch.cuda.is_available())
    given = vars(parser.parse_args(args.trainer_flags))
    try:
        return LadderDistillationArguments(**given | own | {"output_dir": str(args.output)})
    except (ValueError, ImportError) as error:
        raise LadderError(str(error)) from error


def _distill(args: argparse.Namespace) -> None:
    from hf_ladder.distillation.distiller import LadderDistiller, family_folders
    from hf_ladder.distillation.resuming import last_checkpoint
    from hf_ladder.family.manifest import MANIFEST_FILE
    from hf_ladder.loading.rungs import find_base_model, load_dense, load_ladder
    from hf_ladder.publishing.save import check_destination

    settings = _arguments(args)
    models = [load_ladder(family, **source_options(args)) for family in args.families]
    folders = family_folders(models, args.output)
    for folder in folders:
        check_destination(folder, args.overwrite)
    trust = {"trust_remote_code": args.trust_remote_code}
    if args.teacher:
        teacher = load_dense(args.teacher, "cpu", **trust)
    else:
        teacher = find_base_model(models[0], "Name the dense model with --teacher.", **trust)
    distiller = LadderDistiller(models, teacher, settings, eval_dataset=args.eval_data)
    # Checkpoints from before a family was saved are those of the run that made it.
    saved = min(each.stat().st_mtime if each.exists() else 0 for each in (f / MANIFEST_FILE for f in folders))
    distiller.train(settings.resume_from_checkpoint or last_checkpoint(args.output, after=saved))
    if distiller.is_world_process_zero():
        for model, folder in zip(models, folders, strict=True):
            print(model.ladder)
            save_or_rescue(model, folder, args.overwrite)
    if settings.push_to_hub:
        distiller.push_to_hub()
