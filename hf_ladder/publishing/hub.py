"""Publishing to a Hub repo. Each push is one commit, so a reader sees the old files or the new ones."""

import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

from hf_ladder.errors import LadderError
from hf_ladder.family.entries import Report
from hf_ladder.family.manifest import MANIFEST_FILE, Manifest
from hf_ladder.models.origin import is_of_published_weights
from hf_ladder.publishing.card import PLOT_FILES, Address
from hf_ladder.publishing.card_file import BACKUP, BESIDE, CARD, place_card, with_digest
from hf_ladder.publishing.export import is_of_checkpoint
from hf_ladder.utils.atomic import WORKING_PREFIX
from hf_ladder.utils.hub_source import HUB_ERRORS

logger = logging.getLogger(__name__)

#: The client reports a failed upload as a RuntimeError, and a refused card as a ValueError.
_FAILURES: tuple[type[Exception], ...] = (*HUB_ERRORS, RuntimeError, ValueError)
_PLAIN_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")


def plain_commit_title(sparsity: float) -> str:
    """It is how a later push knows the branch for its own, so it must stay as 0.2.0 had it."""
    return f"Upload rung {sparsity} as a plain checkpoint"


def plain_branch(sparsity: float, revision: str | None) -> str:
    return f"sparsity-{sparsity}" if revision in (None, "main") else f"{revision}-sparsity-{sparsity}"


class Repo:
    """Making one checks the token, the privacy and what the repo holds, before anything large is written."""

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

    def plain_rungs(self) -> dict[float, str]:
        """The branches that earlier pushes gave this revision's rungs as plain checkpoints, by sparsity."""
        prefix, found = plain_branch(0.5, self._branch).removesuffix("0.5"), {}
        with self._reporting():
            for branch in self._api.list_repo_refs(self.name).branches:
                rung = re.fullmatch(rf"{re.escape(prefix)}(0\.\d+|\de-\d+)", branch.name)
                if rung and self._serves_plain_rung(branch.name, float(rung[1])):
                    found[float(rung[1])] = branch.name
        return found

    def _serves_plain_rung(self, branch: str, sparsity: float) -> bool:
        """The user may have a checkpoint of their own on a branch with such a name."""
        titles = [commit.title for commit in self._api.list_repo_commits(self.name, revision=branch)]
        has_weights = any(fnmatch(name, _PLAIN_WEIGHTS[0]) for name in self._look(branch)[1])
        return has_weights and plain_commit_title(sparsity) in titles

    def branch_card(self, branch: str) -> bytes | None:
        """A new branch starts with main's card, which is not its own."""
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

    def address(self, revision: str | None, branches: Mapping[float, str] | None = None) -> Address:
        return Address(self.name, None if revision == "main" else revision, branches or {}, on_hub=True)

    def replace_family(self, folder: Path, message: str) -> CommitInfo:
        with self._reporting():
            return self._commit(folder, self._old_files, self._branch, self._head, message)

    def replace_branch(self, branch: str, folder: Path, message: str) -> None:
        """Leave no other checkpoint there, since some servers load every weights file that they find."""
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
