"""The factors of every target's H and G, kept up to date as the model is pruned."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hf_ladder.calibration.calibration import Calibration
from hf_ladder.calibration.runner import Cursor
from hf_ladder.curvature.damage import Change, GradientSums, estimate_damage
from hf_ladder.curvature.factoriser import AnyFactoriser, factor_experts
from hf_ladder.curvature.moments import input_moments, largest_input_block
from hf_ladder.errors import LadderError
from hf_ladder.models.targets import Target
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.linalg import require_finite
from hf_ladder.utils.tensor_store import Resumable, Tensors

logger = logging.getLogger(__name__)

#: A first G, to which sweeps add, and an update of H's factors, which measures only variances, read this many tokens,
#: or this share of the sequences if that is more. More would be slower, and hardly less noisy.
_SAMPLE_TOKENS, _SAMPLE_SHARE = 8192, 1 / 4
#: Most of a block's factorising is for one large input, so processes need several blocks to share.
_MAX_PENDING_BLOCKS = 4


class Curvature(Resumable):
    """Measures the statistics that a `factoriser` wants, and holds what it makes of them.

    With `keeps_all_blocks`, every block's H is held at once, and `refresh` renews them all. Without, they would
    take too much room for too little use: call `measure_inputs` for one block at a time, and then `forget_inputs`.
    """

    saved = ("_inputs", "_outputs", "_sums", "extra_damping", "refreshed_at", "factorised_at")

    def __init__(self, calibration: Calibration, factoriser: AnyFactoriser, keeps_all_blocks: bool) -> None:
        self.factoriser = factoriser
        self.keeps_all_blocks = keeps_all_blocks
        #: By matrix, the most that had to be added to H's diagonal to factorise it.
        self.extra_damping: dict[str, float] = {}
        #: The survivors at the last `refresh`, and at the last one that factorised anew.
        self.refreshed_at: int | None = None
        self.factorised_at: int | None = None
        self._calibration = calibration
        self._largest_block = largest_input_block(calibration.targets) if factoriser.takes_blocks else None
        self._inputs, self._outputs = calibration.workspace.working_store(), calibration.workspace.working_store()
        self._sums = calibration.workspace.working_store()

    def of(self, target: Target) -> tuple[Tensors, Tensors]:
        """Fetch the factors of the target's H and of its G. Each is empty if the factoriser does not use it."""
        owner = self._calibration.runner.calls.input_owner[target]
        inputs, outputs = self._inputs.get(owner.name, {}), self._outputs.get(target.name, {})
        lacks_inputs = self.factoriser.input_statistic != "none" and owner.name not in self._inputs
        if lacks_inputs or (self.factoriser.needs_output_statistic and target.name not in self._outputs):
            raise LadderError(f"The statistics of {target.name} are not measured yet: call curvature.refresh first.")
        return inputs, outputs

    def refresh(self, survivors: int, updates: bool = False) -> None:
        """Bring G and every block's H up to date with the model, which has so many `survivors`.

        With `updates`, the factors that there are get corrected, which takes fewer sequences and no factorising.
        """
        calibration, ranks = self._calibration, self._calibration.ranks
        if self.factoriser.needs_output_statistic:
            if not self._sums:  # from the end of the order in which the sweeps will take them
                self.estimate_damage(calibration.shuffled()[-calibration.count_for(_SAMPLE_TOKENS, _SAMPLE_SHARE) :])
            self._factor_outputs(updates)
        numbers = calibration.slice(_SAMPLE_TOKENS, _SAMPLE_SHARE) if updates else None
        cursor, blocks = (
            Cursor(calibration.runner, calibration.precision, numbers),
            calibration.runner.targets_by_block(),
        )
        moments: dict[Target, Tensor] = {}
        for done, targets in enumerate(blocks, 1):
            moments |= self._input_moments(cursor, targets, advance=True)
            if done % min(ranks.count, _MAX_PENDING_BLOCKS) == 0 or done == len(blocks):
                self._factor_inputs(moments, ranks, updates)
        self.refreshed_at = survivors
        if not updates:
            self.factorised_at = survivors

    def measure_inputs(self, cursor: Cursor, targets: Sequence[Target], advance: bool = False) -> None:
        """Measure and factor the H of `targets`, which lie in the cursor's next block."""
        self._factor_inputs(self._input_moments(cursor, targets, advance), cursor.runner.ranks, updates=False)

    def forget_inputs(self) -> None:
        self._inputs.clear()

    def measure_outputs(self, again: bool = True) -> None:
        """Measure and factor every G, on all the sequences. Without `again`, factors that there are will do."""
        if self.factoriser.needs_output_statistic and (again or not self._outputs):
            self._sums.clear()
            self.estimate_damage(torch.arange(len(self._calibration.runner.ids)))
            self._factor_outputs(updates=False)

    def estimate_damage(self, numbers: Tensor, change: Change | None = None) -> tuple[float, dict[Target, float]]:
        """Do as `damage.estimate_damage` does, and add these sequences to G, which costs little more."""
        calibration, sums = self._calibration, None
        if self.factoriser.needs_output_statistic:
            sums = GradientSums(self._sums, calibration.targets, len(numbers) * calibration.length, calibration.ranks)
        return estimate_damage(calibration, numbers, change, sums)

    def note_damping(self, name: str, extra: float) -> None:
        self.extra_damping[name] = max(extra, self.extra_damping.get(name, 0))

    def _input_moments(self, cursor: Cursor, targets: Sequence[Target], advance: bool) -> dict[Target, Tensor]:
        if (statistic := self.factoriser.input_statistic) == "none":
            return {}
        return input_moments(cursor, targets, statistic == "diagonal", advance, self._largest_block)

    def _factor_inputs(self, moments: dict[Target, Tensor], ranks: Ranks, updates: bool) -> None:
        """Factor the `moments`, and empty that dict as it goes, to free their memory."""
        is_diagonal = self.factoriser.input_statistic == "diagonal"

        def factor(owner: Target) -> Tensors:
            method = self.factoriser.update_inputs if updates else self.factoriser.factor_inputs
            earlier = [self._inputs[owner.name]] if updates else []
            return _factor(owner, method, moments.pop(owner), earlier, is_diagonal)

        costs = {owner: moment.numel() * moment.shape[-1] for owner, moment in moments.items()}
        for owner, factors in ranks.compute(costs, factor):
            if extra := round(float(factors.pop("extra_damping", torch.zeros(())).max()), 6):
                logger.warning("The statistics of %s needed extra damping of %g.", owner.name, extra)
                self.note_damping(owner.name, extra)
            self._inputs[owner.name] = factors
        moments.clear()

    def _factor_outputs(self, updates: bool) -> None:
        def factor(target: Target) -> Tensors:
            sums = self._sums[target.name]
            blocks = sums["blocks"] / sums["tokens"]
            require_finite(blocks, f"The gradients at {target.name}")
            method = self.factoriser.update_outputs if updates else self.factoriser.factor_outputs
            return _factor(target, method, blocks, [self._outputs[target.name]] if updates else [], is_diagonal=False)

        costs = {target: target.size / target.matrix.shape[-1] for target in self._calibration.targets}
        for target, factors in self._calibration.ranks.compute(costs, factor):
            self._outputs[target.name] = factors


def _factor(
    target: Target, method: Callable[..., Tensors], moments: Tensor, earlier: list[Tensors], is_diagonal: bool
) -> Tensors:
    if target.experts is None:
        return method(moments, *earlier)
    return factor_experts(method, moments, *earlier, is_diagonal=is_diagonal)
