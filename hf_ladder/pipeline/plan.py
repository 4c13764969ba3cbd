"""What a run is to do, worked out from the request and the model's shapes. The estimates need nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.calibration.calibration import batch_size
from hf_ladder.calibration.text import added_count, calibration_size
from hf_ladder.config import LadderPruningConfig
from hf_ladder.curvature.kronecker import Kronecker
from hf_ladder.curvature.moments import largest_input_block
from hf_ladder.data.given import GivenSequences
from hf_ladder.data.names import DataSource, SourceKind, kind_of
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import Report, is_quantized, rungs_of
from hf_ladder.models.checks import check_targets
from hf_ladder.models.placement import head_device
from hf_ladder.models.targets import Target, find_ends, find_targets
from hf_ladder.models.zeros import Zeros
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.backends.base import AnyBackend
from hf_ladder.pruning.backends.fisher import Fisher
from hf_ladder.pruning.methods import allocation_class, backend_class
from hf_ladder.quantization.budgets import Budget, Layout, plan_sizes, width_budget
from hf_ladder.repair import most_passes
from hf_ladder.rung_names import RungName, Rungs
from hf_ladder.runtime.size import held_bytes
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.tensor_store import Workspace

#: The settings that say which rungs are made and how they are pruned.
_PRUNING_SETTINGS = ("sparsities", "sizes", "allocation", "search", "backend", "criterion", "greater_is_better")


@dataclass(frozen=True)
class Setup:
    """What a run has to work with, besides its model and its settings."""

    data: DataSource | None = None
    #: The model to stay close to, if that is not the one that is changed.
    dense_model: PreTrainedModel | None = None
    workspace: Workspace = field(default_factory=Workspace)
    #: Where the model would run, if it is a skeleton.
    device: torch.device | None = None
    ranks: Ranks = ALONE


@dataclass(frozen=True, kw_only=True)
class Plan(Setup):
    model: PreTrainedModel
    config: LadderPruningConfig
    layout: Layout
    backend: type[AnyBackend]
    #: The calibration set that is wanted: so many sequences, of so many tokens.
    count: int
    length: int
    rungs: Rungs = field(default_factory=dict)
    #: For each rung that is to be quantized.
    budgets: Mapping[RungName, Budget] = field(default_factory=dict)
    #: None if the rungs are pruned already.
    allocation: type[Allocation] | None = None

    # A real run fills these in as it checks its input.
    #: The `dense_model` with its own targets.
    dense: tuple[PreTrainedModel, Sequence[Target]] | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    #: What was read of the `data`, and a file that the run's whole text is to be written to.
    given: GivenSequences | None = None
    text_file: Path | None = None

    @property
    def targets(self) -> Sequence[Target]:
        return self.layout.targets

    @property
    def added(self) -> int:
        """The sequences that the model adds to the calibration set."""
        return added_count(self.config, self.count, self.length)

    @property
    def written(self) -> int:
        """The sequences that the model writes, but for the held-out ones."""
        is_self = kind_of(self.config.calibration if self.data is None else self.data) is SourceKind.SELF
        return self.added + (self.count if is_self else 0)

    @property
    def tokens(self) -> int:
        return (self.count + self.added) * self.length

    @property
    def batch_size(self) -> int:
        return batch_size(self.config, self.targets, self.length, self.workspace.offloads)

    @property
    def repair_passes(self) -> int:
        return most_passes(self.config, self.backend, self.count)

    @cached_property
    def largest_block(self) -> int | None:
        """Of the diagonal blocks that a large H is kept as. None if the backend needs all of it."""
        return largest_input_block(self.targets) if self.backend.takes_blocks else None

    @cached_property
    def rounding(self) -> "Plan | None":
        """For a run whose quantizing has to measure a curvature of its own, the plan of that part."""
        has_same = self.allocation is None or (self.allocation.keeps_all_blocks and issubclass(self.backend, Kronecker))
        return None if has_same or not self.budgets else replace(self, backend=Fisher, allocation=None)

    def with_batch_size(self, size: int) -> "Plan":
        return replace(self, config=replace(self.config, batch_size=size))

    def with_targets(self, targets: Sequence[Target]) -> "Plan":
        """Keep only these of the targets. The others stay dense, which leaves less of a size for these."""
        plan = replace(self, layout=replace(self.layout, targets=targets))
        return _with_sized_rungs(plan) if self.config.sizes and len(targets) < len(self.targets) else plan


def plan_pruning(model: PreTrainedModel, config: LadderPruningConfig, setup: Setup) -> Plan:
    config = with_family_targets(config, model.ladder.report if hasattr(model, "ladder") else None)
    plan = replace(_plan_without_rungs(model, config, setup), allocation=allocation_class(config))
    if config.sizes:
        return _with_sized_rungs(plan)
    if config.group:
        _check_group(plan.targets, config.group)
    return replace(plan, rungs=config.named_rungs)


def plan_quantizing(
    model: PreTrainedModel, config: LadderPruningConfig, setup: Setup, report: Report, bits: float
) -> Plan:
    """Plan for the family in `report`. Rounding measures as the default method does, whichever one pruned it."""
    if is_quantized(report):
        raise LadderError("The family is quantized already. For another width, quantize the one that it was made from.")
    default, rungs = LadderPruningConfig(), rungs_of(report)
    config = replace(with_family_targets(config, report), **{name: vars(default)[name] for name in _PRUNING_SETTINGS})
    return replace(
        _plan_without_rungs(model, config, setup), rungs=rungs, budgets=dict.fromkeys(rungs, width_budget(bits))
    )


def with_family_targets(config: LadderPruningConfig, report: Report | None) -> LadderPruningConfig:
    """Give a family that goes on its own targets, unless the settings name some."""
    if report is None or config.target_modules is not None or config.exclude_modules is not None:
        return replace(config)  # which validates again, in case a field was set after construction
    earlier = report["runs"][-1]["settings"]
    return replace(config, target_modules=earlier.get("target_modules"), exclude_modules=earlier.get("exclude_modules"))


def _plan_without_rungs(model: PreTrainedModel, config: LadderPruningConfig, setup: Setup) -> Plan:
    targets = find_targets(model, config.target_modules, config.exclude_modules)
    check_targets(model, targets)
    device = setup.device or head_device(model)
    if device.type not in ("cpu", "cuda"):
        raise LadderError(f"The model is on {device}: say with device= whether it would run on 'cpu' or 'cuda'.")
    targets = [replace(target, device=setup.device or target.device) for target in targets]
    layout = Layout(targets, find_ends(model), held_bytes(model))
    count, length = calibration_size(model, device, config, setup.data)
    backend = backend_class(config)
    return Plan(**vars(setup), model=model, config=config, layout=layout, backend=backend, count=count, length=length)


def _with_sized_rungs(plan: Plan) -> Plan:
    is_skeleton = any(target.parameter.is_meta for target in plan.targets)
    zeros = 0 if is_skeleton else Zeros.in_targets(plan.targets).share
    rungs, budgets = plan_sizes(plan.config.sizes or (), plan.layout, zeros)
    return replace(plan, rungs=rungs, budgets=budgets)


def _check_group(targets: Sequence[Target], group: int) -> None:
    for target in targets:
        if (inputs := target.matrix.shape[-1]) % group:
            raise LadderError(
                f"{target.name} has {inputs} inputs, which do not divide into groups of {group}. Choose a pattern with "
                "another M, or leave that matrix out with exclude_modules."
            )
