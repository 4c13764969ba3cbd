"""`hf-ladder export` and `hf-ladder push`."""

import argparse
import logging
from typing import Any

from hf_ladder.cli.common import FAMILY_HELP, add_source_flags, command, path, require_one_process, source_options

logger = logging.getLogger(__name__)


def register(commands: Any) -> None:
    export = command(commands, "export", _export, "write one rung as a plain transformers checkpoint")
    export.add_argument("family", metavar="FAMILY", help=FAMILY_HELP)
    export.add_argument("--sparsity", required=True, help="the rung")
    export.add_argument("--output", required=True, type=path, metavar="DIR", help="a new or empty folder")
    add_source_flags(export)

    push = command(commands, "push", _push, "publish a family on the Hugging Face Hub")
    push.add_argument("family", metavar="FAMILY", help=FAMILY_HELP)
    push.add_argument("repo_id", metavar="REPO_ID", help="such as me/family")
    privacy = push.add_mutually_exclusive_group()
    privacy.add_argument("--private", action="store_true", default=None, help="refuse to publish in the open")
    privacy.add_argument(
        "--public",
        action="store_false",
        dest="private",
        default=None,
        help="make a new repo public (default: only if the base model is public and ungated)",
    )
    push.add_argument("--token", help="default: HF_TOKEN, or the one from `hf auth login`")
    push.add_argument("--revision", help="the branch to push to")
    push.add_argument("--commit-message")
    push.add_argument("--card", type=path, metavar="FILE", help="a card to publish in place of the generated one")
    push.add_argument(
        "--plain-rungs", nargs="+", default=[], metavar="S", help="also publish these as plain checkpoints"
    )
    push.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")


def _export(args: argparse.Namespace) -> None:
    from hf_ladder.loading.rungs import load_ladder
    from hf_ladder.publishing.export import check_export_folder

    check_export_folder(args.output)
    model = load_ladder(args.family, args.sparsity, **source_options(args))
    model.ladder.export(args.output)
    print(f"Exported rung {model.ladder.sparsity} to {args.output}")


def _push(args: argparse.Namespace) -> None:
    require_one_process("push")

    from hf_ladder.loading.rungs import load_ladder
    from hf_ladder.publishing.card_file import CARD, has_own_text

    local_card = path(args.family) / CARD
    if args.card is None and local_card.is_file() and has_own_text(local_card.read_bytes()):
        logger.warning(
            "The family's README.md has your own text, which is not pushed. To publish it, give it as --card."
        )
    model = load_ladder(args.family, trust_remote_code=args.trust_remote_code)
    options = {
        name: getattr(args, name) for name in ("private", "token", "revision", "commit_message", "plain_rungs", "card")
    }
    commit = model.ladder.push_to_hub(args.repo_id, **options)
    print(f"Pushed the family: {commit.commit_url}")
