"""`ladder_report.json`: reading it, and one function for each way in which it changes. Each returns a new report."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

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
    is_dense,
)
from hf_ladder.utils.typed_json import check_json

REPORT_FILE = "ladder_report.json"
_MAX_BYTES = 256 << 20


def new_report(model: ModelEntry) -> Report:
    return Report(
        model=model, rungs=[], runs=[], distillations=[], evaluation=no_evaluation(), speed=[], fine_tuned=False
    )


def no_evaluation() -> EvaluationEntry:
    return EvaluationEntry(losses=[], tasks=[], generations=[])


def read_report(path: Path) -> Report:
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
        check_json(report, Report, "the report")
        if not report["runs"] or not 0 < model["target_weights"] <= model["parameters"]:
            raise ValueError("it describes no run")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LadderError(f"{path} is damaged: {error!r}") from None
    return report


def with_run(report: Report, run: RunEntry, rungs: Sequence[RungEntry]) -> Report:
    added: list[RungEntry] = [{**rung, "run": len(report["runs"])} for rung in rungs]
    return {**report, "rungs": report["rungs"] + added, "runs": [*report["runs"], run]}


def with_distillation(report: Report, distillation: DistillationEntry, changed: Collection[float]) -> Report:
    """`changed` are the rungs that got new values."""
    return {**_without_scores(report, changed), "distillations": [*report["distillations"], distillation]}


def with_quantization(report: Report, quantization: QuantizationEntry, rungs: Sequence[RungEntry]) -> Report:
    """`rungs` are the entries of all the rungs as they now are. Only the dense model's scores still hold."""
    merged: list[RungEntry] = [{**old, **new} for old, new in zip(report["rungs"], rungs, strict=True)]
    evaluation = _rows_of(report["evaluation"], is_dense)
    return {**report, "rungs": merged, "evaluation": evaluation, "speed": [], "quantization": quantization}


def with_evaluation(report: Report, new: EvaluationEntry) -> Report:
    """A new row replaces only one of the very same measurement, which for text means the same tokens."""
    old = report["evaluation"]
    evaluation = EvaluationEntry(
        losses=_latest(old["losses"] + new["losses"], "data", "sha256", "seq_len", "tokens"),
        tasks=_latest(old["tasks"] + new["tasks"], "task", "metric", "limit"),
        generations=_latest(old["generations"] + new["generations"], "data", "sha256"),
    )
    return {**report, "evaluation": evaluation}


def with_held_out_kl(report: Report, by_rung: Mapping[float, dict[str, float]], kl_from: str) -> Report:
    rungs = [rung.copy() for rung in report["rungs"]]
    for rung in rungs:
        if rung["sparsity"] in by_rung:
            rung["held_out_kl"] = by_rung[rung["sparsity"]]
            rung["kl_from"] = kl_from
    return {**report, "rungs": rungs}


def with_sizes(report: Report, dense_bytes: int, by_rung: Mapping[float, int]) -> Report:
    rungs: list[RungEntry] = [{**rung, "bytes": by_rung[rung["sparsity"]]} for rung in report["rungs"]]
    return {**report, "model": {**report["model"], "bytes": dense_bytes}, "rungs": rungs}


def with_speed(report: Report, speed: list[SpeedRow]) -> Report:
    return {**report, "speed": speed}


def after_fine_tuning(report: Report) -> Report:
    """The weights have changed in a way that the report does not record, so none of its scores holds."""
    changed = [rung["sparsity"] for rung in report["rungs"]]
    return {**_without_scores(report, changed), "distillations": [], "fine_tuned": True}


def pruned_in_training(report: Report, model: ModelEntry) -> Report:
    """The rungs were made and scored on weights that were trained since the base that `model` describes."""
    return {**report, "model": model, "fine_tuned": True}


def restricted(report: Report, sparsities: Collection[float]) -> Report:
    """The report of only some rungs. What it says of the dense model stays."""
    distillations: list[DistillationEntry] = []
    for run in report["distillations"]:
        if rungs := [rung for rung in run["rungs"] if rung["sparsity"] in sparsities]:
            distillations.append({**run, "rungs": rungs})
    return {
        **report,
        "rungs": [rung for rung in report["rungs"] if rung["sparsity"] in sparsities],
        "distillations": distillations,
        "evaluation": _rows_of(report["evaluation"], lambda row: is_dense(row) or row["sparsity"] in sparsities),
        "speed": [row for row in report["speed"] if row["sparsity"] in (None, *sparsities)],
    }


def _without_scores(report: Report, changed: Collection[float]) -> Report:
    rungs = [rung.copy() for rung in report["rungs"]]
    for rung in rungs:
        if rung["sparsity"] in changed:
            rung["calibration_loss"] = None
            rung["held_out_kl"] = {}
    evaluation = _rows_of(report["evaluation"], lambda row: row["sparsity"] not in changed)
    return {**report, "rungs": rungs, "evaluation": evaluation}


def _rows_of(evaluation: EvaluationEntry, is_kept: Callable[[ScoreRow], bool]) -> EvaluationEntry:
    return EvaluationEntry(
        losses=[row for row in evaluation["losses"] if is_kept(row)],
        tasks=[row for row in evaluation["tasks"] if is_kept(row)],
        generations=[row for row in evaluation["generations"] if is_kept(row)],
    )


def _latest[Row: (LossRow, TaskRow, GenerationRow)](rows: list[Row], *keys: str) -> list[Row]:
    """Of the rows of one rung that agree in `keys`, the last."""
    by_measurement = {}
    for row in rows:
        by_measurement[tuple(map(row.get, ("sparsity", "quantized", *keys)))] = row
    return list(by_measurement.values())
