"""Prune a causal language model to a nested family of unstructured sparsities."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import LadderPruningConfig
from .errors import LadderError

if TYPE_CHECKING:
    from .ladder import Ladder
    from .loading import load_ladder
    from .pruner import LadderPruner, apply_ladder

__version__ = "0.1.0"
__all__ = ["Ladder", "LadderError", "LadderPruner", "LadderPruningConfig", "apply_ladder", "load_ladder"]

# Imported on first use, so that `hf-ladder --help` does not wait for torch.
_LAZY = {"Ladder": "ladder", "load_ladder": "loading", "LadderPruner": "pruner", "apply_ladder": "pruner"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY[name]}", __name__), name)
