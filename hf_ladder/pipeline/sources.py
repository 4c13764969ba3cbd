"""Where a run's rungs come from: they are pruned, or they are those of a family that is to be quantized."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Self

import torch
from torch import Tensor

from hf_ladder.attachment import Attachment, attached
from hf_ladder.calibration.calibration import Calibration
from hf_ladder.curvature.curvature import Curvature
from hf_ladder.errors import LadderError
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import QuantizationEntry, RepairEntry, Report, RungEntry, StartEntry
from hf_ladder.family.family import Family
from hf_ladder.family.report import restricted, with_quantization, with_run
from hf_ladder.models.modes import holding
from hf_ladder.models.targets import Target
from hf_ladder.models.zeros import CHANCE_ZEROS, Zeros
from hf_ladder.pipeline.continuation import rungs_to_add
from hf_ladder.pipeline.plan import Plan
from hf_ladder.pipeline.record import first_report, run_entry
from hf_ladder.pruning.allocation.patterns import check_masks
from hf_ladder.pruning.pruning import Pruning
from hf_ladder.repair import Repairer, most_passes
from hf_ladder.rung import Masks, QuantizedRung, Rung
from hf_ladder.rung_names import RungName, Rungs, matching_rungs
from hf_ladder.sparsity import Pattern, masked_count, percent
from hf_ladder.utils.heap import release_freed_memory
from hf_ladder.utils.tensor_store import Resumable

logger = logging.getLogger(__name__)

#: Is told after each step of a search: the share of the way to the rung that it made, the criterion if there is one,
#: and whether a checkpoint could be resumed from here.
StepListener = Callable[[float, float | None, bool], None]


class Source(Resumable, ABC):
    """Brings the model to one rung after another. Making one checks the model, and changes nothing."""

    #: Those that this run makes, and the one that the model is left on.
    rungs: Rungs
    home: RungName
    #: The sparsity that the run starts from, and whether nobody had pruned the model.
    start: float
    is_dense: bool
    #: The family's report before this run.
    report: Report
    #: The family whose rungs it takes, if it makes none itself.
    family: Family | None = None
    #: These are there once it is `started`. The curvature is the one that it prunes by.
    _calibration: Calibration
    masks: Masks
    curvature: Curvature | None = None

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def sparsity(self) -> float:
        return self.masks.masked / self.masks.total

    def new_builder(self) -> FamilyBuilder:
        """Make the builder of the run's family, with any rungs in it that the run carries over."""
        return self._builder_for(self.rungs)

    def at_start(self) -> AbstractContextManager[None]:
        """Have the model, in its working mode, stand where the run calibrates."""
        return nullcontext()

    def started(self, calibration: Calibration) -> Self:
        """Make a copy that is ready for its first rung. Its large state goes with it, and a retry can start afresh."""
        source = copy.copy(self)
        source._calibration = calibration
        source.masks = Masks(calibration.targets, calibration.workspace.working_store())
        for target in calibration.targets:
            source.masks[target] = target.orient(self._first_mask(target))
        source._begin()
        return source

    @abstractmethod
    def reach(self, name: RungName, on_step: StepListener) -> Rung:
        """Bring the model to the next rung."""

    def repair(self, rung: Rung, repairer: Repairer) -> None:
        """Repair the rung that was just reached, if that took any pruning."""

    @abstractmethod
    def lending(self, rung: Rung) -> AbstractContextManager[None]:
        """Let the rung's weights be changed for a while, with no effect on the next rung."""

    def loss(self, rung: Rung) -> float | None:
        """Measure the rung's calibration loss, if that would compare with the others in the report."""
        return None

    @abstractmethod
    def finished_report(self, rungs: list[RungEntry], repairs: list[RepairEntry], seconds: float) -> Report:
        """Add this run to the report."""

    @abstractmethod
    def _first_mask(self, target: Target) -> Tensor:
        """Find the target's mask at the start, in its parameter's layout."""

    def _begin(self) -> None:
        """Make whatever else it needs once it is `started`."""

    def _builder_for(self, rungs: Rungs) -> FamilyBuilder:
        shapes = {target.name: tuple(target.parameter.shape) for target in self._plan.targets}
        return FamilyBuilder(shapes, rungs, self._plan.workspace.host_store)


class PrunedRungs(Source):
    """Prunes a dense model, a rung of a family, or a checkpoint that another tool pruned."""

    saved = ("_pruning", "_allocation")

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        #: The family that the model stands on, if its weights are still that rung's, and the rungs that stay of it.
        self._earlier = _unchanged_family(plan)
        self._kept: dict[RungName, float] = {}
        if self._earlier:
            self._start_from_rung(self._earlier)
        else:
            self._start_from_weights()
        if group := plan.config.group:
            check_masks(plan.targets, self._first_mask, Pattern.at(min(self.rungs.values()), group))
        self.home = list(self.rungs)[-1]
        earlier_report = restricted(self._earlier.current_report(), self._kept) if self._earlier else None
        self.report = first_report(plan, earlier_report)

    def new_builder(self) -> FamilyBuilder:
        builder = self._builder_for({**self._kept, **self.rungs})
        for rung in self._kept:
            family = attached(self._plan.model).family
            for target in self._plan.targets:
                weight = family.tensor(rung, target.name).to(target.dtype)
                builder.add(rung, target.name, weight, family.mask(rung, target.name))
            for name in family.overrides:
                builder.add(rung, name, family.tensor(rung, name), None)
        return builder

    def reach(self, name: RungName, on_step: StepListener) -> Rung:
        """Have the allocation prune to the rung."""
        masks, allocation = self.masks, self._allocation
        budget, before = masked_count(self.rungs[name], masks.total), masks.masked
        self._is_new, masked = budget > before, before
        for criterion in (self._is_new and allocation.advance(budget)) or ():
            # After the last step, the rung's own checkpoint is near, and its repair is still to come.
            can_resume = allocation.resumes_between_steps and masks.masked < budget
            on_step((masks.masked - masked) / (budget - before), criterion, can_resume)
            masked = masks.masked
        if masks.masked != budget:
            raise LadderError(
                f"{type(allocation).__name__}.advance({budget}) ended with {masks.masked} weights masked."
            )
        if name == self.home:
            allocation.finish()
        release_freed_memory()
        overrides = _overrides(self._earlier, self._earlier.rung) if self._earlier else {}
        return Rung(name, self.rungs[name], masks, overrides)

    def repair(self, rung: Rung, repairer: Repairer) -> None:
        if self._is_new and (passes := most_passes(self._plan.config, self._plan.backend, self._calibration.count)):
            repairer.repair(rung, self._pruning.curvature, passes)
            self._allocation.after_repair()

    @contextmanager
    def lending(self, rung: Rung) -> Iterator[None]:
        backup = self._plan.workspace.host_store()
        for target in self._plan.targets:
            backup[target.name] = {"weight": target.matrix.to(target.dtype, copy=True)}
        yield
        for target in self._plan.targets:
            target.write(backup.pop(target.name)["weight"])

    def loss(self, rung: Rung) -> float:
        if isinstance(rung, QuantizedRung):
            return self._calibration.loss()
        if rung.masks.masked == self._start_entry["masked"]:
            return self._calibration.initial_loss
        return self._calibration.loss(self._allocation.cursor)

    def finished_report(self, rungs: list[RungEntry], repairs: list[RepairEntry], seconds: float) -> Report:
        return with_run(self.report, run_entry(self._plan, self._pruning, self._start_entry, repairs, seconds), rungs)

    def _begin(self) -> None:
        plan, calibration = self._plan, self._calibration
        assert plan.allocation
        backend = plan.backend.for_dtype(calibration.product_dtype)
        self.curvature = Curvature(calibration, backend, plan.allocation.keeps_all_blocks)
        self._pruning = Pruning(calibration, self.curvature, backend, self.masks)
        self._allocation = plan.allocation(self._pruning)
        loss = calibration.initial_loss
        self._start_entry = StartEntry(masked=self.masks.masked, calibration_loss=loss, is_dense=self.is_dense)

    def _first_mask(self, target: Target) -> Tensor:
        if self._earlier:
            return self._earlier.family.mask(self._earlier.rung, target.name, target.device)
        weight = target.parameter.to(target.device)
        return weight != 0 if self.start else torch.ones_like(weight, dtype=torch.bool)

    def _start_from_rung(self, earlier: Attachment) -> None:
        _require_own_targets(earlier, self._plan)
        rungs = earlier.family.rungs
        self.start = rungs[earlier.rung]
        self.is_dense = self.start <= CHANCE_ZEROS
        self.rungs = rungs_to_add(earlier.current_report(), earlier.rung, self._plan.config)
        self._kept = {name: sparsity for name, sparsity in rungs.items() if sparsity <= self.start}
        if dropped := [name for name in rungs if name not in self._kept and not matching_rungs(name, self.rungs)]:
            message = "Rungs %s need not nest with those made from rung %s, so the new family leaves them out."
            logger.warning(message, dropped, earlier.rung)

    def _start_from_weights(self) -> None:
        """Take the zeros in the weights for the mask. A dense model's few are let go if they would be in the way."""
        self.rungs, config = self._plan.rungs, self._plan.config
        found, first = Zeros.in_targets(self._plan.targets), min(self.rungs.values())
        fits = found.zeros <= masked_count(first, found.weights)
        if not fits and not found.is_dense:
            advice = "Start from the dense model." if config.sizes else "Ask for higher sparsities."
            raise LadderError(
                f"{found.share:.4%} of the target weights are zero already, and zeros are kept, so there can be no "
                f"rung at {percent(first)}. {advice}"
            )
        if not found.is_dense:
            logger.info("Going on from a checkpoint that is %.1f%% sparse. Its zeros are kept.", 100 * found.share)
        self.is_dense = found.is_dense
        self.start = found.share if fits and not (found.is_dense and config.group) else 0.0


class FamilyRungs(Source):
    """Takes the rungs of the model's family as they are."""

    saved = ("masks",)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._earlier = attached(plan.model)
        _require_own_targets(self._earlier, plan)
        self.rungs, self.home, self._densest = plan.rungs, self._earlier.rung, next(iter(plan.rungs))
        self.start = self.rungs[self._densest]
        self.is_dense = self.start <= CHANCE_ZEROS
        self.report, self.family = self._earlier.sized_report(), self._earlier.family

    def at_start(self) -> AbstractContextManager[None]:
        """Stand on the densest rung. With no dense model, that is what the others should stay close to."""
        self._write_targets(self._densest)
        return self._holding(_overrides(self._earlier, self._densest))

    def reach(self, name: RungName, on_step: StepListener) -> Rung:
        for target in self._plan.targets:
            self.masks[target] = target.orient(self._earlier.family.mask(name, target.name, target.device))
        self._write_targets(name)
        return Rung(name, self.rungs[name], self.masks, _overrides(self._earlier, name))

    def lending(self, rung: Rung) -> AbstractContextManager[None]:
        return self._holding(dict(rung.overrides))

    def finished_report(self, rungs: list[RungEntry], repairs: list[RepairEntry], seconds: float) -> Report:
        bits, seed = self._plan.budgets[self.home].limit, self._plan.config.seed
        text = self._calibration.text.entry
        entry = QuantizationEntry(bits=bits, seed=seed, calibration=text, seconds=seconds, repairs=repairs)
        return with_quantization(self.report, entry, rungs)

    def _first_mask(self, target: Target) -> Tensor:
        return self._earlier.family.mask(self._densest, target.name, target.device)

    def _write_targets(self, name: RungName) -> None:
        for target in self._plan.targets:
            target.write(target.orient(self._earlier.family.tensor(name, target.name, target.device)))

    def _holding(self, overrides: dict[str, Tensor]) -> AbstractContextManager[None]:
        tensors = self._plan.model.state_dict(keep_vars=True)
        return holding({tensors[name]: value for name, value in overrides.items()})


def _unchanged_family(plan: Plan) -> Attachment | None:
    if not hasattr(plan.model, "ladder"):
        return None
    if attached(plan.model).changed_tensor():
        logger.warning("The weights have changed since their rung was selected, so they start a new family.")
        return None
    return attached(plan.model)


def _overrides(earlier: Attachment, rung: RungName) -> dict[str, Tensor]:
    return {name: earlier.family.tensor(rung, name) for name in earlier.family.overrides}


def _require_own_targets(earlier: Attachment, plan: Plan) -> None:
    if {target.name for target in plan.targets} != set(earlier.family.shapes):
        raise LadderError("A family goes on with its own targets: leave target_modules and exclude_modules unset.")
