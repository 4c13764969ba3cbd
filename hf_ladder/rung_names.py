"""The names of rungs: reading them as users write them, finding the rung that is meant, and showing them."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress

from hf_ladder.errors import LadderError
from hf_ladder.sparsity import listed, parse_pattern, parse_sparsity, percent
from hf_ladder.utils.sizes import parse_size

#: A rung is named as it was asked for: by a sparsity (0.5), a pattern ("2:4") or a size ("2.6bpw", "40MB").
RungName = float | str
#: Each rung's sparsity by its name, largest rung first. Sparsities never fall along it, but they may repeat.
Rungs = Mapping[RungName, float]


def parse_rung(value: object) -> RungName:
    """Read a name: `"50%"` gives 0.5, `" 2 : 4"` gives "2:4", and `"40 MB"` gives "40MB"."""
    if pattern := parse_pattern(value):
        return str(pattern)
    with suppress(LadderError):
        return parse_size(value).text
    return parse_sparsity(value)


def is_size(name: RungName) -> bool:
    return isinstance(name, str) and parse_pattern(name) is None


def is_same_name(first: RungName, second: RungName) -> bool:
    """Whether two names are spellings of one, as "40MB" and "40000000B" are, or 0.3 and 0.30000000000000004."""
    if is_size(first) and is_size(second):
        return parse_size(first) == parse_size(second)
    if isinstance(first, str) or isinstance(second, str):
        return first == second
    return math.isclose(first, second, abs_tol=1e-12)


def matching_rungs(name: RungName, rungs: Rungs) -> list[RungName]:
    """The rung that has this name or, for a sparsity that names none, all those that have that sparsity."""
    named = [rung for rung in rungs if is_same_name(rung, name)]
    if named or isinstance(name, str):
        return named
    return [rung for rung, sparsity in rungs.items() if is_same_name(sparsity, name)]


def find_rung(wanted: object, rungs: Rungs) -> RungName:
    """The name of the one rung that a user means, by any spelling of its name, or by its sparsity."""
    found = []
    with suppress(LadderError):  # the list of rungs says more than why this is no name
        found = matching_rungs(parse_rung(wanted), rungs)
    if not found:
        raise LadderError(f"{wanted} is not a rung of this family. Its rungs are {list(rungs)}.")
    if len(found) > 1:
        raise LadderError(f"Several rungs have the sparsity {wanted}. Name one of them: {found}.")
    return found[0]


def find_rungs(wanted: object, rungs: Rungs) -> list[RungName]:
    """The rungs that a user names, in the family's order. If there are none, all."""
    found = set() if wanted is None else {find_rung(each, rungs) for each in listed(wanted)}
    return [rung for rung in rungs if rung in found or not found]


def either[Given](by_name: Given, by_sparsity: Given) -> Given:
    """Whichever of the keywords `rung` and `sparsity`, or of their plurals, was given."""
    if by_name is not None and by_sparsity is not None:
        raise LadderError("rung= and sparsity= mean the same, and so do their plurals: give only one.")
    return by_sparsity if by_name is None else by_name


def show_rung(name: RungName) -> str:
    """As tables and messages show it, with a sparsity in percent."""
    return name if isinstance(name, str) else percent(name)


def show_rungs(names: Iterable[RungName]) -> str:
    return ", ".join(map(show_rung, names))


def file_stem(name: RungName) -> str:
    """How the names of a rung's files begin. Windows allows no colon in them."""
    return f"rung-{name}".replace(":", "of")
