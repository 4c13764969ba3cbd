"""Where a run starts: a dense model, a rung of a family, or a checkpoint that another tool pruned."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.report import empty_report, restricted
from hf_ladder.ladder import Ladder
from hf_ladder.models.origin import CHANCE_ZEROS
from hf_ladder.models.targets import Target
from hf_ladder.sparsity import masked_count, percent

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    #: The family that the model stands on, if its weights are still that rung's.
    ladder: Ladder | None
    #: The rungs that are still to be made.
    sparsities: tuple[float, ...]
    #: Whether the zeros in the weights are the mask. A ladder knows its own.
    keeps_zeros: bool
    #: The share of the target weights that is masked already.
    sparsity: float

    @property
    def is_dense(self) -> bool:
        return self.sparsity <= CHANCE_ZEROS

    @property
    def kept_sparsities(self) -> tuple[float, ...]:
        return tuple(s for s in self.ladder.sparsities if s <= self.ladder.sparsity) if self.ladder else ()

    def mask(self, target: Target) -> Tensor:
        """In the parameter's own layout."""
        if self.ladder:
            return self.ladder.family.mask(self.ladder.sparsity, target.name, target.device)
        weight = target.parameter.to(target.device)
        return weight != 0 if self.keeps_zeros else torch.ones_like(weight, dtype=torch.bool)

    def carry_rungs(self, builder: FamilyBuilder, targets: Sequence[Target]) -> None:
        """Copy the rungs up to the model's own into the new family. New rungs inherit its overrides."""
        if self.ladder is None:
            return
        family = self.ladder.family
        for sparsity in self.kept_sparsities:
            for target in targets:
                weight = family.tensor(sparsity, target.name).to(target.dtype)
                builder.add(sparsity, target.name, weight, family.mask(sparsity, target.name))
        for sparsity in (*self.kept_sparsities, *self.sparsities):
            for name in family.overrides:
                builder.add(sparsity, name, family.tensor(min(sparsity, self.ladder.sparsity), name), None)

    def earlier_report(self) -> dict[str, Any]:
        if self.ladder is None:
            return empty_report()
        self.ladder.forget_stale_scores()
        return restricted(self.ladder.report, self.kept_sparsities)


def find_start(model: PreTrainedModel, targets: Sequence[Target], sparsities: Sequence[float]) -> Start:
    ladder = getattr(model, "ladder", None)
    if ladder is not None and ladder.changed_tensor():
        logger.warning("The weights have changed since their rung was selected, so they start a new family.")
    elif ladder is not None:
        return _start_from_rung(ladder, targets, sparsities)
    total = sum(target.size for target in targets)
    zeros = total - sum(int(target.parameter.count_nonzero()) for target in targets)
    fits = zeros <= masked_count(sparsities[0], total)
    if not fits and zeros > CHANCE_ZEROS * total:
        raise LadderError(
            f"{zeros / total:.4%} of the target weights are zero already, and zeros are kept, so there can be no "
            f"rung at {percent(sparsities[0])}. Ask for higher sparsities."
        )
    if zeros > CHANCE_ZEROS * total:
        logger.info("Going on from a checkpoint that is %.1f%% sparse. Its zeros are kept.", 100 * zeros / total)
    return Start(None, tuple(sparsities), keeps_zeros=fits, sparsity=zeros / total if fits else 0.0)


def _start_from_rung(ladder: Ladder, targets: Sequence[Target], sparsities: Sequence[float]) -> Start:
    if {target.name for target in targets} != set(ladder.family.shapes):
        raise LadderError("A family goes on with its own targets: leave target_modules and exclude_modules unset.")
    new = tuple(sparsity for sparsity in sparsities if sparsity > ladder.sparsity)
    behind = [s for s in sparsities if s <= ladder.sparsity and s not in ladder.sparsities]
    if behind or not new:
        raise LadderError(
            f"The model stands on rung {ladder.sparsity} of {list(ladder.sparsities)}, and pruning only goes on from "
            f"there, so it cannot make {(behind or sparsities)[0]}. Ask for higher sparsities, or start from a "
            "denser model."
        )
    if dropped := [s for s in ladder.sparsities if s > ladder.sparsity and s not in new]:
        logger.warning(
            "Rungs %s need not nest with those made from rung %s, so the new family leaves them out.",
            dropped,
            ladder.sparsity,
        )
    return Start(ladder, new, keeps_zeros=False, sparsity=ladder.sparsity)
