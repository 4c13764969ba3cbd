"""Where a run starts: a dense model, a rung of a family, or a checkpoint that another tool pruned."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.attachment import Attachment, attached
from hf_ladder.config import LadderPruningConfig
from hf_ladder.errors import LadderError, quantize_last
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import Report, is_quantized
from hf_ladder.family.report import restricted
from hf_ladder.loading.checkpoints import LoadOptions
from hf_ladder.loading.dense import load_dense_model, loaded_again
from hf_ladder.models.origin import is_dense_origin, was_pruned_from_dense
from hf_ladder.models.placement import head_device, is_spread
from hf_ladder.models.targets import Target
from hf_ladder.models.zeros import CHANCE_ZEROS, Zeros
from hf_ladder.rung_names import RungName, Rungs
from hf_ladder.sparsity import masked_count, matching_rung, percent

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    #: The family that the model stands on, if its weights are still that rung's.
    earlier: Attachment | None
    #: The rungs that are still to be made.
    sparsities: tuple[float, ...]
    #: Whether the zeros in the weights are the mask. A family knows its own.
    keeps_zeros: bool
    #: The share of the target weights that is masked already.
    sparsity: float
    #: Whether nobody has pruned the model yet.
    is_dense: bool

    @property
    def kept_rungs(self) -> dict[RungName, float]:
        rungs = self.earlier.family.rungs if self.earlier else {}
        return {name: sparsity for name, sparsity in rungs.items() if sparsity <= self.sparsity}

    def without_chance_zeros(self) -> "Start":
        """A dense model's few zeros are then weights like any other."""
        return replace(self, keeps_zeros=False, sparsity=0.0) if self.is_dense and not self.earlier else self

    def mask(self, target: Target) -> Tensor:
        """In the parameter's own layout."""
        if self.earlier:
            return self.earlier.family.mask(self.earlier.find(self.sparsity), target.name, target.device)
        weight = target.parameter.to(target.device)
        return weight != 0 if self.keeps_zeros else torch.ones_like(weight, dtype=torch.bool)

    def carry_rungs(self, builder: FamilyBuilder, targets: Sequence[Target], new: Rungs) -> None:
        """Copy the rungs up to the model's own into the new family. New rungs inherit its overrides."""
        if self.earlier is None:
            return
        family = self.earlier.family
        for sparsity in self.kept_rungs:
            for target in targets:
                weight = family.tensor(sparsity, target.name).to(target.dtype)
                builder.add(sparsity, target.name, weight, family.mask(sparsity, target.name))
        for sparsity in (*self.kept_rungs, *new):
            for name in family.overrides:
                builder.add(
                    sparsity, name, family.tensor(self.earlier.rung if sparsity in new else sparsity, name), None
                )

    def earlier_report(self) -> Report | None:
        return restricted(self.earlier.current_report(), self.kept_rungs) if self.earlier else None


def find_start(
    model: PreTrainedModel, targets: Sequence[Target], sparsities: Sequence[float], requested: LadderPruningConfig
) -> Start:
    """The `sparsities` are those of `requested`, or those that were chosen for its sizes."""
    if hasattr(model, "ladder"):
        if not attached(model).changed_tensor():
            return _start_from_rung(attached(model), targets, requested)
        logger.warning("The weights have changed since their rung was selected, so they start a new family.")
    found = Zeros.in_targets(targets)
    fits = found.zeros <= masked_count(sparsities[0], found.weights)
    if not fits and not found.is_dense:
        advice = "Start from the dense model." if requested.sizes else "Ask for higher sparsities."
        raise LadderError(
            f"{found.share:.4%} of the target weights are zero already, and zeros are kept, so there can be no "
            f"rung at {percent(sparsities[0])}. {advice}"
        )
    if not found.is_dense:
        logger.info("Going on from a checkpoint that is %.1f%% sparse. Its zeros are kept.", 100 * found.share)
    return Start(None, tuple(sparsities), fits, found.share if fits else 0.0, found.is_dense)


def whole_family(model: PreTrainedModel, targets: Sequence[Target]) -> Start:
    """For a run that makes all of a family's rungs again, beginning with the densest."""
    earlier = attached(model)
    _require_own_targets(earlier, targets)
    rungs = tuple(earlier.family.rungs.values())
    return Start(earlier, rungs, keeps_zeros=False, sparsity=rungs[0], is_dense=rungs[0] <= CHANCE_ZEROS)


def goes_on_with_dense_model(report: Report, rung: float) -> bool:
    """Whether a run from this rung of a family looks for its base model. It needs no weights, so a dry run can ask."""
    return rung > 0 and not report["fine_tuned"]


def dense_model_to_go_on_with(model: PreTrainedModel, trust_remote_code: bool = False) -> PreTrainedModel | None:
    """For pruning a family further: its base model, where the model is. None if it has none that it should imitate."""
    if not hasattr(model, "ladder"):
        return None
    earlier = attached(model)
    if earlier.is_compressed or earlier.family.quantized:  # either is about to be refused
        return None
    if not goes_on_with_dense_model(earlier.current_report(), model.ladder.sparsity) or earlier.changed_tensor():
        return None
    options = LoadOptions(trust_remote_code=trust_remote_code)
    try:
        dense = load_dense_model(None, model, options)
    except LadderError as error:
        logger.warning(
            "%s The pruned model takes its place, so its damage is not won back. Name it with dense_model= "
            "(--dense-model).",
            error,
        )
        return None
    if is_spread(model) and not hasattr(dense, "ladder"):
        # With a map of its own, it would fill the room that the model's map has left for the run.
        return loaded_again(dense, replace(options, device_map=model.hf_device_map))
    return dense.to(head_device(model))


def dense_model_to_quantize_with(model: PreTrainedModel, trust_remote_code: bool = False) -> PreTrainedModel | None:
    """A family with a rung 0 holds its dense model itself."""
    return None if 0 in model.ladder.sparsities else dense_model_to_go_on_with(model, trust_remote_code)


def require_own_dense_model(dense_model: PreTrainedModel, model: PreTrainedModel) -> None:
    """The KL from any other would pass for what a rung is worth. A model that was trained since may have any."""
    if not hasattr(model, "ladder"):
        return
    report = attached(model).current_report()
    if report["fine_tuned"] or not was_pruned_from_dense(report) or is_dense_origin(dense_model, report, model):
        return
    if not attached(model).changed_tensor():
        raise LadderError(
            f"{dense_model.name_or_path or 'dense_model'} is not the model that the family was pruned from: it has "
            "other weights. Name the right one, or go on without one, with dense_model=False (--no-dense)."
        )


def rungs_to_add(report: Report, current: float, config: LadderPruningConfig) -> tuple[float, ...]:
    """To the family that `report` describes, from its rung `current`. It needs no weights, so a dry run can ask."""
    rungs = [rung["sparsity"] for rung in report["rungs"]]
    if is_quantized(report):
        raise quantize_last("pruned further")
    if config.sizes:
        raise LadderError("sizes start from the dense model. For the rungs that a family has, use quantize instead.")
    sparsities = [matching_rung(sparsity, rungs) or sparsity for sparsity in config.rungs]
    new = tuple(sparsity for sparsity in sparsities if sparsity > current)
    behind = [sparsity for sparsity in sparsities if sparsity <= current and sparsity not in rungs]
    if behind or not new:
        raise LadderError(
            f"The model stands on rung {current} of {rungs}, and pruning only goes on from there, so it cannot "
            f"make {(behind or sparsities)[0]}. Ask for higher sparsities, or start from a denser model."
        )
    return new


def _require_own_targets(earlier: Attachment, targets: Sequence[Target]) -> None:
    if {target.name for target in targets} != set(earlier.family.shapes):
        raise LadderError("A family goes on with its own targets: leave target_modules and exclude_modules unset.")


def _start_from_rung(earlier: Attachment, targets: Sequence[Target], config: LadderPruningConfig) -> Start:
    rungs, current = earlier.family.rungs.values(), earlier.family.rungs[earlier.rung]
    _require_own_targets(earlier, targets)
    new = rungs_to_add(earlier.current_report(), current, config)
    if dropped := [rung for rung in rungs if rung > current and rung not in new]:
        logger.warning(
            "Rungs %s need not nest with those made from rung %s, so the new family leaves them out.", dropped, current
        )
    return Start(earlier, new, keeps_zeros=False, sparsity=current, is_dense=current <= CHANCE_ZEROS)
