"""Quantizing the rung that a search stands on: the embeddings and the head, then the targets, then a repair."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import torch
from torch import Tensor

from hf_ladder.config import NARROWEST, WIDEST
from hf_ladder.family.quantized import PackedCodes, Quantized
from hf_ladder.models.modes import holding
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends.fisher import Fisher
from hf_ladder.pruning.curvature.refresh import refresh_statistics
from hf_ladder.pruning.quantization.budgets import Budget, Counts
from hf_ladder.pruning.quantization.ends import TOLERANCE, quantize_end, values_of
from hf_ladder.pruning.quantization.grid import Profile, rounding_error
from hf_ladder.pruning.quantization.matrices import bytes_at, level_count, profile_of, quantize_matrix
from hf_ladder.pruning.quantization.scales import along_scales, rescaled
from hf_ladder.pruning.quantization.trial import rounding_damages
from hf_ladder.pruning.quantization.widths import Option, choose_widths
from hf_ladder.pruning.repair import repair
from hf_ladder.pruning.settings import widest_block
from hf_ladder.pruning.state import SearchState, solve_cost
from hf_ladder.pruning.stores import Stores
from hf_ladder.runtime.codes import exact_bytes
from hf_ladder.runtime.size import quantized_bytes
from hf_ladder.sparsity import share_of
from hf_ladder.utils.heap import release_freed_memory

#: Of the solver. A rough rounding is enough to compare the matrices by.
ITERATIONS, TRIAL_ITERATIONS = 16, 3


@dataclass(frozen=True)
class QuantizedRung:
    #: Has the model's quantized head.
    state: SearchState
    ends: Mapping[Target, Quantized]
    budget: Budget

    def tensors(self) -> Iterator[tuple[Target, Quantized]]:
        """As (experts, outputs, inputs)."""
        yield from self.ends.items()
        for target in self.state.targets:
            yield target, _stored_codes(self.state, target)


@contextmanager
def quantized(state: SearchState, ends: Sequence[Target], budget: Budget) -> Iterator[QuantizedRung]:
    """Have the model hold the quantized rung for as long as the block lasts. Its targets are then left so."""
    state = _with_fisher(state)
    # Each step has temporaries of other sizes than the last, so it could not use the gaps that the last one left.
    release_freed_memory()
    refresh_statistics(state)
    release_freed_memory()
    with ExitStack() as stack:
        end_codes = {}
        state.meter.count("round")
        for end in ends:
            end_codes[end] = quantize_end(state, end, budget.end_widths, TOLERANCE / len(ends))
            stack.enter_context(holding({end.parameter: values_of(end, end_codes[end])}))
        state = state.with_current_head()
        _quantize_targets(state, budget, sum(map(quantized_bytes, end_codes.values())))
        release_freed_memory()
        if state.settings.repair_passes:
            repair(state, along_scales)
            for target in state.targets:
                _commit(state, target, rescaled(_stored_codes(state, target), target.read().view(target.stack_shape)))
        yield QuantizedRung(state, end_codes, budget)
    state.stores.codes.clear()


def _with_fisher(state: SearchState) -> SearchState:
    """The default method's statistics serve both pruning and rounding. Any other method keeps its own apart."""
    settings = replace(state.settings, repair_passes=state.settings.scale_repair_passes)
    if isinstance(state.backend, Fisher) and settings.uses_fast_search:
        return replace(state, settings=settings)
    widest = widest_block(state.targets)
    return replace(
        state,
        settings=replace(settings, backend=Fisher, widest_block=widest, uses_fast_search=True, uses_exact_search=False),
        backend=Fisher.for_dtype(state.precision.backward or torch.float32),
        stores=replace(Stores.create(state.workspace), masks=state.stores.masks),
        log=replace(state.log),  # its own note of the last refresh, but the same lists of rungs and repairs
    )


def _quantize_targets(state: SearchState, budget: Budget, end_bytes: int) -> None:
    survivors = state.total - state.masked
    if budget.counts is Counts.MEAN_WIDTH:
        byte_limit, usual = None, budget.limit
    else:
        byte_limit = int(budget.limit) - (end_bytes if budget.counts is Counts.CODE_BYTES else 0)
        mask_bits = state.total if state.masked > state.total / 5 else 0
        usual = (8 * byte_limit - mask_bits) / max(1, survivors)
    trial_width = min(WIDEST, max(NARROWEST, round(usual)))
    costs = {target: solve_cost(target) for target in state.targets}
    profiles = dict(state.runner.ranks.compute(costs, lambda target: profile_of(state, target, trial_width)))
    if byte_limit is not None:
        _thin_outliers(state, profiles, byte_limit)

    def quantize_all(widths: Mapping[Target, int], iterations: int) -> Iterator[tuple[Target, PackedCodes]]:
        def quantize(target: Target) -> PackedCodes:
            return quantize_matrix(state, target, profiles[target], widths[target], iterations).packed()

        for target, packed in state.runner.ranks.compute(costs, quantize):
            state.meter.count("round", target.size * iterations)
            yield target, packed

    for target, packed in quantize_all(dict.fromkeys(costs, trial_width), TRIAL_ITERATIONS):
        state.stores.codes[target.name] = packed
    release_freed_memory()
    damages = rounding_damages(state, partial(_trial_error, state))
    release_freed_memory()
    options = {
        target: _options(state, target, profiles[target], trial_width, damages[target], byte_limit is not None)
        for target in state.targets
    }
    limit = math.floor(share_of(usual, survivors)) if byte_limit is None else byte_limit
    widths = state.runner.ranks.gather(list(choose_widths(options, limit).values()))[0]
    for target, packed in quantize_all(dict(zip(options, widths, strict=True)), ITERATIONS):
        _commit(state, target, Quantized.unpacked(packed, state.mask(target)))


def _trial_error(state: SearchState, target: Target) -> Tensor:
    return _stored_codes(state, target).weights().view(target.matrix.shape).sub_(target.read())


def _options(
    state: SearchState, target: Target, found: Profile, trial_width: int, trial_damage: float, in_bytes: bool
) -> dict[int, Option]:
    """The damage at another width is in proportion to the error of plain rounding there."""
    survivors, widths = state.survivors(target), range(NARROWEST, WIDEST + 1)
    errors = {width: rounding_error(found["histogram"], level_count(target, survivors, width)) for width in widths}
    options = {}
    for width in widths:
        cost = bytes_at(target, survivors, width) + _outlier_bytes(target, found) if in_bytes else survivors * width
        options[width] = Option(cost, trial_damage * errors[width] / (errors[trial_width] or 1))
    return options


def _thin_outliers(state: SearchState, profiles: Mapping[Target, Profile], byte_limit: int) -> None:
    """Under a size so tight that not even the narrowest widths leave room for them all, keep the worst."""
    room = byte_limit - sum(bytes_at(target, state.survivors(target), NARROWEST) for target in profiles)
    needed = sum(_outlier_bytes(target, found) for target, found in profiles.items())
    if needed > room:
        for found in profiles.values():
            found["outliers"] = found["outliers"][: math.floor(len(found["outliers"]) * Fraction(room, needed))]


def _outlier_bytes(target: Target, found: Profile) -> int:
    return len(found["outliers"]) * exact_bytes(target.size, target.dtype)


def _commit(state: SearchState, target: Target, codes: Quantized) -> None:
    state.stores.codes[target.name] = codes.packed()
    target.write(codes.weights().view(target.matrix.shape))


def _stored_codes(state: SearchState, target: Target) -> Quantized:
    return Quantized.unpacked(state.stores.codes[target.name], state.mask(target))
