"""`model.ladder`: moving a model between its rungs, and saving them."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.display.terminal import rung_table
from hf_ladder.errors import LadderError
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.family import Family
from hf_ladder.family.original import Original
from hf_ladder.family.report import Report, after_fine_tuning, restricted
from hf_ladder.family.verify import verify_shapes
from hf_ladder.models.base_checkpoint import recover_original
from hf_ladder.models.checks import require_described_by_config
from hf_ladder.models.placement import materialised, real_tensors
from hf_ladder.models.targets import Target, find_targets
from hf_ladder.publishing.card_file import CARD
from hf_ladder.publishing.export import save_plain
from hf_ladder.publishing.hub import Repo, plain_branch
from hf_ladder.publishing.save import Contents, save_family, write_family
from hf_ladder.runtime.size import held_bytes, rung_bytes
from hf_ladder.utils.atomic import write_errors
from hf_ladder.utils.rounding import is_cast_of
from hf_ladder.utils.tensor_store import Workspace

logger = logging.getLogger(__name__)

_SAMPLED_VALUES, _SAMPLED_PER_ROW = 1021, 4


class Ladder:
    """A model's family. It is a plain attribute: the model's modules and state dict know nothing of it."""

    #: How the model holds its targets.
    runtime = "dense"
    #: The Hub repo that the family was loaded from, which may be private.
    source_repo: str | None = None

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        sparsity: float,
        report: Report,
        tokenizer: Any,
        original: Original | None = None,
    ) -> None:
        self._model = model
        self._sparsity = sparsity
        self.family = family
        #: Settings, versions, steps and losses; see docs/format.md.
        self.report = report
        #: Saved with the family. None if the model came without one.
        self.tokenizer = tokenizer
        #: What the family carries of its base checkpoint.
        self.original = original
        self._base_samples = self._sample_base()

    @property
    def sparsities(self) -> tuple[float, ...]:
        return self.family.sparsities

    @property
    def sparsity(self) -> float:
        """The rung that the model stands on."""
        return self._sparsity

    def select(self, sparsity: float, *, discard_changes: bool = False) -> None:
        """Put a rung's weights into the model, in place.

        Weights that were changed since the last `select`, by training for instance, are in no rung and
        would be lost, so this refuses unless `discard_changes` is set.
        """
        rung = self.family.find(sparsity)
        if not discard_changes:
            self.require_unchanged()
        try:
            self._write(rung)
        except BaseException:  # a failed download or Ctrl-C must not leave half of each rung
            self._write(self._sparsity)
            raise
        self._sparsity = rung

    @contextmanager
    def visiting(self, sparsity: float) -> Iterator[None]:
        """Stand on a rung for a while."""
        home = self._sparsity
        if self.family.find(sparsity) != home:
            self.select(sparsity)
        try:
            yield
        finally:
            if self._sparsity != home:
                self.select(home)

    def size(self, sparsity: float | None = None) -> int:
        """The bytes of all the tensors that the sparse runtime holds for a rung, in the model's present dtype."""
        rung = self._sparsity if sparsity is None else self.family.find(sparsity)
        return self._sizes([rung])[rung]

    def masks(self, sparsity: float | None = None) -> dict[str, Tensor]:
        """For each target parameter, a CPU tensor of its shape that is True where the rung keeps a weight."""
        rung = self._sparsity if sparsity is None else self.family.find(sparsity)
        return {name: self.family.mask(rung, name) for name in self.family.shapes}

    def apply_masks(self, model: nn.Module, sparsity: float | None = None) -> None:
        """Zero a rung's masked weights in another model of the same shapes. Its survivors are untouched."""
        tensors = self._tensors_of(model)
        for name, mask in self.masks(sparsity).items():
            tensors[name].masked_fill_(~mask.to(tensors[name].device), 0)

    def adopt_weights(self) -> None:
        """After training or merging an adapter: zero what the rung masks, and make the result the family's only rung.

        The other rungs were fitted to the weights as they were before, so they are dropped. Save them first.
        """
        rung, tensors = self._sparsity, self._tensors_of(self._model)
        builder = FamilyBuilder(self.family.shapes, Workspace().host_store)
        for name in self.family.shapes:
            mask = self.family.mask(rung, name, tensors[name].device)
            builder.add(rung, name, tensors[name].masked_fill_(~mask, 0), mask)
        self.replace_family(builder.build(torch.device("cpu")), after_fine_tuning(restricted(self.report, [rung])), {})

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write every rung, the model's config, the tokenizer, the report and a card. `load_ladder` reads them."""
        self.require_unchanged()
        save_family(Path(folder).expanduser(), self._contents(), overwrite)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the model as it stands, with its tokenizer, as a checkpoint that needs no hf_ladder."""
        is_changed = self.changed_tensor() is not None
        if is_changed:
            self._require_zeros()
        save_plain(Path(folder).expanduser(), self._contents(), None if is_changed else self._sparsity)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        commit_message: str | None = None,
        plain_rungs: Sequence[float] = (),
        card: str | os.PathLike[str] | None = None,
    ) -> Any:
        """Publish the family in one commit, and return the Hub's `CommitInfo`.

        Args:
            private: by default, a new repo is private unless all in it is public already, with no fine-tuning.
            revision: the branch to push to, which is made if need be.
            plain_rungs: rungs to publish as plain checkpoints too, each on a branch such as `sparsity-0.7`.
            card: a Markdown file to publish in place of the generated card.
        """
        self.require_unchanged()
        contents = self._contents()
        branches = {rung: plain_branch(rung, revision) for rung in map(self.family.find, plain_rungs)}
        own_card = None if card is None else Path(card).expanduser().read_bytes()
        repo = Repo(repo_id, private, token, revision, self.report, self.source_repo)
        if private is None and repo.is_private:
            logger.warning("%s is private. To open it to all, change its settings on the Hub.", repo.name)
        # Plain rungs of an earlier push must not go on serving the old weights.
        earlier = repo.plain_rungs()
        branches |= {rung: branch for rung, branch in earlier.items() if rung in self.sparsities}
        # The branches go first, so that the card never names one that is not there.
        for rung, branch in branches.items():
            with tempfile.TemporaryDirectory() as folder, self.visiting(rung):
                save_plain(Path(folder), contents, rung, repo.address(branch), repo.branch_card(branch))
                repo.replace_branch(branch, Path(folder), f"Upload rung {rung} as a plain checkpoint")
        with tempfile.TemporaryDirectory() as folder:
            old_card = repo.card if own_card is None else None
            with write_errors(Path(folder)):
                write_family(
                    Path(folder), contents, repo.address(revision, branches), old_card, "weights-1", repo.own_files
                )
            if own_card is not None:
                Path(folder, CARD).write_bytes(own_card)
            commit = repo.replace_family(Path(folder), commit_message or "Upload a family of pruned models")
        for rung in earlier.keys() - branches.keys():
            repo.withdraw(earlier[rung])
        return commit

    def changed_tensor(self) -> str | None:
        """The name of a tensor that no longer holds the current rung's values, if there is one."""
        for name, tensor in self._tensors_of(self._model).items():
            if not is_cast_of(tensor, self.family.tensor(self._sparsity, name, tensor.device)):
                return name
        return None

    def require_unchanged(self) -> None:
        if name := self.changed_tensor():
            raise LadderError(
                f"{name} was changed after rung {self._sparsity} was selected, and the family does not hold the new "
                "values. Save them with model.save_pretrained(). Then either go back to the family's own, with "
                "model.ladder.select(sparsity, discard_changes=True), or drop the other rungs and keep this one, "
                "with model.ladder.adopt_weights()."
            )

    def forget_stale_scores(self) -> None:
        """Training may change only what the rungs share, such as the embeddings. The report then describes none."""
        now = self._sample_base()
        pairs = ((earlier, now[name]) for name, earlier in self._base_samples.items() if name in now)
        if not all(is_cast_of(later, earlier) for earlier, later in pairs):
            self.report = after_fine_tuning(self.report)
        self._base_samples = now

    def replace_family(self, family: Family, report: Report, base: Mapping[str, Tensor]) -> None:
        """For trainers: take on new values, with `base` for tensors that are the same in every rung."""
        tensors = real_tensors(self._model)
        self.family, self.report = family, report
        for name, value in base.items():
            tensors[name].copy_(value)
        self._write(self._sparsity)
        self._base_samples = self._sample_base()

    def note_rung(self, sparsity: float) -> None:
        """For trainers: the model has been given this rung's mask."""
        self._sparsity = sparsity

    def __repr__(self) -> str:
        return f"Ladder(sparsities={self.sparsities}, sparsity={self._sparsity})"

    def __str__(self) -> str:
        return rung_table(self.sized_report())

    def sized_report(self) -> Report:
        """The report with every rung's size. Older families have none, and a change of dtype changes them."""
        sizes, model = self._sizes(self.sparsities), self.report["model"] | {"bytes": self._dense_bytes()}
        rungs = [rung | {"bytes": sizes[rung["sparsity"]]} for rung in self.report["rungs"]]
        return self.report | {"model": model, "rungs": rungs}

    def _sizes(self, rungs: Sequence[float]) -> dict[float, int]:
        dense_bytes, known = self._dense_bytes(), {}
        if self.report["model"].get("bytes") == dense_bytes:
            known = {rung["sparsity"]: rung["bytes"] for rung in self.report["rungs"] if "bytes" in rung}
        return {rung: known.get(rung) or self._measure_size(rung, dense_bytes) for rung in rungs}

    def _measure_size(self, rung: float, dense_bytes: int) -> int:
        targets = self._targets()
        return rung_bytes(dense_bytes, targets, lambda target: target.orient(self.family.mask(rung, target.name)))

    def _dense_bytes(self) -> int:
        return held_bytes(self._model)

    def _targets(self) -> list[Target]:
        with materialised(self._model):
            return [target for target in find_targets(self._model) if target.name in self.family.shapes]

    def _contents(self) -> Contents:
        require_described_by_config(self._model)
        self.forget_stale_scores()
        self.original = self.original or recover_original(self._model, self.report["model"]["origin"])
        return Contents(self._model, self.family, self.tokenizer, self.sized_report(), self.original)

    def _require_zeros(self) -> None:
        tensors = self._tensors_of(self._model)
        for name in self.family.shapes:
            if tensors[name].masked_select(~self.family.mask(self._sparsity, name, tensors[name].device)).any():
                raise LadderError(
                    f"{name} has lost the zeros of rung {self._sparsity}, as after merging an adapter, so the export "
                    "would not be that sparse. To write the model as it is, use model.save_pretrained(). To mask it "
                    "again first, which drops the other rungs, call model.ladder.adopt_weights()."
                )

    def _sample_base(self) -> dict[str, Tensor]:
        """Of each tensor that the rungs share, some values from every row: training may change only a few tokens'."""
        own, samples = set(self.family.names), {}
        for name, parameter in self._model.named_parameters():
            if name not in own and not parameter.is_meta:
                rows = torch.atleast_2d(parameter.detach()).flatten(1)
                step = 1 + rows.shape[1] // max(_SAMPLED_PER_ROW, _SAMPLED_VALUES // max(1, len(rows)))
                samples[name] = rows[:, ::step].to("cpu", copy=True)
        return samples

    def _write(self, rung: float) -> None:
        for name, tensor in self._tensors_of(self._model).items():
            value = self.family.tensor(rung, name, tensor.device)
            verify_shapes({name: tuple(value.shape)}, {name: tensor})
            tensor.copy_(value)

    def _tensors_of(self, model: nn.Module) -> dict[str, Tensor]:
        tensors = real_tensors(model)
        for name in self._names_in(model):
            shape = self.family.shapes.get(name)
            if name not in tensors or shape not in (None, tensors[name].shape):
                hint = " Merge its adapter first." if hasattr(model, "peft_config") else ""
                raise LadderError(f"The model has no tensor {name} of shape {shape}, as this family needs.{hint}")
            if tensors[name].is_meta:
                raise LadderError(f"{name} has no values, so it cannot be changed: load the rung with load_ladder.")
            if hasattr(tensors[name], "device_mesh"):
                raise LadderError(
                    f"{name} is sharded. Save it with trainer.save_model(), and make a family of that checkpoint "
                    "with apply_ladder at the same sparsity."
                )
        return {name: tensors[name] for name in self._names_in(model)}

    def _names_in(self, model: nn.Module) -> tuple[str, ...]:
        return self.family.names
