"""The rungs that a run is to make, and whether it prunes, quantizes, or does both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from transformers import PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import Report, is_quantized, rungs_of
from hf_ladder.models.checks import check_targets
from hf_ladder.models.targets import Target, find_ends, find_targets
from hf_ladder.models.zeros import Zeros
from hf_ladder.pruning.quantization.budgets import Budget, Layout, plan_sizes, width_budget
from hf_ladder.rung_names import RungName, Rungs, parse_rung
from hf_ladder.runtime.size import held_bytes
from hf_ladder.sparsity import parse_sparsity

_METHOD = ("allocation", "search", "backend", "criterion", "greater_is_better")


@dataclass(frozen=True)
class Plan:
    #: As the caller gave them.
    requested: LadderPruningConfig
    #: The same, with every rung named in `sparsities`.
    config: LadderPruningConfig
    layout: Layout
    rungs: Rungs
    #: For each rung, or empty if the run does not quantize.
    budgets: Mapping[RungName, Budget] = field(default_factory=dict)
    #: False if the rungs are a family's, and are only quantized.
    prunes: bool = True


def pruning_plan(model: PreTrainedModel, requested: LadderPruningConfig, targets: Sequence[Target] = ()) -> Plan:
    """`model` may be a skeleton. By default, the targets are those that the settings select."""
    requested = with_family_targets(requested, model.ladder.report if hasattr(model, "ladder") else None)
    layout = _layout(model, requested)
    layout = replace(layout, targets=targets or layout.targets)
    if requested.group:
        _check_group(layout.targets, requested.group)
    if requested.sizes is None:
        named = {parse_sparsity(each): parse_rung(each) for each in requested.sparsities}
        return Plan(requested, requested, layout, {named[sparsity]: sparsity for sparsity in sorted(named)})
    has_values = not any(target.parameter.is_meta for target in layout.targets)
    sized = plan_sizes(requested.sizes, layout, Zeros.in_targets(layout.targets).share if has_values else 0)
    rungs, budgets = {name: pair[0] for name, pair in sized.items()}, {name: pair[1] for name, pair in sized.items()}
    return Plan(requested, replace(requested, sizes=None, sparsities=tuple(rungs.values())), layout, rungs, budgets)


def quantizing_plan(model: PreTrainedModel, requested: LadderPruningConfig, report: Report, bits: float) -> Plan:
    """For the family that `report` describes. Rounding needs the default method's statistics, whichever pruned it."""
    if is_quantized(report):
        raise LadderError("The family is quantized already. For another width, quantize the one that it was made from.")
    default, rungs = LadderPruningConfig(), rungs_of(report)
    method = {name: getattr(default, name) for name in _METHOD}
    config = replace(with_family_targets(requested, report), sizes=None, sparsities=tuple(rungs.values()), **method)
    return Plan(
        requested, config, _layout(model, config), rungs, dict.fromkeys(rungs, width_budget(bits)), prunes=False
    )


def with_family_targets(config: LadderPruningConfig, report: Report | None) -> LadderPruningConfig:
    """A family goes on with its own targets, unless the settings name some."""
    if report is None or config.target_modules is not None or config.exclude_modules is not None:
        return replace(config)  # which validates again, in case a field was set after construction
    earlier = report["runs"][-1]["settings"]
    return replace(config, target_modules=earlier.get("target_modules"), exclude_modules=earlier.get("exclude_modules"))


def _layout(model: PreTrainedModel, config: LadderPruningConfig) -> Layout:
    targets = find_targets(model, config.target_modules, config.exclude_modules)
    check_targets(model, targets)
    return Layout(targets, find_ends(model), held_bytes(model))


def _check_group(targets: Sequence[Target], group: int) -> None:
    for target in targets:
        if (width := target.matrix.shape[-1]) % group:
            raise LadderError(
                f"{target.name} has {width} inputs, which do not divide into groups of {group}. Choose a pattern with "
                "another M, or leave that matrix out with exclude_modules."
            )
