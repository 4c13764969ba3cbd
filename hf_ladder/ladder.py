"""`model.ladder`: moving a model between its rungs, and saving them."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from hf_ladder.attachment import Attachment
from hf_ladder.display.terminal import rung_table
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import Report, default_rung
from hf_ladder.family.report import after_fine_tuning, restricted, with_default
from hf_ladder.publishing.export import export_rung
from hf_ladder.publishing.hub import push_family
from hf_ladder.publishing.save import save_family
from hf_ladder.rung_names import RungName, either
from hf_ladder.utils.tensor_store import Workspace


class Ladder:
    """A model's family. It is a plain attribute: the model's modules and state dict know nothing of it.

    A method's `rung` is a name, or a sparsity that only one rung has. By default it is the current rung.
    The keyword `sparsity` means the same.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    @property
    def rungs(self) -> tuple[RungName, ...]:
        """The names of all the rungs, largest first."""
        return tuple(self._attachment.family.rungs)

    @property
    def rung(self) -> RungName:
        """The name of the rung that the model stands on."""
        return self._attachment.rung

    @property
    def default(self) -> RungName:
        """The rung that loads when none is named. It is the last, unless you set it; None undoes that."""
        return default_rung(self._attachment.recorded_report)

    @default.setter
    def default(self, rung: RungName | None) -> None:
        chosen = None if rung is None else self._attachment.find(rung)
        self._attachment.recorded_report = with_default(self._attachment.recorded_report, chosen)

    @property
    def sparsities(self) -> tuple[float, ...]:
        """The sparsity of each of `rungs`. Several may have the same."""
        return tuple(self._attachment.family.rungs.values())

    @property
    def sparsity(self) -> float:
        """The sparsity of the rung that the model stands on."""
        return self._attachment.family.rungs[self.rung]

    @property
    def report(self) -> Report:
        """How the rungs were made, and the scores that still hold for the model's weights; see docs/format.md."""
        return self._attachment.current_report()

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The tokenizer that is saved with the family. None if the model came without one."""
        return self._attachment.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._attachment.tokenizer = tokenizer

    def select(
        self, rung: RungName | None = None, *, sparsity: RungName | None = None, discard_changes: bool = False
    ) -> None:
        """Put a rung's weights into the model, in place.

        Weights that were changed since the last `select`, by training for instance, are in no rung and
        would be lost, so this refuses unless `discard_changes` is set.
        """
        self._attachment.select(self._find(rung, sparsity), discard_changes)

    def visiting(
        self, rung: RungName | None = None, *, sparsity: RungName | None = None
    ) -> AbstractContextManager[None]:
        """Stand on a rung for as long as a `with` block lasts."""
        return self._attachment.visiting(self._find(rung, sparsity))

    def size(self, rung: RungName | None = None, *, sparsity: RungName | None = None) -> int:
        """The bytes of all the tensors that the sparse runtime holds for a rung, in the model's present dtype."""
        report = self._attachment.sized_report([self._find(rung, sparsity)])
        return report["rungs"][0]["bytes"]

    def masks(self, rung: RungName | None = None, *, sparsity: RungName | None = None) -> dict[str, Tensor]:
        """For each target parameter, a CPU tensor of its shape that is True where the rung keeps a weight."""
        family, rung = self._attachment.family, self._find(rung, sparsity)
        return {name: family.mask(rung, name) for name in family.shapes}

    def apply_masks(self, model: nn.Module, rung: RungName | None = None, *, sparsity: RungName | None = None) -> None:
        """Zero a rung's masked weights in another model of the same shapes. Its survivors are untouched."""
        tensors = self._attachment.tensors_of(model)
        for name, mask in self.masks(rung, sparsity=sparsity).items():
            tensors[name].masked_fill_(~mask.to(tensors[name].device), 0)

    def adopt_weights(self) -> None:
        """After training or merging an adapter: zero what the rung masks, and make the result the family's only rung.

        The other rungs were fitted to the weights as they were before, so they are dropped. Save them first.
        """
        attachment, rung = self._attachment, self.rung
        attachment.require_dense()
        attachment.require_unquantized("given trained weights")
        tensors = attachment.tensors_of(attachment.model)
        builder = FamilyBuilder(attachment.family.shapes, {rung: self.sparsity}, Workspace().host_store)
        for name in attachment.family.shapes:
            mask = attachment.family.mask(rung, name, tensors[name].device)
            builder.add(rung, name, tensors[name].masked_fill_(~mask, 0), mask)
        report = after_fine_tuning(restricted(self.report, [rung]))
        attachment.replace_family(builder.build(torch.device("cpu")), report, shared={})

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write every rung, the model's config, the tokenizer, the report and a card. `load_ladder` reads them."""
        self._attachment.require_unchanged()
        save_family(Path(folder).expanduser(), self._attachment, overwrite)

    def export(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model as it stands, with its tokenizer, as a checkpoint that needs no hf_ladder.

        `overwrite` replaces an earlier export, and nothing else.
        """
        export_rung(Path(folder).expanduser(), self._attachment, overwrite=overwrite)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool | None = None,
        token: str | bool | None = None,
        revision: str | None = None,
        commit_message: str | None = None,
        plain_rungs: Sequence[RungName] = (),
        card: str | os.PathLike[str] | None = None,
    ) -> CommitInfo:
        """Publish the family in one commit.

        Args:
            private: by default, a new repo is private unless all in it is public already, with no fine-tuning.
            revision: the branch to push to, which is made if need be.
            plain_rungs: rungs to publish as plain checkpoints too, on branches such as `sparsity-0.7` or `size-40MB`.
            card: a Markdown file to publish in place of the generated card.
        """
        self._attachment.require_unchanged()
        return push_family(self._attachment, repo_id, private, token, revision, commit_message, plain_rungs, card)

    def _find(self, rung: RungName | None, sparsity: RungName | None) -> RungName:
        return self._attachment.find(either(rung, sparsity))

    def __repr__(self) -> str:
        return f"Ladder(rungs={self.rungs}, rung={self.rung!r})"

    def __str__(self) -> str:
        return rung_table(self._attachment.sized_report())
