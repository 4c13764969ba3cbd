"""Pushing a family, and some of its rungs as plain checkpoints."""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import CommitInfo, cached_assets_path

from hf_ladder.publishing.card_file import CARD
from hf_ladder.publishing.contents import contents_of
from hf_ladder.publishing.export import export_rung
from hf_ladder.publishing.hub import Repo, plain_branch, plain_commit_title
from hf_ladder.publishing.save import write_family
from hf_ladder.runtime.attachment import Attachment
from hf_ladder.utils.atomic import write_errors

logger = logging.getLogger(__name__)


def push_family(
    attachment: Attachment,
    repo_id: str,
    private: bool | None,
    token: str | bool | None,
    revision: str | None,
    commit_message: str | None,
    plain_rungs: Sequence[float],
    card: str | os.PathLike[str] | None,
) -> CommitInfo:
    """As `Ladder.push_to_hub` describes."""
    contents = contents_of(attachment)
    branches = {rung: plain_branch(rung, revision) for rung in map(contents.family.find, plain_rungs)}
    own_card = None if card is None else Path(card).expanduser().read_bytes()
    repo = Repo(repo_id, private, token, revision, contents.report, attachment.source_repo)
    if private is None and repo.is_private:
        logger.warning("%s is private. To open it to all, change its settings on the Hub.", repo.name)
    # Plain rungs of an earlier push must not go on serving the old weights.
    earlier = repo.plain_rungs()
    branches |= {rung: branch for rung, branch in earlier.items() if rung in contents.family.sparsities}

    # The branches go first, so that the card never names one that is not there.
    for rung, branch in branches.items():
        with _staging_folder() as name, attachment.visiting(rung):
            export_rung(Path(name), contents, rung, repo.address(branch), repo.branch_card(branch))
            repo.replace_branch(branch, Path(name), plain_commit_title(rung))
    with _staging_folder() as name:
        folder = Path(name)
        old_card = repo.card if own_card is None else None
        with write_errors(folder):
            write_family(folder, contents, repo.address(revision, branches), old_card, "weights-1", repo.own_files)
        if own_card is not None:
            (folder / CARD).write_bytes(own_card)
        commit = repo.replace_family(folder, commit_message or "Upload a family of pruned models")
    for rung in earlier.keys() - branches.keys():
        repo.withdraw(earlier[rung])
    return commit


def _staging_folder() -> tempfile.TemporaryDirectory[str]:
    """Beside the Hub's cache, where models are known to fit. The system's own folder is often small, or in memory."""
    return tempfile.TemporaryDirectory(dir=cached_assets_path("hf_ladder", subfolder="pushes"))
