"""What an allocation works with: the masks, and a backend that proposes and commits changes to them."""

import math
from collections.abc import Generator, Mapping

import torch
from torch import Tensor

from hf_ladder.calibration.calibration import Calibration
from hf_ladder.calibration.runner import Cursor
from hf_ladder.curvature.curvature import Curvature
from hf_ladder.curvature.factoriser import of_expert
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import StepEntry
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends.base import AnyBackend
from hf_ladder.pruning.backends.selection import Lowest, PerGroup, Selection
from hf_ladder.rung import Masks
from hf_ladder.sparsity import share_of
from hf_ladder.utils.bits import count_nonzero, pack, unpack
from hf_ladder.utils.heap import release_freed_memory
from hf_ladder.utils.linalg import require_finite
from hf_ladder.utils.seeds import keyed_generator
from hf_ladder.utils.tensor_store import Resumable, Tensors

#: The solves of matrices with more weights than this leave gaps in the heap that add up to gigabytes.
_LEAVES_LARGE_GAPS = 1 << 23


class Pruning(Resumable):
    """Removes weights from the model in place. The `curvature` must be measured for the same `backend`."""

    saved = ("masks", "curvature", "steps")

    def __init__(self, calibration: Calibration, curvature: Curvature, backend: AnyBackend, masks: Masks) -> None:
        self.calibration, self.curvature, self.backend, self.masks = calibration, curvature, backend, masks
        self.targets = calibration.targets
        #: For the report, one for each `commit`.
        self.steps: list[StepEntry] = []

    def step_size(self, target: Target, base: int) -> int:
        """Size a candidate: the paper's γ of `base` weights, at least its z_min, and at most the survivors."""
        config = self.calibration.config
        return min(self.masks.survivors(target), max(config.min_step, math.ceil(share_of(config.stride, base))))

    def propose(self, target: Target, count: int) -> tuple[Tensor, Tensor]:
        """Ask the backend for the target's weights and mask with `count` more removed. Nothing is committed."""
        survivors, config = self.masks.survivors(target), self.calibration.config
        if not (isinstance(count, int) and 0 <= count <= survivors):
            raise LadderError(f"{target.name} has {survivors} survivors, so it cannot lose {count!r} more weights.")
        if target.device.type == "cpu" and target.size > _LEAVES_LARGE_GAPS:
            release_freed_memory()
        left, group, weight = survivors - count, config.group, target.read()
        select = Lowest(count) if group is None else PerGroup(left * group // target.size, group)
        if "backend" in config.own_classes:  # it may change its argument, or draw from torch's own generator
            weight = weight.clone()
            torch.manual_seed(keyed_generator(config.seed, "backend", target.name, survivors).initial_seed())
        prune = self.backend.prune if target.experts is None else self._prune_experts
        weight, mask = prune(weight, self.masks[target], select, *self.curvature.of(target))
        self._check_mask(target, mask, left)
        require_finite(weight, f"The pruned weights of {target.name}")
        return weight.float() * mask, mask

    def commit(self, target: Target, weight: Tensor, mask: Tensor, damage: float | None = None) -> None:
        """Give the target the weights and the mask of a proposal."""
        before = self.masks.survivors(target)
        target.write(weight)
        self.masks[target] = mask
        removed = before - self.masks.survivors(target)
        self.steps.append(StepEntry(round=self.calibration.round, matrix=target.name, removed=removed, damage=damage))

    def remove(self, counts: Mapping[Target, int]) -> None:
        """Propose and commit for targets whose curvature is measured. The processes share the solves."""

        def solve(target: Target) -> Tensors:
            weight, mask = self.propose(target, counts[target])
            return {"weight": weight, "bits": pack(mask)}

        for target, solved in self.calibration.ranks.compute({each: each.solve_cost for each in counts}, solve):
            self.commit(target, solved["weight"], unpack(solved["bits"], target.matrix.shape))

    def remove_by_block(self, counts: Mapping[Target, int]) -> Generator[None, None, Cursor]:
        """Remove so many more weights from each target, measuring what the backend needs on the way.

        Each block is calibrated on what the pruned blocks before it put out. This yields after each block, and returns
        a cursor from which the pruned model can be scored.
        """
        self.curvature.measure_outputs()
        cursor, blocks = Cursor(self.calibration.runner), self.calibration.runner.targets_by_block()
        for done, targets in enumerate(blocks, 1):
            if here := {target: counts[target] for target in targets if counts.get(target)}:
                self.curvature.measure_inputs(cursor, list(here))
                self.remove(here)
            self.curvature.forget_inputs()
            if done < len(blocks) and self.backend.input_statistic != "none":
                cursor.run_block(advance=True)
            yield None
        self.calibration.round += 1
        return cursor

    def _prune_experts(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: Tensors, outputs: Tensors
    ) -> tuple[Tensor, Tensor]:
        """Prune each expert of a stack by the same share, so that a rarely chosen one is not emptied."""
        weight, mask = weight.clone(), mask.clone()
        for expert, select_here in enumerate(select.split(mask.unbind())):
            if not select_here.is_empty:
                factors = of_expert(inputs, expert), of_expert(outputs, expert)
                weight[expert], mask[expert] = self.backend.prune(weight[expert], mask[expert], select_here, *factors)
        return weight, mask

    def _check_mask(self, target: Target, mask: Tensor, survivors: int) -> None:
        """Refuse a mask that would break the nesting or the count. A backend may be the user's own."""
        is_mask = mask.dtype == torch.bool and mask.shape == target.matrix.shape
        if not is_mask or not count_nonzero(mask) == count_nonzero(mask & self.masks[target]) == survivors:
            raise LadderError(
                f"{type(self.backend).__name__}.prune must return the mask that `select` gives it. For {target.name}, "
                f"that keeps {survivors} of the weights that had survived."
            )
