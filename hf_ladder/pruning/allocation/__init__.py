"""Deciding how many weights each matrix loses."""

from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.allocation.baselines.fixed import ProfileAllocation
from hf_ladder.pruning.allocation.exact import ExactSearch
from hf_ladder.pruning.allocation.fast import FastSearch
from hf_ladder.pruning.state import SearchState

__all__ = ["Allocation", "SearchState", "make_allocation"]


def make_allocation(state: SearchState) -> Allocation:
    if state.config.allocation != "ladder":
        return ProfileAllocation(state)
    return FastSearch(state) if state.config.search == "fast" else ExactSearch(state)
