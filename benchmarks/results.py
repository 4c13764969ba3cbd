"""From finished jobs to JSON, tables and a plot."""

import json
import platform
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

from .jobs import LLM_COMPRESSOR, NINE, SCORED, SUITES, Job
from .protocol import DOMAINS

Row = dict[str, Any]


def write_results(jobs: Path, output: Path, conditions: dict[str, Any]) -> str:
    suites = {name: rows for name, suite in SUITES.items() if (rows := table_rows(suite, jobs))}
    machine = {"processor": _processor(), **{name: version(name) for name in ("torch", "transformers")}}
    content = {"conditions": conditions | machine, "suites": suites}
    (output / "results.json").write_text(json.dumps(content, indent=1) + "\n")
    text = "# Benchmark results\n\n" + ", ".join(f"{key}: {value}" for key, value in content["conditions"].items())
    for suite, rows in suites.items():
        for model, of_model in groupby(rows, key=lambda row: row["model"]):
            text += f"\n\n## {suite}: {model}\n\n{markdown(list(of_model))}"
    (output / "results.md").write_text(text + "\n")
    if "headline" in suites:
        plot(suites["headline"], output / "results.png")
    return text


def table_rows(suite: list[Job], jobs: Path) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for job in suite:
        if (path := jobs / f"{job.name}.json").exists():
            result = json.loads(path.read_text())
            empty = {
                "model": job.model,
                "method": job.method,
                "sparsities": [],
                "losses": {},
                "divergences": {},
                "runs": [],
            }
            row = rows.setdefault((job.model, job.method), empty)
            row["sparsities"] += job.sparsities
            row["losses"] |= result.pop("losses")
            row["divergences"] |= result.pop("divergences", {})
            row["runs"] += [{"sparsities": job.sparsities, **result}] if result else []
    return list(rows.values())


def cpu_seconds(row: Row) -> float:
    return sum(run["cpu_seconds"] for run in row["runs"])


def markdown(rows: list[Row]) -> str:
    columns = [str(sparsity) for sparsity in SCORED if any(str(sparsity) in row["losses"] for row in rows)]
    header = ["method", *(f"{float(column):.0%}" for column in columns), "rungs", "CPU s", "peak MB"]
    lines, dense = [header], ""
    for row in rows:
        if not row["runs"]:
            dense = f"Dense loss: {row['losses']['0.0']['mean']:.2f}\n\n"
            continue
        losses = [f"{row['losses'][column]['mean']:.2f}" if column in row["losses"] else "" for column in columns]
        peak = max(run["peak_mb"] for run in row["runs"])
        lines.append([row["method"], *losses, str(len(row["sparsities"])), f"{cpu_seconds(row):.0f}", f"{peak:.0f}"])
    return "\n\n".join(filter(None, [dense + markdown_table(lines), divergence_table(rows)]))


def divergence_table(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        for sparsity, found in row["divergences"].items():
            kinds, worst = found["kinds"], found["worst_position"]
            cells = [*(f"{value:.2f}" for value in kinds.values()), f"{max(kinds.values()) / kinds['c4']:.1f}×"]
            lines.append([row["method"], f"{float(sparsity):.0%}", *cells, f"{worst:.0f}"])
    header = ["KL by kind of text", "rung", "c4", *DOMAINS, "worst kind, to C4", "worst position"]
    return markdown_table([header, *lines]) if lines else ""


def markdown_table(lines: list[list[str]]) -> str:
    header, *rows = lines
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] + ["---:"] * (len(header) - 1), *rows))


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    quality, time = figure.subplots(1, 2, width_ratios=(3, 2))
    timed = []
    for index, row in enumerate(rows):
        points = sorted((100 * float(sparsity), loss["mean"]) for sparsity, loss in row["losses"].items())
        if not row["runs"]:
            quality.axhline(points[0][1], color="grey", linestyle=":", label="dense")
            continue
        is_ours = row["method"] in ("default", "quick")
        colour = "black" if row["method"] == LLM_COMPRESSOR else f"C{index}"
        style = {"linewidth": 2.5, "marker": "o"} if is_ours else {"linewidth": 1.2, "marker": ".", "linestyle": "--"}
        quality.plot(*zip(*points, strict=True), color=colour, label=row["method"], **style)
        if tuple(row["sparsities"]) == NINE:
            timed.append((row["method"].replace(" ", "\n"), cpu_seconds(row), colour))
    quality.set(xlabel="sparsity (%)", ylabel="mean loss (nats; lower is better)", title=rows[0]["model"])
    quality.legend(frameon=False, fontsize="small")
    for label, seconds, colour in timed:
        time.bar_label(time.bar(label, seconds, color=colour), fmt="%.0f")
    time.set(ylabel="CPU seconds", title="Time for nine rungs, 10–90%")
    for axes in (quality, time):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.processor()
