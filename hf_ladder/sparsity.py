"""Sparsities as users write them, and the exact counts that they stand for."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from hf_ladder.errors import LadderError

_DIGITS = 14


def parse_sparsity(value: object) -> float:
    """Read `0.5`, `"0.5"` or `"50%"`."""
    text = str(value).strip()
    try:
        share = Fraction(text[:-1]) / 100 if text.endswith("%") else Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise LadderError(f"{value!r} is not a sparsity: write a fraction such as 0.5, or '50%'.") from None
    if not 0 <= share < 1:
        hint = f" For {text}%, write {float(share / 100)} or '{text}%'." if 1 < share < 100 else ""
        raise LadderError(f"A sparsity must lie in [0, 1), got {text}.{hint}")
    # Digits past these are what arithmetic in floats leaves, as in 0.1 + 0.2.
    return min(float(round(share, _DIGITS)), 1 - 10**-_DIGITS)


def parse_sparsities(given: object) -> list[float]:
    """One sparsity, or any collection of them, in rising order."""
    # NumPy prints a float32 0.7 as 0.7, where Python's float would give 0.699999988.
    given = given.numpy() if hasattr(given, "numpy") else given
    if isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        return [parse_sparsity(given)]
    return sorted({parse_sparsity(value) for value in given})


def matching_rung(sparsity: float, rungs: Sequence[float]) -> float | None:
    """The rung that is meant, even if a family holds it as 0.30000000000000004."""
    return next((rung for rung in rungs if math.isclose(rung, sparsity, abs_tol=1e-12)), None)


def find_rung(sparsity: object, rungs: Sequence[float]) -> float:
    if (rung := matching_rung(parse_sparsity(sparsity), rungs)) is None:
        raise LadderError(f"{sparsity} is not a rung of this family. Its rungs are {list(rungs)}.")
    return rung


def find_rungs(sparsities: object, rungs: Sequence[float]) -> list[float]:
    """The rungs that a user names, in order. By default, all."""
    wanted = [] if sparsities is None else parse_sparsities(sparsities)
    return sorted({find_rung(sparsity, rungs) for sparsity in wanted or rungs})


def share_of(fraction: float, total: int) -> Fraction:
    """The product with `fraction` read as its decimal: in floats, 0.29 * 100 is 28.999..."""
    return Fraction(str(fraction)) * total


def masked_count(sparsity: float, total: int) -> int:
    return math.floor(share_of(sparsity, total))


def percent(sparsity: float) -> str:
    return f"{100 * sparsity:g}%"
