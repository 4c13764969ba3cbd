"""`hf-ladder push`."""

import argparse
import logging

from hf_ladder.cli.flags import FAMILY_HELP, add_dry_run_flag, add_trust_flag, path, require_one_process
from hf_ladder.rung_names import find_rung, show_rungs

logger = logging.getLogger(__name__)


HELP = "publish a family on the Hugging Face Hub"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("family", metavar="FAMILY", help=FAMILY_HELP)
    parser.add_argument("repo_id", metavar="REPO_ID", help="such as me/family")
    privacy = parser.add_mutually_exclusive_group()
    privacy.add_argument("--private", action="store_true", default=None, help="refuse to publish in the open")
    privacy.add_argument(
        "--public",
        action="store_false",
        dest="private",
        default=None,
        help="make a new repo public (default: only if the base model is public and ungated)",
    )
    parser.add_argument("--token", help="default: HF_TOKEN, or the one from `hf auth login`")
    parser.add_argument("--revision", help="the branch to push to")
    parser.add_argument("--commit-message")
    parser.add_argument("--card", type=path, metavar="FILE", help="a card to publish in place of the generated one")
    parser.add_argument("--plain-rungs", nargs="+", default=[], metavar="RUNG", help="publish these as exports too")
    add_dry_run_flag(parser)
    add_trust_flag(parser)


def run(args: argparse.Namespace) -> None:
    require_one_process("push")

    from hf_ladder.loading.rungs import load_ladder
    from hf_ladder.publishing.card_file import card_in, has_own_text

    local_card = card_in(path(args.family))
    if args.card is None and local_card and has_own_text(local_card):
        logger.warning(
            "The family's README.md has your own text, which is not pushed. To publish it, give it as --card."
        )
    if args.dry_run:
        print(_describe(args))
        return
    model = load_ladder(args.family, trust_remote_code=args.trust_remote_code)
    commit = model.ladder.push_to_hub(
        args.repo_id,
        private=args.private,
        token=args.token,
        revision=args.revision,
        commit_message=args.commit_message,
        plain_rungs=args.plain_rungs,
        card=args.card,
    )
    print(f"Pushed the family: {commit.commit_url}")


def _describe(args: argparse.Namespace) -> str:
    """Say what a push would do, without looking at the repo or checking the token."""
    from hf_ladder.family.reader import StoredFamily
    from hf_ladder.publishing.hub import plain_branch
    from hf_ladder.utils.sizes import show_bytes

    stored = StoredFamily(args.family)
    rungs = show_rungs(stored.rungs)
    lines = [f"Would push the rungs {rungs} ({show_bytes(sum(stored.file_sizes().values()))}) to {args.repo_id}."]
    for wanted in args.plain_rungs:
        rung = find_rung(wanted, stored.rungs)
        branch = plain_branch(rung, stored.rungs[rung], args.revision)
        lines.append(f"Would push an export of rung {rung} to the branch {branch}.")
    return "\n".join(lines)
