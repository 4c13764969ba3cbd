"""Allocations: deciding how many weights each matrix loses."""

from pkgutil import resolve_name

from hf_ladder.config import ALLOCATIONS
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.allocation.exact import ExactSearch
from hf_ladder.pruning.allocation.fast import FastSearch
from hf_ladder.pruning.allocation.patterns import Patterned
from hf_ladder.pruning.state import SearchState


def make_allocation(state: SearchState) -> Allocation:
    if state.settings.group:
        return Patterned(state)
    return resolve_name(ALLOCATIONS[state.settings.allocation])(state)


def ladder_search(state: SearchState) -> Allocation:
    return FastSearch(state) if state.settings.uses_fast_search else ExactSearch(state)
