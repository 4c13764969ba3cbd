"""Prune a causal language model to a nested family of unstructured sparsities."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import LadderPruningConfig
from .errors import LadderError
from .evaluation import METRIC_PATH

if TYPE_CHECKING:
    from .benchmarking import bench_ladder
    from .evaluating import Evaluation, evaluate_ladder
    from .evaluation.criteria import MetricCriterion, TaskCriterion
    from .evaluation.scoring import label_log_probabilities
    from .ladder import Ladder
    from .loading import load_ladder
    from .planning import estimate_pruning
    from .pruner import LadderPruner, apply_ladder
    from .training.arguments import LadderDistillationArguments
    from .training.callback import LadderCallback
    from .training.distiller import LadderDistiller

__version__ = "0.3.0"
__all__ = [
    "METRIC_PATH",
    "Evaluation",
    "Ladder",
    "LadderCallback",
    "LadderDistillationArguments",
    "LadderDistiller",
    "LadderError",
    "LadderPruner",
    "LadderPruningConfig",
    "MetricCriterion",
    "TaskCriterion",
    "apply_ladder",
    "bench_ladder",
    "estimate_pruning",
    "evaluate_ladder",
    "label_log_probabilities",
    "load_ladder",
]

# Imported on first use, so that `hf-ladder --help` does not wait for torch.
_LAZY = {
    "Evaluation": "evaluating",
    "Ladder": "ladder",
    "LadderCallback": "training.callback",
    "LadderDistillationArguments": "training.arguments",
    "LadderDistiller": "training.distiller",
    "LadderPruner": "pruner",
    "MetricCriterion": "evaluation.criteria",
    "TaskCriterion": "evaluation.criteria",
    "apply_ladder": "pruner",
    "bench_ladder": "benchmarking",
    "estimate_pruning": "planning",
    "evaluate_ladder": "evaluating",
    "label_log_probabilities": "evaluation.scoring",
    "load_ladder": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY[name]}", __name__), name)
