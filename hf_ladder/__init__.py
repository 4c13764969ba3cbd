"""Prune a causal language model to a nested family of unstructured sparsities."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_ladder.config import LadderPruningConfig
from hf_ladder.errors import LadderError
from hf_ladder.evaluation import METRIC_PATH
from hf_ladder.utils.version import __version__

if TYPE_CHECKING:
    from hf_ladder.distillation.arguments import LadderDistillationArguments
    from hf_ladder.distillation.distiller import LadderDistiller
    from hf_ladder.evaluation.criteria import MetricCriterion, TaskCriterion
    from hf_ladder.evaluation.evaluator import Evaluation, evaluate_ladder
    from hf_ladder.evaluation.speed import bench_ladder
    from hf_ladder.finetuning import LadderCallback
    from hf_ladder.ladder import Ladder
    from hf_ladder.loading.rungs import load_ladder
    from hf_ladder.losses.scores import label_log_probabilities
    from hf_ladder.pipeline.cost.estimate import estimate_pruning
    from hf_ladder.pipeline.pruner import LadderPruner, apply_ladder, quantize_ladder
    from hf_ladder.pruning.allocation.base import Allocation
    from hf_ladder.pruning.allocation.baselines.fixed import FixedAllocation
    from hf_ladder.pruning.backends.base import Backend


__all__ = [
    "METRIC_PATH",
    "Allocation",
    "Backend",
    "Evaluation",
    "FixedAllocation",
    "Ladder",
    "LadderCallback",
    "LadderDistillationArguments",
    "LadderDistiller",
    "LadderError",
    "LadderPruner",
    "LadderPruningConfig",
    "MetricCriterion",
    "TaskCriterion",
    "__version__",
    "apply_ladder",
    "bench_ladder",
    "estimate_pruning",
    "evaluate_ladder",
    "label_log_probabilities",
    "load_ladder",
    "quantize_ladder",
]

# Imported on first use, so that `hf-ladder --help` does not wait for torch.
_LAZY = {
    "Allocation": "pruning.allocation.base",
    "Backend": "pruning.backends.base",
    "Evaluation": "evaluation.evaluator",
    "FixedAllocation": "pruning.allocation.baselines.fixed",
    "Ladder": "ladder",
    "LadderCallback": "finetuning",
    "LadderDistillationArguments": "distillation.arguments",
    "LadderDistiller": "distillation.distiller",
    "LadderPruner": "pipeline.pruner",
    "MetricCriterion": "evaluation.criteria",
    "TaskCriterion": "evaluation.criteria",
    "apply_ladder": "pipeline.pruner",
    "bench_ladder": "evaluation.speed",
    "estimate_pruning": "pipeline.cost.estimate",
    "evaluate_ladder": "evaluation.evaluator",
    "label_log_probabilities": "losses.scores",
    "load_ladder": "loading.rungs",
    "quantize_ladder": "pipeline.pruner",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
