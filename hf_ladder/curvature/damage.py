"""One forward and two backward passes that tell how the loss depends on every matrix at once."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from hf_ladder.calibration.calibration import Calibration
from hf_ladder.calibration.runner import Runner
from hf_ladder.calibration.taps import Taps
from hf_ladder.curvature.moments import output_blocks, output_moments
from hf_ladder.losses.objective import Gradients
from hf_ladder.models.targets import Part, Target
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.linalg import matmul, require_finite
from hf_ladder.utils.seeds import keyed_uniforms
from hf_ladder.utils.tensor_store import Store, Tensors

#: What is left of the earlier sequences' weight in G each time a sweep adds to it. With less, G follows the pruned
#: model more closely, but is noisier.
_FADE = 0.9
#: A position with more KL than this counts for less in the estimates. A few that are off by hundreds of nats would
#: decide the whole ranking, while a much lower cap would ignore the text that is worst off.
_KL_CAP = 10.0

#: Gives the change ΔW that is proposed for a target, if there is one.
Change = Callable[[Target], Tensor | None]


class GradientSums:
    """Adds a pass's tokens to each stored G: the diagonal "blocks" of Σ f·fᵀ, and the number of "tokens" in that.

    The store may be on disk, so it is visited once for each block of the model.
    """

    def __init__(self, store: Store[Tensors], targets: Sequence[Target], tokens: int, ranks: Ranks) -> None:
        self._store, self._ranks = store, ranks
        self._targets = targets
        self._open: dict[Target, Tensors] = {}
        for target in targets:
            if target.name in store:
                sums = store[target.name]
            else:
                count, size = output_blocks(target.matrix.shape[-2])
                blocks = torch.zeros(*target.matrix.shape[:-2], count, size, size, device=target.device)
                sums = {"blocks": blocks, "tokens": torch.zeros(())}
            # Each process holds a share of the past, so that the sum over them all holds it once.
            blocks = sums["blocks"] * (_FADE / ranks.count)
            store[target.name] = {"blocks": blocks, "tokens": sums["tokens"] * _FADE + tokens}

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


def estimate_damage(
    calibration: Calibration, numbers: Tensor, change: Change | None, gradient_sums: GradientSums | None = None
) -> tuple[float, dict[Target, float]]:
    """Return the criterion on the numbered sequences, and the estimated damage of each target's `change`.

    With δ = ΔW·x at each token, the damage is mean(g·δ) + ½·mean((f·δ)²): g is the criterion's gradient
    at the matrix's outputs, and f that of the log-loss of labels drawn from the model.
    """
    runner = calibration.runner
    # A stack of experts asks for its change many times in a row.
    change_of = lru_cache(maxsize=4)(change or (lambda target: None))
    shifts: defaultdict[tuple[Target, Part], deque[Tensor]] = defaultdict(deque)
    sums = torch.zeros(1 + len(runner.targets), dtype=torch.float64, device=runner.ids.device)
    damages = dict(zip(runner.targets, sums[1:], strict=True))

    def new_shift(target: Target, part: Part, inputs: Tensor) -> Tensor | None:
        delta = change_of(target)
        return None if delta is None else matmul(inputs, delta[part].to(inputs.dtype).T)

    def first_order(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        if (shift := new_shift(target, part, inputs)) is not None:
            damages[target] += token_dots(gradient, shift).sum().to(sums.device)
            # Keep δ for the second pass. An offloading run's batches are so large that it computes δ again instead.
            if not runner.offload:
                shifts[target, part].append(shift)

    def second_order(target: Target, part: Part, inputs: Tensor, gradient: Tensor) -> None:
        waiting = shifts[target, part]
        shift = waiting.popleft() if waiting else new_shift(target, part, inputs)
        if shift is not None:
            damages[target] += token_dots(gradient, shift).square().sum().to(sums.device) / 2
        if gradient_sums:
            gradient_sums.add(target, part, gradient)

    for taps, hidden, gradients in probes(calibration, runner, numbers):
        sums[0] += gradients.value
        if change is not None:
            taps.backward(hidden, gradients.gradient, first_order, again=True)
        taps.backward(hidden, gradients.sampled_gradient, second_order)
    if gradient_sums:
        gradient_sums.finish()
    means = runner.ranks.sum(sums) / (len(numbers) * (calibration.length - 1))
    require_finite(means, "The model's gradients")
    criterion, *estimates = means.tolist()
    return criterion, dict(zip(damages, estimates, strict=True))


def probes(calibration: Calibration, runner: Runner, numbers: Tensor) -> Iterator[tuple[Taps, Tensor, Gradients]]:
    """Run each batch of the numbered sequences forward, and give what a backward pass needs."""
    objective = calibration.criterion_sampler.sample("probe", calibration.round)
    key = calibration.config.seed, "labels", calibration.round
    for batch in runner.batches(numbers):
        taps = runner.taps(calibration.precision)
        hidden = runner.recorded(batch, taps)
        uniforms = keyed_uniforms(*key, numbers=batch, length=calibration.length - 1)
        yield taps, hidden, objective.gradients(batch, hidden, uniforms, _KL_CAP)


def token_dots(left: Tensor, right: Tensor) -> Tensor:
    """Take the dot product at each token of two tensors of (tokens, channels)."""
    return (left * right).sum(1).double()
