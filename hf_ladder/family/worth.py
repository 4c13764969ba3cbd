"""What a rung is worth, in a word, by its held-out KL from the dense model."""

from statistics import fmean

from hf_ladder.family.entries import Report, RungEntry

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


def mean_kl(rung: RungEntry) -> float | None:
    kinds = rung.get("held_out_kl")
    return fmean(kinds.values()) if kinds else None


def worst_kind(rung: RungEntry) -> tuple[str, float]:
    return max(rung["held_out_kl"].items(), key=lambda item: item[1])


def verdict(rung: RungEntry) -> str | None:
    """None if the rung has not been scored, or only against a model that is not the dense one and is close to that."""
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
