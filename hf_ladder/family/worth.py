"""What a rung is worth, by its held-out KL from the dense model, and which rung to choose. It reads only a report."""

import math
from statistics import fmean

import torch

from hf_ladder.errors import LadderError
from hf_ladder.family.entries import ModelEntry, Report, RungEntry
from hf_ladder.rung_names import RungName
from hf_ladder.utils.sizes import Size, bpw_that_holds, size_that_holds

CLOSE, DAMAGED, RUINED = "close", "damaged", "ruined"
#: In nats. Below the first, a chat model's answers end as often as the dense model's. Past the second, most loop.
CLOSE_BELOW, RUINED_FROM = 0.15, 0.8
#: A rung is not close if one kind of text fares this many times worse than the threshold allows.
_WORST_KIND_FACTOR = 2
MEANINGS = {
    CLOSE: "writes much as the dense model does",
    DAMAGED: "is still fluent, but makes more mistakes and repeats itself",
    RUINED: "mostly loops or writes nonsense, and is not fit for use as it is",
}

_ITEM_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def mean_kl(rung: RungEntry) -> float | None:
    kinds = rung.get("held_out_kl")
    return fmean(kinds.values()) if kinds else None


def worst_kind(rung: RungEntry) -> tuple[str, float]:
    return max(rung["held_out_kl"].items(), key=lambda item: item[1])


def verdict(rung: RungEntry) -> str | None:
    """Close, damaged or ruined. None if the rung is unscored, or is close to a model that is not the dense one."""
    if (mean := mean_kl(rung)) is None:
        return None
    if not mean < RUINED_FROM:
        return RUINED
    if mean >= CLOSE_BELOW or worst_kind(rung)[1] >= _WORST_KIND_FACTOR * CLOSE_BELOW:
        return DAMAGED
    return CLOSE if is_from_dense(rung) else None


def is_from_dense(rung: RungEntry) -> bool:
    return rung.get("kl_from", "dense") == "dense"


def recommended(report: Report) -> RungEntry | None:
    """The smallest rung that is close to the dense model, or else the least damaged. Never one that is ruined."""
    pruned = [rung for rung in report["rungs"] if rung["sparsity"] or "codes" in rung] or report["rungs"]
    if close := [rung for rung in pruned if verdict(rung) == CLOSE]:
        return min(reversed(close), key=lambda rung: rung.get("bytes", 0))  # a mask can outweigh what its zeros save
    return min((rung for rung in pruned if verdict(rung) == DAMAGED), key=lambda rung: mean_kl(rung) or 0, default=None)


def best_fit(report: Report, size: Size, dtype: torch.dtype | None) -> RungName:
    """Of the rungs that fit in `size`, the one with the least held-out KL or, if one is unscored, the largest.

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
    """A rung's size in `dtype`. In a larger one than its own this errs on the high side, except for codes."""
    item_size = _ITEM_SIZES.get(model["dtype"], 4)
    growth = max(1.0, dtype.itemsize / item_size) if dtype else 1.0
    if "codes" in rung:
        codes = rung["codes"]
        if targets_only:
            return codes["target_bytes"]
        return codes["bytes"] + math.ceil((rung["bytes"] - codes["bytes"]) * growth)
    others = model["bytes"] - model["target_weights"] * item_size if targets_only else 0
    return math.ceil((rung["bytes"] - others) * growth)
