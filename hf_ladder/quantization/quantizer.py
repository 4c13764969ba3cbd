"""Quantizing the rung that the model stands on: the embeddings and the head, then the targets, then a repair."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction

from torch import Tensor

from hf_ladder.calibration.calibration import Calibration
from hf_ladder.config import NARROWEST, WIDEST
from hf_ladder.curvature.curvature import Curvature
from hf_ladder.curvature.kronecker import Kronecker
from hf_ladder.family.quantized import PackedCodes, Quantized
from hf_ladder.models.modes import holding
from hf_ladder.models.targets import Target
from hf_ladder.quantization.budgets import Budget, Counts
from hf_ladder.quantization.ends import TOLERANCE, quantize_end, values_of
from hf_ladder.quantization.grid import Profile, rounding_error
from hf_ladder.quantization.matrices import bytes_at, level_count, profile_of, quantize_matrix
from hf_ladder.quantization.scales import REPAIR_PASSES, along_scales, rescaled
from hf_ladder.quantization.widths import Option, choose_widths, rounding_damages
from hf_ladder.repair import Repairer
from hf_ladder.rung import Masks, QuantizedRung, Rung
from hf_ladder.runtime.codes import exact_bytes
from hf_ladder.runtime.size import quantized_bytes
from hf_ladder.sparsity import share_of
from hf_ladder.utils.heap import release_freed_memory

#: Of the solver. More gain little, and a rough rounding is enough to compare the matrices by.
ITERATIONS, TRIAL_ITERATIONS = 16, 3


@contextmanager
def quantize(
    rung: Rung,
    budget: Budget,
    ends: Sequence[Target],
    calibration: Calibration,
    curvature: Curvature | None,
    repairer: Repairer,
) -> Iterator[QuantizedRung]:
    """Have the model hold the quantized rung for as long as the block lasts. Its targets are then left rounded.

    The `curvature` that pruned the rung serves again if it is of the kind that rounding needs, as the default's is.
    """
    if not (curvature and curvature.keeps_all_blocks and isinstance(curvature.factoriser, Kronecker)):
        curvature = Curvature(calibration, Kronecker.for_dtype(calibration.product_dtype), keeps_all_blocks=True)
    # Each step has temporaries of other sizes than the last, so it could not use the gaps that the last one left.
    release_freed_memory()
    curvature.refresh(rung.masks.survivors())
    release_freed_memory()
    with ExitStack() as stack:
        end_codes = {}
        for end in ends:
            end_codes[end] = quantize_end(calibration, end, budget.end_widths, TOLERANCE / len(ends))
            stack.enter_context(holding({end.parameter: values_of(end, end_codes[end])}))
        stack.enter_context(calibration.with_current_head())
        rounding = _Rounding(calibration, curvature, rung.masks)
        rounding.round_within(budget, sum(map(quantized_bytes, end_codes.values())))
        release_freed_memory()
        if calibration.config.repair_passes != 0 and calibration.count > 1:
            repairer.repair(rung, curvature, REPAIR_PASSES, along_scales)
            rounding.take_repaired_scales()
        yield QuantizedRung(**vars(rung), target_codes=rounding.codes, end_codes=end_codes)


class _Rounding:
    """Gives each target a width and its codes, and writes what those stand for into the model."""

    def __init__(self, calibration: Calibration, curvature: Curvature, masks: Masks) -> None:
        self._calibration, self._curvature, self._masks = calibration, curvature, masks
        self._costs = {target: target.solve_cost for target in masks.targets}
        self._profiles: dict[Target, Profile] = {}
        self.codes = calibration.workspace.working_store()

    def round_within(self, budget: Budget, end_bytes: int) -> None:
        """Try one width on all the targets, choose each one's by the damage that this did, and round them to those."""
        masks, ranks = self._masks, self._calibration.ranks
        if budget.counts is Counts.MEAN_WIDTH:
            byte_limit, usual = None, budget.limit
        else:
            byte_limit = int(budget.limit) - (end_bytes if budget.counts is Counts.CODE_BYTES else 0)
            mask_bits = masks.total if masks.masked > masks.total / 5 else 0
            usual = (8 * byte_limit - mask_bits) / max(1, masks.survivors())
        trial_width = min(WIDEST, max(NARROWEST, round(usual)))

        def profile(target: Target) -> Profile:
            return profile_of(target, masks, self._curvature, trial_width)

        self._profiles = dict(ranks.compute(self._costs, profile))
        if byte_limit is not None:
            self._thin_outliers(byte_limit)
        for target, packed in self._round_all(dict.fromkeys(masks.targets, trial_width), TRIAL_ITERATIONS):
            self.codes[target.name] = packed
        release_freed_memory()
        damages = rounding_damages(self._calibration, self._error)
        release_freed_memory()

        options = {each: self._options(each, trial_width, damages[each], byte_limit is not None) for each in damages}
        limit = math.floor(share_of(usual, masks.survivors())) if byte_limit is None else byte_limit
        widths = ranks.gather(list(choose_widths(options, limit).values()))[0]
        for target, packed in self._round_all(dict(zip(options, widths, strict=True)), ITERATIONS):
            self._commit(target, Quantized.unpacked(packed, masks[target]))

    def take_repaired_scales(self) -> None:
        for target in self._masks.targets:
            self._commit(target, rescaled(self._stored(target), target.read().view(target.stack_shape)))

    def _round_all(self, widths: Mapping[Target, int], iterations: int) -> Iterator[tuple[Target, PackedCodes]]:
        def round_one(target: Target) -> PackedCodes:
            profile = self._profiles[target]
            return quantize_matrix(target, self._masks, self._curvature, profile, widths[target], iterations).packed()

        return self._calibration.ranks.compute(self._costs, round_one)

    def _options(self, target: Target, trial_width: int, trial_damage: float, in_bytes: bool) -> dict[int, Option]:
        """Price each width. Its damage is the trial's, in proportion to the error of plain rounding at each."""
        survivors, widths = self._masks.survivors(target), range(NARROWEST, WIDEST + 1)
        histogram = self._profiles[target]["histogram"]
        errors = {width: rounding_error(histogram, level_count(target, survivors, width)) for width in widths}
        options = {}
        for width in widths:
            cost = bytes_at(target, survivors, width) + self._outlier_bytes(target) if in_bytes else survivors * width
            options[width] = Option(cost, trial_damage * errors[width] / (errors[trial_width] or 1))
        return options

    def _thin_outliers(self, byte_limit: int) -> None:
        """Keep only the worst outliers, if not even the narrowest widths leave room for them all."""
        room = byte_limit - sum(bytes_at(each, self._masks.survivors(each), NARROWEST) for each in self._profiles)
        needed = sum(map(self._outlier_bytes, self._profiles))
        if needed > room:
            for found in self._profiles.values():
                found["outliers"] = found["outliers"][: math.floor(len(found["outliers"]) * Fraction(room, needed))]

    def _outlier_bytes(self, target: Target) -> int:
        return len(self._profiles[target]["outliers"]) * exact_bytes(target.size, target.dtype)

    def _error(self, target: Target) -> Tensor:
        return self._stored(target).weights().view(target.matrix.shape).sub_(target.read())

    def _commit(self, target: Target, codes: Quantized) -> None:
        self.codes[target.name] = codes.packed()
        target.write(codes.weights().view(target.matrix.shape))

    def _stored(self, target: Target) -> Quantized:
        return Quantized.unpacked(self.codes[target.name], self._masks[target])
