"""One forward and two backward passes that tell how the loss depends on every matrix at once."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from hf_ladder.losses.objective import Gradients
from hf_ladder.models.targets import Part, Target
from hf_ladder.pruning.passes.runner import Cursor, Runner
from hf_ladder.pruning.passes.statistics import output_blocks, output_moments
from hf_ladder.pruning.passes.taps import Taps
from hf_ladder.pruning.state import SearchState
from hf_ladder.pruning.stores import FisherSums
from hf_ladder.utils.linalg import matmul, require_finite
from hf_ladder.utils.seeds import keyed_generator, keyed_uniforms
from hf_ladder.utils.tensor_store import Tensors

#: What is left of the earlier rows' weight in G each time a sweep adds to it. With less, G follows the pruned model
#: more closely, but is noisier.
_FADE = 0.9
#: A position with more KL than this counts for less in the estimates. A few that are off by hundreds of nats would
#: decide the whole ranking, while a much lower cap would ignore the text that is worst off.
_KL_CAP = 10.0
#: A sweep sees this share of the rows, and at least this many tokens. More would rank the candidates with less noise.
SLICE_SHARE = 1 / 10
SLICE_TOKENS = 2048
#: Fast search first measures G on this share of the rows, or this many tokens if that is more. Its sweeps add the rest.
FIRST_SHARE, FIRST_TOKENS = 1 / 4, 8192
#: An update of H's factors measures only variances, for which this share of the rows will do.
UPDATE_SHARE = 1 / 4
#: Most of a block's factorising is for one wide input, so processes need several blocks to share.
_MAX_PENDING_BLOCKS = 4


def estimate_damage(
    state: SearchState, numbers: Tensor, change: Callable[[Target], Tensor | None] | None = None
) -> tuple[float, dict[Target, float]]:
    """Return the criterion on the numbered rows, and the estimated damage of each target's `change`.

    With δ = ΔW·x at each token, the damage is mean(g·δ) + ½·mean((f·δ)²): g is the criterion's gradient
    at the matrix's outputs, and f that of the log-loss of labels drawn from the model. If the backend
    wants G = Σ f·fᵀ, these rows are added to it.
    """
    runner = state.runner
    # A stack of experts asks for its change many times in a row.
    change_of = lru_cache(maxsize=4)(change or (lambda target: None))
    shifts: defaultdict[tuple[Target, Part], deque[Tensor]] = defaultdict(deque)
    sums = torch.zeros(1 + len(state.targets), dtype=torch.float64, device=runner.rows.device)
    damages = dict(zip(state.targets, sums[1:], strict=True))
    fisher = _FisherUpdate(state, len(numbers) * runner.rows.shape[1]) if state.backend.needs_output_statistic else None

    def new_shift(target: Target, part: Part, inputs: Tensor) -> Tensor | None:
        delta = change_of(target)
        return None if delta is None else matmul(inputs, delta[part].to(inputs.dtype).T)

    def first_order(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        if (shift := new_shift(target, part, inputs)) is not None:
            damages[target] += row_dots(gradient, shift).sum().to(sums.device)
            if not runner.offload:  # whose batches are so large that to fetch the change again moves less
                shifts[target, part].append(shift)

    def second_order(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        waiting = shifts[target, part]
        shift = waiting.popleft() if waiting else new_shift(target, part, inputs)
        if shift is not None:
            damages[target] += row_dots(gradient, shift).square().sum().to(sums.device) / 2
        if fisher:
            fisher.add(target, part, gradient)

    for batch, taps, hidden, gradients in probes(state, runner, numbers):
        sums[0] += gradients.value
        if change is not None:
            taps.backward(hidden, gradients.gradient, first_order, again=True)
        taps.backward(hidden, gradients.sampled_gradient, second_order)
        runner.count("outputs" if change is None else "sweep", batch)
    if fisher:
        fisher.finish()
    means = runner.ranks.sum(sums) / (len(numbers) * (runner.rows.shape[1] - 1))
    require_finite(means, "The model's gradients")
    criterion, *estimates = means.tolist()
    return criterion, dict(zip(damages, estimates, strict=True))


def probes(state: SearchState, runner: Runner, numbers: Tensor) -> Iterator[tuple[Tensor, Taps, Tensor, Gradients]]:
    """Run each batch forward. Gives its row numbers, and what a backward pass needs."""
    objective, predicted_tokens = state.sampler.sample("probe", state.log.round), runner.rows.shape[1] - 1
    for batch in runner.batches(numbers):
        taps = runner.taps(state.precision)
        hidden = runner.recorded(batch, taps)
        uniforms = keyed_uniforms(state.settings.seed, "labels", state.log.round, rows=batch, length=predicted_tokens)
        yield batch, taps, hidden, objective.gradients(batch, hidden, uniforms, _KL_CAP)


class _FisherUpdate:
    """Adds a sweep's rows to the stored G. The store may be on disk, so it is visited once for each block."""

    def __init__(self, state: SearchState, tokens: int) -> None:
        self._store = state.stores.fisher_sums
        self._ranks = state.runner.ranks
        self._targets = state.targets
        self._open: dict[Target, FisherSums] = {}
        for target in self._targets:
            if target.name in self._store:
                sums = self._store[target.name]
            else:
                count, width = output_blocks(target.matrix.shape[-2])
                blocks = torch.zeros(*target.matrix.shape[:-2], count, width, width, device=target.device)
                sums = {"blocks": blocks, "tokens": torch.zeros(())}
            # Each process holds a share of the past, so that the sum over them all holds it once.
            blocks = sums["blocks"] * (_FADE / self._ranks.count)
            self._store[target.name] = {"blocks": blocks, "tokens": sums["tokens"] * _FADE + tokens}

    def add(self, target: Target, part: Part, gradient: Tensor) -> None:
        if target not in self._open:
            if any(other.block != target.block for other in self._open):
                self._close()
            self._open[target] = self._store[target.name]
        self._open[target]["blocks"][part] += output_moments(gradient)

    def finish(self) -> None:
        self._close()
        if self._ranks.count == 1:
            return
        for target in self._targets:
            sums = self._store[target.name]
            self._store[target.name] = {"blocks": self._ranks.sum(sums["blocks"]), "tokens": sums["tokens"]}

    def _close(self) -> None:
        self._store.update((target.name, sums) for target, sums in self._open.items())
        self._open.clear()


def factor_outputs(state: SearchState, measure: bool, updates: bool = False) -> None:
    """Refresh the backend's view of G; with `measure`, from a new pass over the calibration rows."""
    if not state.backend.needs_output_statistic:
        return
    if measure:
        state.stores.fisher_sums.clear()
        estimate_damage(state, _first_rows(state))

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


def slice_of_rows(state: SearchState, share: float, fewest_tokens: int) -> Tensor:
    """The numbers of this round's rows, in a shuffled cycle through all of them."""
    count, length = state.runner.rows.shape
    size = min(count, math.ceil(max(share * count, fewest_tokens / length)))
    return sweep_order(state).roll(-size * state.log.round)[:size]


def _first_rows(state: SearchState) -> Tensor:
    count, length = state.runner.rows.shape
    if not state.settings.uses_fast_search:
        return torch.arange(count)
    # The end of the order in which the sweeps take them.
    return sweep_order(state)[-math.ceil(max(FIRST_SHARE * count, FIRST_TOKENS / length)) :]


def sweep_order(state: SearchState) -> Tensor:
    return torch.randperm(len(state.runner.rows), generator=keyed_generator(state.settings.seed, "slices"))


def row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1).double()
