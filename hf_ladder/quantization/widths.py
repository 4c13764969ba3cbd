"""Giving each matrix its width by LADDER's rule: narrow next the one where a bit saved does least damage."""

import heapq
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from hf_ladder.calibration.calibration import Calibration
from hf_ladder.config import NARROWEST, WIDEST
from hf_ladder.curvature.damage import probes, token_dots
from hf_ladder.models.targets import Part, Target
from hf_ladder.utils.linalg import matmul, nonzero_quantile, require_finite

#: The damage of a trial rounding is measured on so many tokens. More would be slower, and less noisy.
_TRIAL_TOKENS = 4096
#: A token that is on the verge of becoming an attention sink can seem to take a million times the usual damage, which
#: would win the first blocks all the bits. So none counts for more than these multiples of these quantiles. The second
#: is for a gradient that attention has spread over a whole sequence.
_CAPS = {0.99: 1, 0.9: 30}


class Option(NamedTuple):
    cost: int
    damage: float


def choose_widths[Key](options: Mapping[Key, Mapping[int, Option]], budget: int) -> dict[Key, int]:
    """Choose among each matrix's `options`, so that the costs come to at most `budget`. The narrowest must meet it."""
    keys, widths = list(options), dict.fromkeys(options, WIDEST)

    def saving(key: Key, width: int) -> int:
        return options[key][width].cost - options[key][width - 1].cost

    def damage_per_bit(key: Key, width: int) -> float:
        return (options[key][width - 1].damage - options[key][width].damage) / max(1, saving(key, width))

    spare = budget - sum(options[key][WIDEST].cost for key in keys)
    waiting = [(damage_per_bit(key, WIDEST), place) for place, key in enumerate(keys)]
    heapq.heapify(waiting)
    narrowed = []
    while spare < 0:
        _, place = heapq.heappop(waiting)
        key = keys[place]
        narrowed.append((key, widths[key]))
        spare += saving(key, widths[key])
        widths[key] -= 1
        if widths[key] > NARROWEST:
            heapq.heappush(waiting, (damage_per_bit(key, widths[key]), place))
    # The last step may have saved much more than was needed. The most harmful steps that fit in that are taken back.
    for key, width in reversed(narrowed):
        if widths[key] == width - 1 and saving(key, width) <= spare:
            spare -= saving(key, width)
            widths[key] = width
    return widths


def rounding_damages(calibration: Calibration, error: Callable[[Target], Tensor]) -> dict[Target, float]:
    """Estimate the KL that each matrix's rounding `error` adds, in one backward pass.

    This is the second term of `estimate_damage`. For such an error, the first is as often negative as positive.
    """
    numbers = calibration.shuffled()[: calibration.count_for(_TRIAL_TOKENS)]
    # The rounded ends and the codes are held by now, and half a batch's activations make room for them.
    runner = calibration.runner.changed(batch_size=max(1, calibration.runner.batch_size // 2))
    # A stack of experts asks for its error many times in a row.
    error_of = lru_cache(maxsize=4)(error)
    # Each begins with a zero, since a matrix may get no tokens.
    seen = {target: [torch.zeros(1, dtype=torch.float64, device=target.device)] for target in runner.targets}

    def observe(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        shift = matmul(inputs, error_of(target)[part].to(inputs.dtype).T)
        seen[target].append(token_dots(gradient, shift).square() / 2)

    for taps, hidden, gradients in probes(calibration, runner, numbers):
        taps.backward(hidden, gradients.sampled_gradient, observe)
    own = {target.name: torch.cat(pieces).cpu() for target, pieces in seen.items()}
    by_process, predicted_tokens = runner.ranks.gather(own), len(numbers) * (calibration.length - 1)
    return {
        target: _capped_sum(torch.cat([each[target.name] for each in by_process])) / predicted_tokens for target in seen
    }


def _capped_sum(by_token: Tensor) -> float:
    require_finite(by_token, "The model's gradients")
    cap = min(times * float(nonzero_quantile(by_token, share)) for share, times in _CAPS.items())
    return float(by_token.clamp(max=cap).sum())
