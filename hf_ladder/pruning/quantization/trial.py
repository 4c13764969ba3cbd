"""How much each matrix's rounding adds to the KL, from one backward pass."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from hf_ladder.models.targets import Part, Target
from hf_ladder.pruning.allocation.sensitivity import probes, row_dots, sweep_order
from hf_ladder.pruning.state import SearchState
from hf_ladder.utils.linalg import matmul, positive_quantile, require_finite

TRIAL_TOKENS = 4096
#: No token counts for more than the one at this quantile. A token that is on the verge of becoming an attention
#: sink can seem to take a million times the usual damage, which would win the first blocks all the bits.
_CAP_QUANTILE = 0.99


def rounding_damages(state: SearchState, error: Callable[[Target], Tensor]) -> dict[Target, float]:
    """The second term of `estimate_damage`. For a rounding's `error`, the first is as often negative as positive."""
    rows = sweep_order(state)[: math.ceil(TRIAL_TOKENS / state.runner.rows.shape[1])]
    # The rounded ends and the codes are held by now, and half a batch's activations make room for them.
    runner = state.runner.changed(batch_size=max(1, state.runner.batch_size // 2))
    # A stack of experts asks for its error many times in a row.
    error_of = lru_cache(maxsize=4)(error)
    seen: dict[Target, list[Tensor]] = {target: [] for target in state.targets}

    def observe(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        shift = matmul(inputs, error_of(target)[part].to(inputs.dtype).T)
        seen[target].append(row_dots(gradient, shift).square() / 2)

    for batch, taps, hidden, gradients in probes(state, runner, rows):
        taps.backward(hidden, gradients.sampled_gradient, observe)
        runner.count("sweep", batch)
    by_process = runner.ranks.gather([[piece.cpu() for piece in pieces] for pieces in seen.values()])
    predicted_tokens, damages = len(rows) * (runner.rows.shape[1] - 1), {}
    for place, target in enumerate(seen):
        pieces = [piece for own in by_process for piece in own[place] if len(piece)]
        damages[target] = _capped_sum(torch.cat(pieces)) / predicted_tokens if pieces else 0.0
    return damages


def _capped_sum(by_token: Tensor) -> float:
    require_finite(by_token, "The model's gradients")
    return float(by_token.clamp(max=positive_quantile(by_token, _CAP_QUANTILE)).sum())
