"""The `hf-ladder` command. Heavy libraries are imported only once a command needs them."""

import argparse
import dataclasses
import json
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import __version__
from .config import PRESETS, LadderPruningConfig
from .errors import LadderError


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    logging.basicConfig(format="%(levelname)s: %(message)s")
    try:
        args.run(args)
    except (LadderError, OSError) as error:
        print("hf-ladder: error:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("hf-ladder: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-ladder", description="Prune a causal language model to a nested family of sparsities."
    )
    parser.add_argument("--version", action="version", version=f"hf-ladder {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, help: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=help, description=help)
        sub.set_defaults(run=run)
        sub.add_argument("--revision", help="the Hub repo's branch, tag or commit")
        return sub

    prune = command("prune", _prune, "prune a model, or go on from a family's rung, and save the family")
    prune.add_argument("model", metavar="MODEL", help="a checkpoint or a family: a folder or a Hub id")
    prune.add_argument("--output", required=True, type=_folder, metavar="DIR", help="the family's folder")
    prune.add_argument("--overwrite", action="store_true", help="replace a family that is in DIR")
    prune.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the checkpoint's")
    prune.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    prune.add_argument("--offload", metavar="cpu|DIR", help="where to keep statistics and finished rungs")
    prune.add_argument("--from-sparsity", metavar="S", help="the rung of a family to go on from (default: its last)")
    prune.add_argument("--dense-model", metavar="MODEL", help="the model that a pruned MODEL should stay close to")
    prune.add_argument("--no-checkpoint", action="store_true", help="keep nothing in DIR to resume from")
    prune.add_argument("--quiet", action="store_true", help="show no progress bars")
    base = prune.add_mutually_exclusive_group()
    base.add_argument("--preset", choices=tuple(PRESETS), help="settings to start from")
    base.add_argument("--config", metavar="FILE", help="a ladder_config.json to start from")
    _add_settings(prune)

    inspect = command("inspect", _inspect, "show a family's rungs and how they were made")
    inspect.add_argument("family", metavar="FAMILY", help="a folder or a Hub id")
    view = inspect.add_mutually_exclusive_group()
    view.add_argument("--matrices", action="store_true", help="add each matrix's sparsity")
    view.add_argument("--json", action="store_true", help="print the whole report")

    export = command("export", _export, "write one rung as a plain transformers checkpoint")
    export.add_argument("family", metavar="FAMILY", help="a folder or a Hub id")
    export.add_argument("--sparsity", required=True, help="the rung")
    export.add_argument("--output", required=True, type=_folder, metavar="DIR", help="a new or empty folder")
    for sub in (prune, export):
        sub.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    return parser


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def _add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    for option in dataclasses.fields(LadderPruningConfig):
        if flag := dict(option.metadata):
            if option.default is not None:
                shown = option.default if isinstance(option.default, tuple) else (option.default,)
                flag["help"] += f" (default: {' '.join(map(str, shown))})"
            group.add_argument("--" + option.name.replace("_", "-"), default=argparse.SUPPRESS, **flag)


def _prune(args: argparse.Namespace) -> None:
    given = {option.name for option in dataclasses.fields(LadderPruningConfig)} & vars(args).keys()
    settings = {name: getattr(args, name) for name in given}
    if args.config:
        config = LadderPruningConfig.from_pretrained(args.config, **settings)
    else:
        config = LadderPruningConfig(**PRESETS.get(args.preset, {}) | settings)
    if args.offload not in (None, "cpu") and _folder(args.offload).resolve().is_relative_to(args.output.resolve()):
        raise LadderError("--offload must lie outside --output.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise LadderError("Pruning runs in one process: start it without a launcher.")

    from safetensors import SafetensorError
    from transformers.utils.logging import disable_progress_bar

    from .family.staging import WORKING_PREFIX
    from .loading import load_model
    from .outputs.saving import check_destination
    from .pruner import LadderPruner

    check_destination(args.output, args.overwrite)
    if args.quiet:
        disable_progress_bar()
    options = {"device": args.device, "dtype": args.dtype or "auto", "trust_remote_code": args.trust_remote_code}
    model, tokenizer = load_model(args.model, args.from_sparsity, revision=args.revision, **options)
    dense_model = load_model(args.dense_model, **options)[0] if args.dense_model else None
    if dense_model is not None and hasattr(dense_model, "ladder") and 0 in dense_model.ladder.sparsities:
        dense_model.ladder.select(0)
    working_files = args.output / f"{WORKING_PREFIX}checkpoint"
    pruner = LadderPruner(config, offload=args.offload, checkpoint_dir=None if args.no_checkpoint else working_files)
    pruner.prune(model, tokenizer=tokenizer, dense_model=dense_model)
    print(model.ladder)
    try:
        model.ladder.save_pretrained(args.output, overwrite=args.overwrite)
    except (LadderError, OSError, SafetensorError) as error:  # the folder was taken meanwhile, or its disk is full
        rescue = tempfile.mkdtemp(prefix="hf-ladder-family-")
        model.ladder.save_pretrained(rescue)
        raise LadderError(f"{error} The family was saved to {rescue} instead.") from error
    if not args.no_checkpoint:
        shutil.rmtree(working_files, ignore_errors=True)
    print(f"Saved the family to {args.output}")


def _inspect(args: argparse.Namespace) -> None:
    from .family.manifest import MANIFEST_FILE, REPORT_FILE, Manifest, read_report
    from .outputs.summary import describe, matrix_table
    from .source import Source

    source = Source(args.family, {"revision": args.revision})
    manifest = Manifest.read(source.fetch(MANIFEST_FILE))
    report = read_report(source.fetch(REPORT_FILE))
    if args.json:
        print(json.dumps(report, indent=1))
        return
    size = sum(source.fetch(name).stat().st_size for name in manifest.files) if source.is_local else None
    print(describe(report, manifest.shared_values, size))
    if args.matrices:
        print("\n" + matrix_table(report))


def _export(args: argparse.Namespace) -> None:
    from .ladder import check_export_folder
    from .loading import load_ladder

    check_export_folder(args.output)
    model = load_ladder(args.family, args.sparsity, revision=args.revision, trust_remote_code=args.trust_remote_code)
    model.ladder.export(args.output)
    print(f"Exported rung {model.ladder.sparsity} to {args.output}")
