"""A family's report as text for a terminal."""

from typing import Any

from ..family.report import Report
from . import tables
from .tables import align, printable


def rung_table(report: Report, needed_bytes: dict[float, int] | None = None) -> str:
    text = align(tables.rungs(report, needed_bytes))
    if len({run["calibration"]["sha256"] for run in report["runs"]}) > 1:
        text += "\nRungs from different runs were measured on different calibration rows."
    return "\n\n".join([text, *map(distillation_table, report["distillations"][-1:])])


def distillation_table(run: dict[str, Any]) -> str:
    rows = "held-out rows" if run["held_out"] else "rows that it trained on"
    return f"Distilled for {run['updates']} updates. On {rows}:\n{align(tables.distillation(run))}"


def evaluation_tables(losses: list[dict[str, Any]], tasks: list[dict[str, Any]]) -> str:
    parts = [f"Loss in nats (perplexity):\n{align(tables.losses(losses))}"] if losses else []
    parts += [f"Zero-shot tasks, with accuracies in percent:\n{align(tables.tasks(tasks))}"] if tasks else []
    return "\n\n".join(parts)


def speed_table(rows: list[dict[str, Any]]) -> str:
    return f"{printable(rows[0]['setup'])}:\n{align(tables.speed(rows))}" if rows else ""


def method(run: dict[str, Any]) -> str:
    settings = run["settings"]
    allocation = f"{settings['search']} search" if settings["allocation"] == "ladder" else settings["allocation"]
    return f"{allocation} with {settings['backend']}"


def describe(report: Report, shared_values: bool, total_bytes: int, needed_bytes: dict[float, int]) -> str:
    model = report["model"]
    lines = [
        f"model    {model['name'] or 'unnamed'} ({model['class']}, {model['dtype']})",
        f"targets  {model['target_weights']:,} of {model['parameters']:,} weights",
        f"values   {'shared by all rungs' if shared_values else 'one set per rung'}",
        "nesting  no violations: a family stores each rung as the weights that it adds",
    ]
    if total_bytes:
        lines.append(f"on disk  {tables.size(total_bytes)}")
    for run in report["runs"]:
        calibration = run["calibration"]
        lines.append(
            f"run      {method(run)}, on {calibration['num_samples']} × {calibration['seq_len']} tokens from "
            f"{calibration['source']}, {run['seconds']:.0f} s on {run['device']}"
        )
    parts = [
        "\n".join(map(printable, lines)),
        rung_table(report, needed_bytes),
        evaluation_tables(report["evaluation"]["losses"], report["evaluation"]["tasks"]),
        speed_table(report["speed"]),
    ]
    return "\n\n".join(filter(None, parts))
