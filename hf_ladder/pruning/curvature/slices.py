"""Which of the calibration rows each measurement reads."""

import math

import torch
from torch import Tensor

from hf_ladder.pruning.state import SearchState
from hf_ladder.utils.seeds import keyed_generator

#: A sweep sees this share of the rows, and at least this many tokens. More would rank the candidates with less noise.
SLICE_SHARE = 1 / 10
SLICE_TOKENS = 2048
#: Fast search first measures G on this share of the rows, or this many tokens if that is more. Its sweeps add the rest.
FIRST_SHARE, FIRST_TOKENS = 1 / 4, 8192
#: An update of H's factors measures only variances, for which this share of the rows will do.
UPDATE_SHARE = 1 / 4


def slice_of_rows(state: SearchState, share: float, fewest_tokens: int) -> Tensor:
    """The numbers of this round's rows, in a shuffled cycle through all of them."""
    count, length = state.runner.rows.shape
    size = min(count, math.ceil(max(share * count, fewest_tokens / length)))
    return sweep_order(state).roll(-size * state.log.round)[:size]


def first_rows(state: SearchState) -> Tensor:
    count, length = state.runner.rows.shape
    if not state.settings.uses_fast_search:
        return torch.arange(count)
    # The end of the order in which the sweeps take them.
    return sweep_order(state)[-math.ceil(max(FIRST_SHARE * count, FIRST_TOKENS / length)) :]


def sweep_order(state: SearchState) -> Tensor:
    return torch.randperm(len(state.runner.rows), generator=keyed_generator(state.settings.seed, "slices"))
