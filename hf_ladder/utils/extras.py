"""Optional dependencies."""

from importlib.util import find_spec

from hf_ladder.errors import LadderError

_EXTRAS = {"lm_eval": "eval", "evaluate": "eval", "matplotlib": "plots", "numba": "sparse"}


def require(module: str) -> None:
    if find_spec(module) is None:
        raise LadderError(f'This needs {module}. In a clone of hf_ladder, run: pip install ".[{_EXTRAS[module]}]"')
