"""Backends: rules that remove weights from one matrix. They know tensors only."""

from pkgutil import resolve_name

from hf_ladder.config import BACKENDS
from hf_ladder.pruning.backends.base import AnyBackend


def backend_class(name: str) -> type[AnyBackend]:
    return resolve_name(BACKENDS[name])
