"""Sparsities as users write them, and the exact counts that they stand for."""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple, Self

from hf_ladder.errors import LadderError

#: A sparsity's decimal places. Any further ones are what arithmetic in floats leaves, as in 0.1 + 0.2.
_DIGITS = 14
_PATTERN = re.compile(r"\s*(\d{1,6})\s*:\s*(\d{1,6})\s*", re.ASCII)


class Pattern(NamedTuple):
    """N:M sparsity: every row keeps `kept` of each `group` consecutive inputs."""

    kept: int
    group: int

    @classmethod
    def at(cls, sparsity: float, group: int) -> Self:
        return cls(round((1 - sparsity) * group), group)

    @property
    def sparsity(self) -> float:
        # Rounded up, or a third of the weights would come to one too few.
        return math.ceil(Fraction(self.group - self.kept, self.group) * 10**_DIGITS) / 10**_DIGITS

    def __str__(self) -> str:
        return f"{self.kept}:{self.group}"


def parse_pattern(value: object) -> Pattern | None:
    """Read `"2:4"`. None for anything of another form."""
    if (found := _PATTERN.fullmatch(str(value))) is None:
        return None
    pattern = Pattern(int(found[1]), int(found[2]))
    if not 0 < pattern.kept <= pattern.group:
        raise LadderError(f"A pattern N:M keeps N of every M weights, so N must lie from 1 to M; got {pattern}.")
    return pattern


def parse_sparsity(value: object) -> float:
    """Read `0.5`, `"0.5"`, `"50%"` or `"2:4"`."""
    if pattern := parse_pattern(value):
        return pattern.sparsity
    text = str(value).strip()
    try:
        share = Fraction(text[:-1]) / 100 if text.endswith("%") else Fraction(text)
    except (ValueError, ZeroDivisionError):
        raise LadderError(f"{value!r} is not a sparsity: write a fraction such as 0.5, '50%' or '2:4'.") from None
    if not 0 <= share < 1:
        hint = f" For {text}%, write {float(share / 100)} or '{text}%'." if 1 < share < 100 else ""
        raise LadderError(f"A sparsity must lie in [0, 1), got {text}.{hint}")
    return min(float(round(share, _DIGITS)), 1 - 10**-_DIGITS)


def listed(given: object) -> list[object]:
    """One value, or any collection of them, as a list."""
    # NumPy prints a float32 0.7 as 0.7, where Python's float would give 0.699999988.
    given = given.numpy() if hasattr(given, "numpy") else given
    if isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        return [given]
    return list(given)


def parse_sparsities(given: object) -> list[float]:
    """Read one sparsity or several, and return each once, in rising order."""
    return sorted({parse_sparsity(value) for value in listed(given)})


def share_of(fraction: float, total: int) -> Fraction:
    """The product with `fraction` read as its decimal: in floats, 0.29 * 100 is 28.999..."""
    return Fraction(str(fraction)) * total


def masked_count(sparsity: float, total: int) -> int:
    return math.floor(share_of(sparsity, total))


def percent(sparsity: float) -> str:
    return f"{100 * sparsity:g}%"
