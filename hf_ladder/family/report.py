"""`ladder_report.json`: how a family was made, and what has been measured of it."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from hf_ladder.errors import LadderError
from hf_ladder.utils.typed_json import check_shape

REPORT_FILE = "ladder_report.json"
_MAX_BYTES = 256 << 20

Report = dict[str, Any]

_NUMBER = int | float
_MEASURED = int | float | None
#: What readers rely on.
_SHAPE = {
    "model": {
        "name": str,
        "class": str,
        "dtype": str,
        "parameters": int,
        "target_weights": int,
        "bytes?": int,
        "origin": {
            "name": str,
            "on_hub": bool,
            "dtype": str,
            "digest": str | None,
            "licence": dict,
            "revision?": str | None,
        },
    },
    "rungs": [
        {
            "sparsity": _NUMBER,
            "masked": int,
            "calibration_loss": _MEASURED,
            "matrices": {str: _NUMBER},
            "bytes?": int,
            "held_out_kl?": {str: _NUMBER},
            "kl_from?": str,
        }
    ],
    "runs": [
        {
            "requested": dict,
            "settings": {"allocation": str, "search": str, "backend": str, "criterion": str},
            "calibration": {"source": str, "num_samples": int, "seq_len": int, "sha256": str, "kinds?": {str: int}},
            "start": {"masked": int, "calibration_loss": _NUMBER},
            "versions": dict,
            "seconds": _NUMBER,
            "device": str,
        }
    ],
    "distillations": [
        {
            "data": {"source": str, "num_samples": int, "seq_len": int},
            "updates": int,
            "held_out": bool,
            "teacher_loss": _NUMBER,
            "rungs": [{"sparsity": _NUMBER, "before": _NUMBER, "after": _NUMBER}],
        }
    ],
    "evaluation": {
        "losses": [
            {
                "sparsity": _NUMBER,
                "data": str,
                "loss": _NUMBER,
                "perplexity": _NUMBER,
                "seq_len": int,
                "tokens": int,
                "kl?": _NUMBER,
                "worst_kl?": _NUMBER,
                "same_top_token?": _NUMBER,
                "sha256?": str,
            }
        ],
        "generations": [
            {
                "sparsity": _NUMBER,
                "data": str,
                "prompts": int,
                "ended": _NUMBER,
                "looped": _NUMBER,
                "sha256": str,
                "samples?": [{"prompt": str, "answer": str}],
            }
        ],
        "tasks": [
            {"sparsity": _NUMBER, "task": str, "metric": str, "value": _NUMBER, "stderr": _MEASURED, "limit": _MEASURED}
        ],
    },
    "speed": [
        {"sparsity": _MEASURED, "tokens_per_second": _NUMBER, "prompt_seconds": _NUMBER, "bytes": int, "setup": str}
    ],
    "fine_tuned": bool,
}
_SAME_MEASUREMENT = {
    "losses": ("sparsity", "data", "sha256", "seq_len", "tokens"),
    "tasks": ("sparsity", "task", "metric", "limit"),
    "generations": ("sparsity", "data", "sha256"),
}


def empty_report() -> Report:
    evaluation: dict[str, list[Any]] = {kind: [] for kind in _SAME_MEASUREMENT}
    return {"rungs": [], "runs": [], "distillations": [], "evaluation": evaluation, "speed": [], "fine_tuned": False}


def read_report(path: Path) -> Report:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        report = empty_report() | json.loads(path.read_bytes())
        model = report["model"]
        report["evaluation"] = empty_report()["evaluation"] | report["evaluation"]
        # Optional in the format. Of a local path only the last part is kept, so a slash means the Hub.
        origin = {"name": model["name"], "on_hub": "/" in model["name"], "dtype": model["dtype"], "digest": None}
        model.setdefault("origin", origin | {"licence": {}})
        check_shape(report, _SHAPE, "the report")
        if not report["runs"] or not 0 < model["target_weights"] <= model["parameters"]:
            raise ValueError("it describes no run")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LadderError(f"{path} is damaged: {error!r}") from None
    return report


def restricted(report: Report, sparsities: Collection[float]) -> Report:
    """The report of only some rungs. What it says of the dense model stays."""

    def kept(rows: list[Any], dense: Collection[float | None] = ()) -> list[Any]:
        return [row for row in rows if row["sparsity"] in (*sparsities, *dense)]

    return report | {
        "rungs": kept(report["rungs"]),
        "distillations": [run | {"rungs": rungs} for run in report["distillations"] if (rungs := kept(run["rungs"]))],
        "evaluation": {kind: kept(rows, [0]) for kind, rows in report["evaluation"].items()},
        "speed": kept(report["speed"], [None]),
    }


def without_scores(report: Report, changed: Collection[float]) -> Report:
    """The report once some rungs have new values, which their scores no longer describe."""
    evaluation = report["evaluation"].items()
    unscored: dict[str, Any] = {"calibration_loss": None, "held_out_kl": {}}
    return report | {
        "rungs": [rung | unscored if rung["sparsity"] in changed else rung for rung in report["rungs"]],
        "evaluation": {kind: [row for row in rows if row["sparsity"] not in changed] for kind, rows in evaluation},
    }


def with_evaluation(report: Report, new: Mapping[str, list[dict[str, Any]]]) -> Report:
    """A new row replaces only one of the very same measurement, which for text means the same tokens."""
    evaluation = {}
    for kind, keys in _SAME_MEASUREMENT.items():
        rows = {tuple(row.get(key) for key in keys): row for row in (*report["evaluation"][kind], *new.get(kind, ()))}
        evaluation[kind] = list(rows.values())
    return report | {"evaluation": evaluation}


def with_held_out_kl(report: Report, by_rung: Mapping[float, dict[str, float]], reference: str) -> Report:
    scored = {sparsity: {"held_out_kl": kinds, "kl_from": reference} for sparsity, kinds in by_rung.items()}
    return report | {"rungs": [rung | scored.get(rung["sparsity"], {}) for rung in report["rungs"]]}


def with_scores_of(report: Report, other: Report) -> Report:
    """`other` is a report of the same weights."""
    from_dense = [rung for rung in other["rungs"] if rung.get("held_out_kl") and rung.get("kl_from") == "dense"]
    by_rung = {rung["sparsity"]: rung["held_out_kl"] for rung in from_dense}
    return with_held_out_kl(with_evaluation(report, other["evaluation"]), by_rung, "dense")


def after_fine_tuning(report: Report) -> Report:
    changed = [rung["sparsity"] for rung in report["rungs"]]
    return without_scores(report, changed) | {"distillations": [], "fine_tuned": True}
