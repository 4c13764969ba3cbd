"""Finding the classes of the backend and the allocation that the settings ask for."""

import inspect
from pkgutil import resolve_name
from typing import Any

from hf_ladder.config import ALLOCATIONS, BACKENDS, LadderPruningConfig
from hf_ladder.errors import LadderError
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.allocation.exact import ExactSearch
from hf_ladder.pruning.allocation.patterns import Patterned
from hf_ladder.pruning.backends.base import AnyBackend, Backend

_METHODS_OF_TRAITS = {"can_repair": "inverse_curvatures", "updates_factors": "update_inputs"}


def backend_class(config: LadderPruningConfig) -> type[AnyBackend]:
    backend: Any = resolve_name(BACKENDS[config.backend]) if isinstance(config.backend, str) else config.backend
    _require_subclass(backend, Backend)
    try:
        inspect.signature(backend().prune).bind(*range(5))
    except TypeError as error:
        raise LadderError(
            f"The backend {backend.__name__} must be made without arguments, and have a method "
            f"prune(self, weight, mask, select, inputs, outputs): {error}."
        ) from None
    if backend.input_statistic not in ("none", "diagonal", "full"):
        raise LadderError(f"{backend.__name__}.input_statistic must be 'none', 'diagonal' or 'full'.")
    for trait, method in _METHODS_OF_TRAITS.items():
        if getattr(backend, trait) and getattr(backend, method) is getattr(Backend, method):
            raise LadderError(f"{backend.__name__} sets {trait}, but lacks the method {method}.")
    return backend


def allocation_class(config: LadderPruningConfig) -> type[Allocation]:
    if config.group:
        return Patterned
    if config.uses_exact_search:
        return ExactSearch
    allocation = config.allocation
    found = resolve_name(ALLOCATIONS[allocation]) if isinstance(allocation, str) else allocation
    _require_subclass(found, Allocation)
    return found


def _require_subclass(given: Any, base: type) -> None:
    if not issubclass(given, base):
        raise LadderError(f"{given.__name__} is not a subclass of hf_ladder.{base.__name__}.")
    if inspect.isabstract(given):
        raise LadderError(f"{given.__name__} lacks the method {min(given.__abstractmethods__)}.")
