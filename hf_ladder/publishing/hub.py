"""Publishing to a Hub repo. Each push is one commit, so a reader sees the old files or the new ones."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, cached_assets_path
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from hf_ladder.attachment import Attachment
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import Report
from hf_ladder.family.manifest import MANIFEST_FILE, Manifest
from hf_ladder.models.origin import is_of_published_weights
from hf_ladder.publishing.card import PLOT_FILES, Address
from hf_ladder.publishing.card_file import BACKUP, BESIDE, CARD, place_card, with_digest
from hf_ladder.publishing.export import export_rung, is_of_checkpoint
from hf_ladder.publishing.save import write_family
from hf_ladder.rung_names import RungName, is_size, matching_rungs, parse_rung
from hf_ladder.utils.atomic import WORKING_PREFIX, write_errors
from hf_ladder.utils.hub_source import HUB_ERRORS

logger = logging.getLogger(__name__)


#: The client reports a failed upload as a RuntimeError, and a refused card as a ValueError.
_FAILURES: tuple[type[Exception], ...] = (*HUB_ERRORS, RuntimeError, ValueError)
_PLAIN_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")


def plain_branch(rung: RungName, sparsity: float, revision: str | None) -> str:
    """The branch for a rung as a plain checkpoint. A pattern goes by its sparsity, since git allows no colon."""
    return _branch_prefix(revision) + (f"size-{rung}" if is_size(rung) else f"sparsity-{sparsity}")


def _branch_prefix(revision: str | None) -> str:
    return "" if revision in (None, "main") else f"{revision}-"


def _plain_label(branch: str) -> str:
    """The sparsity or the size in the name of a plain rung's branch."""
    return re.split("sparsity-|size-", branch)[-1]


def _plain_commit_title(branch: str) -> str:
    """The title by which a later push knows a branch for its own. It must stay as 0.2.0 had it."""
    return f"Upload rung {_plain_label(branch)} as a plain checkpoint"


class Repo:
    """A repo to push to. Making one checks the token, the privacy and its files, before anything large is written."""

    def __init__(
        self,
        repo_id: str,
        private: bool | None,
        token: str | bool | None,
        revision: str | None,
        report: Report,
        source: str | None,
    ) -> None:
        """`source` is the repo that the family was loaded from, if any."""
        self._api = HfApi(token=token)
        self._branch = revision
        self.name = repo_id
        with self._reporting():
            origin = report["model"]["origin"]
            parents = [name for name in (origin["name"] if origin["on_hub"] else None, source) if name]
            access = {name: self._is_open(name) for name in parents if private is None}
            is_public_work = is_of_published_weights(report) and all(access.values())
            creates_private = not is_public_work if private is None else private
            self.name = self._api.create_repo(repo_id, private=creates_private, exist_ok=True).repo_id
            # create_repo leaves an existing repo as public as it was.
            self.is_private = bool(self._api.model_info(self.name).private)
            if private and not self.is_private:
                raise LadderError(f"{self.name} exists and is public. Make it private on the Hub, or choose another.")
            if not self.is_private and (closed := [name for name, is_open in access.items() if is_open is False]):
                raise LadderError(
                    f"{self.name} is public, but the family comes from {closed[0]}, which is private or gated. To "
                    "publish it all the same, pass private=False (--public)."
                )
            self._head, files = self._look(revision)
            if plain := [name for name in files if any(fnmatch(name, pattern) for pattern in _PLAIN_WEIGHTS)]:
                raise LadderError(
                    f"{self.name} holds a plain checkpoint ({plain[0]}), which from_pretrained would give in place of "
                    "a rung. Push the family to another repo."
                )
            self._old_files = set(files) & {*self._family_files(files), *PLOT_FILES}
            #: What the repo holds that is not a family's.
            self.own_files = {name.partition("/")[0] for name in set(files) - self._old_files}
            self.card = self._download(CARD, self._head) if CARD in files else None

    def plain_branches(self) -> set[str]:
        """The branches on which earlier pushes put this revision's rungs as plain checkpoints."""
        form = re.escape(_branch_prefix(self._branch)) + r"(sparsity-(0\.\d+|\de-\d+)|size-[\d.]+[A-Za-z]+)"
        with self._reporting():
            names = [branch.name for branch in self._api.list_repo_refs(self.name).branches]
            return {name for name in names if re.fullmatch(form, name) and self._serves_plain_rung(name)}

    def _serves_plain_rung(self, branch: str) -> bool:
        """Whether a push of ours put weights there. The user may have a checkpoint on a branch with such a name."""
        titles = [commit.title for commit in self._api.list_repo_commits(self.name, revision=branch)]
        has_weights = any(fnmatch(name, _PLAIN_WEIGHTS[0]) for name in self._look(branch)[1])
        return has_weights and _plain_commit_title(branch) in titles

    def branch_card(self, branch: str) -> bytes | None:
        """A branch's own card. None for a new branch, which starts with main's."""
        with self._reporting():
            head, files = self._look(branch)
            has_own_card = CARD in files and not self._is_inherited(head, files)
            return self._download(CARD, head) if has_own_card else None

    def withdraw(self, branch: str) -> None:
        """Take the weights off the branch of a rung that is gone. Its history keeps them."""
        logger.warning("The family no longer has the rung on the branch %s, so its weights are taken off.", branch)
        with tempfile.TemporaryDirectory() as folder:
            notice = with_digest("The family in this repo no longer has this rung.")
            for name, content in place_card(notice, self.branch_card(branch)).items():
                Path(folder, name).write_bytes(content)
            self.replace_branch(branch, Path(folder), "Withdraw a rung that the family no longer has")

    def address(self, revision: str | None, branches: Mapping[str, RungName] | None = None) -> Address:
        return Address(self.name, None if revision == "main" else revision, branches or {}, on_hub=True)

    def replace_family(self, folder: Path, message: str) -> CommitInfo:
        with self._reporting():
            return self._commit(folder, self._old_files, self._branch, self._head, message)

    def replace_branch(self, branch: str, folder: Path, message: str) -> None:
        """Put a checkpoint on a branch and leave no other there, since some servers load all the weights they find."""
        with self._reporting():
            head, files = self._look(branch)
            is_new = self._is_inherited(head, files)
            old = {name for name in files if is_new or is_of_checkpoint(name)}
            if others := set(files) - old - {".gitattributes", CARD, BESIDE, BACKUP}:
                logger.warning("%s on the branch %s is yours, and stays: it may be out of date.", min(others), branch)
            self._commit(folder, old - {".gitattributes"}, branch, head, message)

    def _is_inherited(self, head: str | None, files: list[str]) -> bool:
        """Whether a plain rung's branch has only what it got from the branch that it starts from."""
        return head == self._head or MANIFEST_FILE in files

    def _is_open(self, repo: str) -> bool | None:
        """Whether anyone may download it. None if that is not known."""
        try:
            info = self._api.model_info(repo)
        except RepositoryNotFoundError:  # which is how a private repo looks to others
            return False
        except HUB_ERRORS:
            return None
        return not (info.private or info.gated)

    def _download(self, name: str, commit: str | None) -> bytes:
        with tempfile.TemporaryDirectory() as cache:
            return Path(self._api.hf_hub_download(self.name, name, revision=commit, cache_dir=cache)).read_bytes()

    def _look(self, branch: str | None) -> tuple[str | None, list[str]]:
        """A branch's commit and files. A new one will start from main's."""
        try:
            info = self._api.model_info(self.name, revision=branch)
        except RevisionNotFoundError:
            info = self._api.model_info(self.name)
        return info.sha, [sibling.rfilename for sibling in info.siblings or ()]

    def _family_files(self, files: list[str]) -> list[str]:
        if MANIFEST_FILE not in files:
            return []
        with tempfile.TemporaryDirectory() as cache:
            path = self._api.hf_hub_download(self.name, MANIFEST_FILE, revision=self._head, cache_dir=cache)
            return Manifest.read(Path(path)).files

    def _commit(self, folder: Path, old: set[str], branch: str | None, head: str | None, message: str) -> CommitInfo:
        new = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        new = {name: path for name, path in new.items() if not name.startswith(WORKING_PREFIX)}
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in sorted(old - new.keys())),
            *(CommitOperationAdd(name, path) for name, path in new.items()),
        ]
        if branch not in (None, "main"):
            self._api.create_branch(self.name, branch=str(branch), revision=head, exist_ok=True)
        # With the parent named, the Hub refuses this commit if another has come between.
        return self._api.create_commit(
            self.name, operations, commit_message=message, revision=branch, parent_commit=head
        )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except LadderError:
            raise
        except _FAILURES as error:
            cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            hint = " Give a token that may write there, or run `hf auth login`." if status in (401, 403) else ""
            raise LadderError(f"The push to {self.name} failed: {cause}{hint}") from error


def push_family(
    attachment: Attachment,
    repo_id: str,
    private: bool | None,
    token: str | bool | None,
    revision: str | None,
    commit_message: str | None,
    plain_rungs: Sequence[RungName],
    card: str | os.PathLike[str] | None,
) -> CommitInfo:
    """Publish a family, and some of its rungs as plain checkpoints. `Ladder.push_to_hub` describes the arguments."""
    attachment.prepare_to_write()
    rungs = attachment.family.rungs
    branches = {plain_branch(rung, rungs[rung], revision): rung for rung in map(attachment.find, plain_rungs)}
    own_card = None if card is None else Path(card).expanduser().read_bytes()
    repo = Repo(repo_id, private, token, revision, attachment.current_report(), attachment.source_repo)
    if private is None and repo.is_private:
        logger.warning("%s is private. To open it to all, change its settings on the Hub.", repo.name)
    # Plain rungs of an earlier push must not go on serving the old weights.
    earlier = repo.plain_branches()
    for branch in earlier:
        if len(found := matching_rungs(parse_rung(_plain_label(branch)), rungs)) == 1:
            branches[branch] = found[0]

    # The branches go first, so that the card never names one that is not there.
    for branch, rung in branches.items():
        with _staging_folder() as name, attachment.visiting(rung):
            export_rung(Path(name), attachment, repo.address(branch), repo.branch_card(branch))
            repo.replace_branch(branch, Path(name), _plain_commit_title(branch))
    with _staging_folder() as name:
        folder = Path(name)
        old_card = repo.card if own_card is None else None
        with write_errors(folder):
            write_family(folder, attachment, repo.address(revision, branches), old_card, "weights-1", repo.own_files)
        if own_card is not None:
            (folder / CARD).write_bytes(own_card)
        commit = repo.replace_family(folder, commit_message or "Upload a family of pruned models")
    for branch in earlier - branches.keys():
        repo.withdraw(branch)
    return commit


def _staging_folder() -> tempfile.TemporaryDirectory[str]:
    """A temporary folder beside the Hub's cache, where models are known to fit. The system's is often small."""
    return tempfile.TemporaryDirectory(dir=cached_assets_path("hf_ladder", subfolder="pushes"))
