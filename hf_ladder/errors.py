"""The error that hf_ladder raises, and the refusals that several features share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec

INFERENCE_ONLY = 'A model with runtime="sparse" is for inference. Load it with runtime="dense" for this.'
_EXTRAS = {"lm_eval": "eval", "evaluate": "eval", "matplotlib": "plots", "numba": "sparse"}


class LadderError(ValueError):
    """A setting, model, data set or folder cannot be used. The message names the cause."""


@contextmanager
def explained(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn errors of these kinds into a `LadderError` that begins with `problem`. One of ours passes, unless listed."""
    try:
        yield
    except kinds as error:
        if isinstance(error, LadderError) and LadderError not in kinds:
            raise
        raise LadderError(f"{problem}: {type(error).__name__}: {error}") from error


def quantize_last(verb: str) -> LadderError:
    return LadderError(
        f"The family is quantized, so it cannot be {verb}: its weights would leave their grid. Quantize last: "
        "prune to sparsities, then distil or fine-tune, and then quantize that family."
    )


def require_at_least(least: int, value: int | None, name: str) -> None:
    if value is not None and value < least:
        raise LadderError(f"{name} must be at least {least}, got {value}.")


def require_extra(module: str) -> None:
    """Refuse to go on without an optional dependency."""
    if find_spec(module) is None:
        raise LadderError(f'This needs {module}. In a clone of hf_ladder, run: pip install ".[{_EXTRAS[module]}]"')


def require_same_run(saved: Mapping[str, object], current: Mapping[str, object], checkpoint: object) -> None:
    """Refuse to resume from, or write over, the checkpoint of another run. A run is known by some named facts."""
    for name, value in current.items():
        if saved.get(name) != value:
            raise LadderError(
                f"The checkpoint in {checkpoint} is from a run with a different {name}. Repeat that run to finish it, "
                "or delete its checkpoints to start afresh."
            )
