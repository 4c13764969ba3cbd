"""Deciding how many weights each matrix loses."""

from .base import Allocation
from .exact import ExactSearch
from .fast import FastSearch
from .profile import ProfileAllocation
from .state import SearchState

__all__ = ["Allocation", "SearchState", "make_allocation"]


def make_allocation(state: SearchState) -> Allocation:
    if state.config.allocation != "ladder":
        return ProfileAllocation(state)
    return FastSearch(state) if state.config.search == "fast" else ExactSearch(state)
