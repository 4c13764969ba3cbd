"""`ladder_report.json`: reading it, and one function for each way in which it changes. Each returns a new report."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from hf_ladder.errors import LadderError
from hf_ladder.family.entries import (
    DistillationEntry,
    EvaluationEntry,
    GenerationRow,
    LossRow,
    ModelEntry,
    Origin,
    QuantizationEntry,
    Report,
    RunEntry,
    RungEntry,
    ScoreRow,
    SpeedRow,
    TaskRow,
    default_rung,
    is_dense,
    rungs_of,
)
from hf_ladder.rung_names import RungName, is_same_name, is_size
from hf_ladder.sparsity import parse_pattern, parse_sparsity
from hf_ladder.utils.sizes import parse_size
from hf_ladder.utils.typed_json import check_json

REPORT_FILE = "ladder_report.json"
_MAX_BYTES = 256 << 20

_Row = TypeVar("_Row", LossRow, TaskRow, GenerationRow)


def new_report(model: ModelEntry) -> Report:
    return Report(
        model=model, rungs=[], runs=[], distillations=[], evaluation=no_evaluation(), speed=[], fine_tuned=False
    )


def no_evaluation() -> EvaluationEntry:
    return EvaluationEntry(losses=[], tasks=[], generations=[])


def read_report(path: Path) -> Report:
    """Read and check a report of any format, and bring it to the current one."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        stored = json.loads(path.read_bytes())
        model = stored["model"]
        report = new_report(model) | stored
        report["evaluation"] = no_evaluation() | report["evaluation"]
        # Optional in the format. Of a local path only the last part is kept, so a slash means the Hub.
        origin = Origin(name=model["name"], on_hub="/" in model["name"], dtype=model["dtype"], digest=None, licence={})
        model.setdefault("origin", origin)
        _add_names(report)
        check_json(report, Report, "the report")
        _check_names(report)
        if not report["runs"] or not 0 < model["target_weights"] <= model["parameters"]:
            raise ValueError("it describes no run")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LadderError(f"{path} is damaged: {error!r}") from None
    return report


def _add_names(report: Any) -> None:
    """Name the rungs of formats 1 and 2, which went by their sparsities, and the rows that are about them."""
    names: dict[float, RungName] = {}
    for entry in report["rungs"]:
        asked = entry.get("pattern") or entry.get("codes", {}).get("fits")
        # One size could be asked for twice, in two spellings. The second such rung keeps its sparsity as its name.
        is_free = asked and not any(is_same_name(asked, taken) for taken in names.values())
        names[entry["sparsity"]] = entry.setdefault("rung", asked if is_free else float(entry["sparsity"]))
    for rows in report["evaluation"].values():
        for row in rows:
            if not row.pop("quantized", False) and row["sparsity"] == 0:
                row.setdefault("rung", None)
    for row in _rows_about_rungs(report):
        row.setdefault("rung", names.get(row["sparsity"], row["sparsity"]))


def _check_names(report: Report) -> None:
    """Refuse a name that is not its rung's sparsity, pattern or size. Names become parts of paths and of the card."""
    names = [entry["rung"] for entry in report["rungs"]]
    for place, (name, entry) in enumerate(zip(names, report["rungs"], strict=True)):
        is_well_formed = not isinstance(name, str) or name == str(parse_pattern(name) or parse_size(name).text)
        if not is_well_formed or not (is_size(name) or is_same_name(parse_sparsity(name), entry["sparsity"])):
            raise ValueError(f"{name!r} cannot be the name of a rung with the sparsity {entry['sparsity']}")
        if any(is_same_name(name, other) for other in names[place + 1 :]):
            raise ValueError(f"two rungs are named {name}")
    named = [row["rung"] for row in _rows_about_rungs(report) if isinstance(row["rung"], str)]
    if unknown := [name for name in (default_rung(report), *named) if name not in names]:
        raise ValueError(f"it has no rung {unknown[0]!r}")


def _rows_about_rungs(report: Any) -> list[Any]:
    tables = [*report["evaluation"].values(), report["speed"], *(run["rungs"] for run in report["distillations"])]
    return [row for rows in tables for row in rows]


def with_run(report: Report, run: RunEntry, rungs: Sequence[RungEntry]) -> Report:
    added: list[RungEntry] = [{**rung, "run": len(report["runs"])} for rung in rungs]
    return {**report, "rungs": report["rungs"] + added, "runs": [*report["runs"], run]}


def with_distillation(report: Report, distillation: DistillationEntry, changed: Collection[RungName]) -> Report:
    """Add a distillation, and drop the scores of the rungs that it has `changed`."""
    return {**_without_scores(report, changed), "distillations": [*report["distillations"], distillation]}


def with_quantization(report: Report, quantization: QuantizationEntry, rungs: Sequence[RungEntry]) -> Report:
    """Take on the entries of all the `rungs` as they now are, and drop every score but the dense model's."""
    merged: list[RungEntry] = [{**old, **new} for old, new in zip(report["rungs"], rungs, strict=True)]
    evaluation = _rows_of(report["evaluation"], is_dense)
    return {**report, "rungs": merged, "evaluation": evaluation, "speed": [], "quantization": quantization}


def with_evaluation(report: Report, new: EvaluationEntry) -> Report:
    """Add rows. One replaces only a row of the very same measurement, which for text means the same tokens."""
    old, order = report["evaluation"], [None, *rungs_of(report)]
    evaluation = EvaluationEntry(
        losses=_latest(old["losses"] + new["losses"], order, "data", "sha256", "seq_len", "tokens"),
        tasks=_latest(old["tasks"] + new["tasks"], order, "task", "metric", "limit"),
        generations=_latest(old["generations"] + new["generations"], order, "data", "sha256"),
    )
    return {**report, "evaluation": evaluation}


def with_held_out_kl(report: Report, by_rung: Mapping[RungName, dict[str, float]], kl_from: str) -> Report:
    rungs = [rung.copy() for rung in report["rungs"]]
    for rung in rungs:
        if rung["rung"] in by_rung:
            rung["held_out_kl"] = by_rung[rung["rung"]]
            rung["kl_from"] = kl_from
    return {**report, "rungs": rungs}


def with_sizes(report: Report, dense_bytes: int, by_rung: Mapping[RungName, int]) -> Report:
    rungs: list[RungEntry] = [{**rung, "bytes": by_rung[rung["rung"]]} for rung in report["rungs"]]
    return {**report, "model": {**report["model"], "bytes": dense_bytes}, "rungs": rungs}


def with_default(report: Report, rung: RungName | None) -> Report:
    """With None, the maker has chosen no default rung."""
    report = report.copy()
    report.pop("default", None)
    return report if rung is None else {**report, "default": rung}


def with_speed(report: Report, speed: list[SpeedRow]) -> Report:
    return {**report, "speed": speed}


def after_fine_tuning(report: Report) -> Report:
    """Drop every rung's scores, since the weights have changed in a way that the report does not record."""
    return {**_without_scores(report, rungs_of(report)), "distillations": [], "fine_tuned": True}


def pruned_in_training(report: Report, model: ModelEntry) -> Report:
    """Record that the rungs were made and scored on weights that were trained since the base that `model` describes."""
    return {**report, "model": model, "fine_tuned": True}


def restricted(report: Report, names: Collection[RungName]) -> Report:
    """The report of only some rungs. What it says of the dense model stays."""
    distillations: list[DistillationEntry] = []
    for run in report["distillations"]:
        if rungs := [rung for rung in run["rungs"] if rung["rung"] in names]:
            distillations.append({**run, "rungs": rungs})
    return {
        **(report if report.get("default") in names else with_default(report, None)),
        "rungs": [rung for rung in report["rungs"] if rung["rung"] in names],
        "distillations": distillations,
        "evaluation": _rows_of(report["evaluation"], lambda row: is_dense(row) or row["rung"] in names),
        "speed": [row for row in report["speed"] if row["rung"] in (None, *names)],
    }


def _without_scores(report: Report, changed: Collection[RungName]) -> Report:
    rungs = [rung.copy() for rung in report["rungs"]]
    for rung in rungs:
        if rung["rung"] in changed:
            rung["calibration_loss"] = None
            rung["held_out_kl"] = {}
    evaluation = _rows_of(report["evaluation"], lambda row: row["rung"] not in changed)
    return {**report, "rungs": rungs, "evaluation": evaluation}


def _rows_of(evaluation: EvaluationEntry, is_kept: Callable[[ScoreRow], bool]) -> EvaluationEntry:
    return EvaluationEntry(
        losses=[row for row in evaluation["losses"] if is_kept(row)],
        tasks=[row for row in evaluation["tasks"] if is_kept(row)],
        generations=[row for row in evaluation["generations"] if is_kept(row)],
    )


def _latest(rows: list[_Row], order: list[RungName | None], *keys: str) -> list[_Row]:
    """Of the rows of one rung that agree in `keys`, the last. They come in the `order` of their rungs."""
    by_measurement = {tuple(map(row.get, ("rung", *keys))): row for row in rows}
    return [row for rung in order for row in by_measurement.values() if row["rung"] == rung]
