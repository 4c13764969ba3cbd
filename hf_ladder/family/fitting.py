"""Choosing the best rung that fits a size, from the report alone."""

import math

import torch

from hf_ladder.errors import LadderError
from hf_ladder.family.entries import ModelEntry, Report, RungEntry
from hf_ladder.family.worth import mean_kl
from hf_ladder.rung_names import RungName
from hf_ladder.utils.sizes import Size, bpw_that_holds, size_that_holds

_ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def best_fit(report: Report, size: Size, dtype: torch.dtype | None) -> RungName:
    """The rung with the least held-out KL or, if that is not known of them all, the largest.

    `dtype` is the one that the model is to be loaded in, if that is not its own.
    """
    model, rungs = report["model"], report["rungs"]
    if "bytes" not in model or not all("bytes" in rung for rung in rungs):
        raise LadderError("This family records no sizes. Name a rung, or load it and save it again.")
    limit = size.target_bytes(model["target_weights"]) if size.is_per_weight else size.amount
    held = {rung["rung"]: _bytes_in(rung, model, size.is_per_weight, dtype) for rung in rungs}
    fitting = [rung for rung in rungs if held[rung["rung"]] <= limit]
    if not fitting:
        least = min(held.values())
        shown = bpw_that_holds(least, model["target_weights"]) if size.is_per_weight else size_that_holds(least)
        raise LadderError(f"No rung fits in {size.text}: the smallest takes {shown}.")
    if all(mean_kl(rung) is not None for rung in fitting):
        return min(fitting, key=lambda rung: mean_kl(rung) or 0)["rung"]
    return max(fitting, key=lambda rung: held[rung["rung"]])["rung"]


def _bytes_in(rung: RungEntry, model: ModelEntry, targets_only: bool, dtype: torch.dtype | None) -> int:
    """A rung's size in `dtype`. In a wider one than its own this errs on the high side, except for codes."""
    item_size = _ITEM_SIZES.get(model["dtype"], 4)
    growth = max(1.0, dtype.itemsize / item_size) if dtype else 1.0
    if "codes" in rung:
        codes = rung["codes"]
        if targets_only:
            return codes["target_bytes"]
        return codes["bytes"] + math.ceil((rung["bytes"] - codes["bytes"]) * growth)
    others = model["bytes"] - model["target_weights"] * item_size if targets_only else 0
    return math.ceil((rung["bytes"] - others) * growth)
