"""Sparsities as users write them, and the exact counts that they stand for."""

import math
from fractions import Fraction

from .errors import LadderError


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
    return float(share)


def share_of(fraction: float, total: int) -> Fraction:
    """The product with `fraction` read as its decimal: in floats, 0.29 * 100 is 28.999..."""
    return Fraction(str(fraction)) * total


def masked_count(sparsity: float, total: int) -> int:
    return math.floor(share_of(sparsity, total))


def percent(sparsity: float) -> str:
    return f"{100 * sparsity:g}%"
