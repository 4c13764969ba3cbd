"""Sizes as users write them."""

import math
import re
from dataclasses import dataclass, field
from fractions import Fraction

from hf_ladder.errors import LadderError

_SIZE = re.compile(r"\s*(\d{1,15}(?:\.\d{0,9})?|\.\d{1,9})\s*(bpw|(?:[kmgt]i?)?b)\s*", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Size:
    """The bytes of a whole model or, if `is_per_weight`, the bits for each weight of its target matrices."""

    amount: Fraction
    is_per_weight: bool
    #: As it was written, without spaces. Two spellings of one size are equal.
    text: str = field(compare=False)

    def target_bytes(self, target_weights: int) -> int:
        return math.floor(self.amount * target_weights / 8)


def parse_size(value: object) -> Size:
    """Read `"2.6bpw"`, `"40MB"`, `"1.5GiB"`, or a whole number of bytes."""
    # A small bare number is more likely meant as bits, or as gigabytes.
    text = re.sub(r"^(\d{4,})(\.0)?$", r"\1B", str(value))
    if (found := _SIZE.fullmatch(text)) is None or not Fraction(found[1]):
        raise LadderError(
            f"{value!r} is not a size: write bits a weight, as in '2.6bpw', or bytes, as in '40MB' or '2GiB'."
        )
    amount, unit = Fraction(found[1]), found[2].lower()
    if unit not in ("bpw", "b"):
        amount *= (1024 if "i" in unit else 1000) ** ("kmgt".index(unit[0]) + 1)
    return Size(amount, unit == "bpw", found[1] + found[2])


def show_bytes(count: int) -> str:
    """Rounded up, so that a rung fits in the size that is shown for it."""
    if count >= 1e9:
        return f"{math.ceil(count / 10**7) / 100:,.2f} GB"
    if count >= 1e5:
        return f"{math.ceil(count / 10**5) / 10:,.1f} MB"
    return f"{count:,} B"


def size_that_holds(count: int) -> str:
    """As a user could write it, rounded up to three digits."""
    step = 10 ** max(0, len(str(count)) - 3)
    count = math.ceil(count / step) * step
    unit, factor = next(pair for pair in {"GB": 1e9, "MB": 1e6, "KB": 1e3, "B": 1}.items() if count >= pair[1])
    return f"{count / factor:g}{unit}"


def bpw_that_holds(count: int, weights: int) -> str:
    return f"{math.ceil(800 * count / weights) / 100:g}bpw"
