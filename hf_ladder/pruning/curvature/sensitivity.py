"""One forward and two backward passes that tell how the loss depends on every matrix at once."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from hf_ladder.losses.objective import Gradients
from hf_ladder.models.targets import Part, Target
from hf_ladder.pruning.passes.runner import Runner
from hf_ladder.pruning.passes.statistics import output_blocks, output_moments
from hf_ladder.pruning.passes.taps import Taps
from hf_ladder.pruning.state import SearchState
from hf_ladder.pruning.stores import FisherSums
from hf_ladder.utils.linalg import matmul, require_finite
from hf_ladder.utils.seeds import keyed_uniforms

#: What is left of the earlier rows' weight in G each time a sweep adds to it. With less, G follows the pruned model
#: more closely, but is noisier.
_FADE = 0.9
#: A position with more KL than this counts for less in the estimates. A few that are off by hundreds of nats would
#: decide the whole ranking, while a much lower cap would ignore the text that is worst off.
_KL_CAP = 10.0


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


def row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1).double()
