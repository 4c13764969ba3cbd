"""Keeping the backend's view of G and H up to date as the model is pruned."""

import torch
from torch import Tensor

from hf_ladder.models.targets import Target
from hf_ladder.pruning.curvature.sensitivity import estimate_damage
from hf_ladder.pruning.curvature.slices import FIRST_TOKENS, UPDATE_SHARE, first_rows, slice_of_rows
from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.pruning.state import SearchState
from hf_ladder.utils.linalg import require_finite
from hf_ladder.utils.tensor_store import Tensors

#: Most of a block's factorising is for one wide input, so processes need several blocks to share.
_MAX_PENDING_BLOCKS = 4


def factor_outputs(state: SearchState, measure: bool, updates: bool = False) -> None:
    """Refresh the backend's view of G; with `measure`, from a new pass over the calibration rows."""
    if not state.backend.needs_output_statistic:
        return
    if measure:
        state.stores.fisher_sums.clear()
        estimate_damage(state, first_rows(state))

    def factor(target: Target) -> Tensors:
        sums = state.stores.fisher_sums[target.name]
        blocks = sums["blocks"] / sums["tokens"]
        require_finite(blocks, f"The gradients at {target.name}")
        backend = state.backend_for(target)
        if updates:
            return backend.update_outputs(blocks, state.stores.output_factors[target.name])
        return backend.factor_outputs(blocks)

    costs = {target: target.size / target.matrix.shape[-1] for target in state.targets}
    for target, factors in state.runner.ranks.compute(costs, factor):
        state.stores.output_factors[target.name] = factors


def refresh_statistics(state: SearchState, updates: bool = False) -> None:
    """Bring the backend's view of G and of every block's H up to date with the model.

    With `updates`, the backend corrects the factors that it has, which takes fewer rows and no factorising.
    """
    state.meter.count("inputs")
    factor_outputs(state, not state.stores.fisher_sums, updates)
    if state.backend.input_statistic != "none":
        numbers = slice_of_rows(state, UPDATE_SHARE, FIRST_TOKENS) if updates else torch.arange(len(state.runner.rows))
        cursor = Cursor(state.runner, state.precision, numbers)
        ranks, last = state.runner.ranks, state.targets[-1].block
        moments: dict[Target, Tensor] = {}
        for block in range(last + 1):
            moments |= state.measure_inputs(cursor, state.runner.targets_in(block), advance=True)
            state.meter.count("inputs", len(numbers) * state.settings.seq_len / (last + 1))
            if (block + 1) % min(ranks.count, _MAX_PENDING_BLOCKS) == 0 or block == last:
                state.factor_inputs(moments, ranks, updates)
    state.log.refreshed_at = state.masked
    if not updates:
        state.log.factorised_at = state.masked
