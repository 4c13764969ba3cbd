"""How much each matrix's rounding adds to the KL, from one backward pass."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from hf_ladder.models.targets import Part, Target
from hf_ladder.pruning.curvature.sensitivity import probes, row_dots
from hf_ladder.pruning.curvature.slices import sweep_order
from hf_ladder.pruning.state import SearchState
from hf_ladder.utils.linalg import matmul, nonzero_quantile, require_finite

TRIAL_TOKENS = 4096
#: A token that is on the verge of becoming an attention sink can seem to take a million times the usual damage, which
#: would win the first blocks all the bits. So none counts for more than these multiples of these quantiles. The second
#: is for a gradient that attention has spread over a whole row.
_CAPS = {0.99: 1, 0.9: 30}


def rounding_damages(state: SearchState, error: Callable[[Target], Tensor]) -> dict[Target, float]:
    """The second term of `estimate_damage`. For a rounding's `error`, the first is as often negative as positive."""
    rows = sweep_order(state)[: math.ceil(TRIAL_TOKENS / state.runner.rows.shape[1])]
    # The rounded ends and the codes are held by now, and half a batch's activations make room for them.
    runner = state.runner.changed(batch_size=max(1, state.runner.batch_size // 2))
    # A stack of experts asks for its error many times in a row.
    error_of = lru_cache(maxsize=4)(error)
    # Each begins with a zero, since a matrix may get no tokens.
    seen = {target: [torch.zeros(1, dtype=torch.float64, device=target.device)] for target in state.targets}

    def observe(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        shift = matmul(inputs, error_of(target)[part].to(inputs.dtype).T)
        seen[target].append(row_dots(gradient, shift).square() / 2)

    for batch, taps, hidden, gradients in probes(state, runner, rows):
        taps.backward(hidden, gradients.sampled_gradient, observe)
        runner.count("sweep", batch)
    own = {target.name: torch.cat(pieces).cpu() for target, pieces in seen.items()}
    by_process, predicted_tokens = runner.ranks.gather(own), len(rows) * (runner.rows.shape[1] - 1)
    return {
        target: _capped_sum(torch.cat([each[target.name] for each in by_process])) / predicted_tokens for target in seen
    }


def _capped_sum(by_token: Tensor) -> float:
    require_finite(by_token, "The model's gradients")
    cap = min(times * float(nonzero_quantile(by_token, share)) for share, times in _CAPS.items())
    return float(by_token.clamp(max=cap).sum())
