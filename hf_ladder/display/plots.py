"""Pictures of one family's report, or of several side by side."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

from hf_ladder.display.tables import (
    DENSE,
    corpus_name,
    is_accuracy,
    printable,
    recovered_share,
    task_name,
    teacher_name,
)
from hf_ladder.family.entries import MEAN_TASK, Report, is_dense, is_quantized
from hf_ladder.family.worth import mean_kl
from hf_ladder.rung_names import RungName, show_rung

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Reports = Mapping[str, Report]


class Point(NamedTuple):
    #: None for the dense model.
    rung: RungName | None
    sparsity: float
    value: float
    error: float = 0


#: The points for each panel's title and each family.
Series = dict[str, dict[str, list[Point]]]

_COLUMNS = 4
_MAX_MAPS = 4
_BESIDE_A_POINT: dict[str, Any] = {"xytext": (4, 4), "textcoords": "offset points"}


def write_plots(reports: Reports, folder: Path) -> list[Path]:
    """Write the pictures that the reports have figures for."""
    import matplotlib

    paths = []
    # Names of files and families are not formulas.
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        for name, draw in PLOTS.items():
            if (figure := draw(reports)) is not None:
                folder.mkdir(parents=True, exist_ok=True)
                paths.append(folder / f"{name}.png")
                figure.savefig(paths[-1], dpi=100)
    return paths


def loss_plot(reports: Reports) -> "Figure | None":
    """Measured corpora if there are any, and else the loss that pruning or distillation recorded."""
    series: Series = defaultdict(lambda: defaultdict(list))
    for label, report in reports.items():
        if rows := report["evaluation"]["losses"]:
            for row in rows:
                series[corpus_name(row, rows)][label].append(Point(row["rung"], row["sparsity"], row["loss"]))
        elif report["distillations"]:
            run = report["distillations"][-1]
            after = [Point(rung["rung"], rung["sparsity"], rung["after"]) for rung in run["rungs"]]
            series["the distillation's validation data"][label] = [Point(None, 0, run["teacher_loss"]), *after]
        elif known := [
            Point(rung["rung"], rung["sparsity"], loss)
            for rung in report["rungs"]
            if (loss := rung["calibration_loss"]) is not None
        ]:
            start = report["runs"][0]["start"]
            sparsity = round(start["masked"] / report["model"]["target_weights"], 3)
            series["calibration data"][label] = [Point(sparsity or None, sparsity, start["calibration_loss"]), *known]
    return _lines(series, "loss in nats (lower is better)", list(reports))


def size_plot(reports: Reports) -> "Figure | None":
    """For quantized families, whose sizes do not follow from their sparsities. With no corpus, the held-out KL."""
    if not any(map(is_quantized, reports.values())):
        return None
    are_scored = all(any(not is_dense(row) for row in each["evaluation"]["losses"]) for each in reports.values())
    figure = _figure(6, 3.6)
    axes = figure.subplots()
    for number, (label, report) in enumerate(reports.items()):
        rows = report["evaluation"]["losses"] if are_scored else []
        corpus = next((corpus_name(row, rows) for row in rows if not is_dense(row)), "")
        rows = [row for row in rows if corpus_name(row, rows) == corpus]
        losses = {row["rung"]: row["loss"] for row in rows if not is_dense(row)}
        points = []
        for rung in report["rungs"]:
            value = losses.get(rung["rung"]) if are_scored else mean_kl(rung)
            if value is not None and "bytes" in rung:
                points.append((rung["bytes"] / 1e6, value))
                axes.annotate(show_rung(rung["rung"]), points[-1], **_BESIDE_A_POINT)
        name = printable(", ".join(filter(None, [label if len(reports) > 1 else "rungs", corpus])))
        axes.plot(*numpy.array(sorted(points)).reshape(-1, 2).T, "o-", color=f"C{number}", label=name)
        for row in filter(is_dense, rows):
            axes.axhline(row["loss"], color="grey", linestyle=":", label=None if number else DENSE)
    quantity = "loss" if are_scored else "held-out KL"
    axes.set(xlabel="size (MB)", ylabel=f"{quantity} in nats (lower is better)", title="Loss against size")
    axes.legend(frameon=False)
    return figure


def accuracy_plot(reports: Reports) -> "Figure | None":
    series: Series = defaultdict(lambda: defaultdict(list))
    for label, report in reports.items():
        rows = list(filter(is_accuracy, report["evaluation"]["tasks"]))
        for row in sorted(rows, key=lambda row: row["task"] != MEAN_TASK):
            point = Point(row["rung"], row["sparsity"], 100 * row["value"], 100 * (row["stderr"] or 0))
            series[f"{task_name(row, rows)} ({row['metric']})"][label].append(point)
    return _lines(series, "accuracy in % (± one standard error)", list(reports))


def allocation_plot(reports: Reports) -> "Figure | None":
    """A row of maps for each family: blocks along, projections down."""
    shown = {label: report["rungs"][-_MAX_MAPS:] for label, report in reports.items()}
    places = {label: {name: _place(name) for name in rungs[0]["matrices"]} for label, rungs in shown.items()}
    kinds = {label: list(dict.fromkeys(kind for _, kind in own.values())) for label, own in places.items()}
    columns, heights = max(map(len, shown.values())), [min(1.2 + 0.25 * len(own), 12) for own in kinds.values()]
    figure = _figure(2.8 + 2.4 * columns, sum(heights) + 0.2)
    grid = figure.subplots(len(shown), columns, squeeze=False, sharey="row", height_ratios=heights)
    for row, (label, rungs) in zip(grid, shown.items(), strict=True):
        blocks = sorted({block for block, _ in places[label].values()})
        for axes, rung in zip(row, rungs, strict=False):
            shares = {places[label].get(name): 100 * share for name, share in rung["matrices"].items()}
            cells = [[shares.get((block, kind), float("nan")) for block in blocks] for kind in kinds[label]]
            image = axes.imshow(cells, vmin=0, vmax=100, cmap="viridis", aspect="auto")
            ticks = range(0, len(blocks), math.ceil(len(blocks) / 6))
            axes.set_xticks(ticks, [str(blocks[tick]) for tick in ticks])
            axes.set_yticks(range(len(kinds[label])), map(printable, kinds[label]))
            prefix = f"{printable(label)}: " if len(reports) > 1 else "rung "
            axes.set(title=prefix + show_rung(rung["rung"]), xlabel="block")
        for axes in row[len(rungs) :]:
            axes.set_axis_off()
    figure.colorbar(image, ax=grid, label="sparsity (%)")
    return figure


def distillation_plot(reports: Reports) -> "Figure | None":
    runs = {label: report["distillations"][-1] for label, report in reports.items() if report["distillations"]}
    if not runs:
        return None
    figure = _figure(9, 3.4)
    losses, shares = figure.subplots(1, 2)
    sparsities = {rung["rung"]: rung["sparsity"] for run in runs.values() for rung in run["rungs"]}
    names = sorted(sparsities, key=sparsities.__getitem__)
    for number, (label, run) in enumerate(runs.items()):
        colour, rungs, width = f"C{list(reports).index(label)}", run["rungs"], 0.8 / len(runs)
        prefix = f"{printable(label)}, " if len(runs) > 1 else ""
        percents = [100 * rung["sparsity"] for rung in rungs]
        before, after = [rung["before"] for rung in rungs], [rung["after"] for rung in rungs]
        losses.plot(percents, before, "o--", color=colour, label=f"{prefix}before", mfc="white")
        losses.plot(percents, after, "o-", color=colour, label=f"{prefix}after")
        losses.axhline(run["teacher_loss"], color="grey", linestyle=":", label=None if number else teacher_name(run))
        found = {rung["rung"]: share for rung in rungs if (share := recovered_share(run, rung)) is not None}
        places = [names.index(name) + (number + 0.5) * width - 0.4 for name in found]
        shares.bar_label(shares.bar(places, [100 * s for s in found.values()], width, color=colour), fmt="%.0f")
    losses.set(xlabel="sparsity (%)", ylabel="loss in nats (lower is better)", title="Before and after distillation")
    losses.legend(frameon=False)
    shares.set_xticks(range(len(names)), map(show_rung, names))
    shares.set(xlabel="rung", ylabel="share of the gap recovered (%)", title="Recovered by distillation")
    return figure


PLOTS: dict[str, Callable[[Reports], "Figure | None"]] = {
    "loss": loss_plot,
    "size": size_plot,
    "accuracy": accuracy_plot,
    "allocation": allocation_plot,
    "distillation": distillation_plot,
}


def _lines(series: Series, quantity: str, labels: list[str]) -> "Figure | None":
    titles = list(series)[: 3 * _COLUMNS]
    if not titles:
        return None
    columns, rows = min(len(titles), _COLUMNS), math.ceil(len(titles) / _COLUMNS)
    figure = _figure(max(5, 0.4 + 3 * columns), 0.9 + 2.5 * rows)
    grid = list(figure.subplots(rows, columns, squeeze=False).flat)
    legend = {}
    for axes, title in zip(grid, titles, strict=False):
        for label, points in series[title].items():
            colour = f"C{labels.index(label)}"
            points = sorted(points, key=lambda point: point.sparsity)
            sparsities, values, errors = numpy.array([point[1:] for point in points]).T
            (line,) = axes.plot(100 * sparsities, values, "o-", color=colour)
            legend[printable(label) if len(labels) > 1 else "rungs"] = line
            axes.fill_between(100 * sparsities, values - errors, values + errors, color=colour, alpha=0.2, linewidth=0)
            for point in points:
                if point.rung is None:
                    legend[DENSE] = axes.axhline(point.value, color="grey", linestyle=":")
                elif isinstance(point.rung, str):  # the axis does not show this name
                    axes.annotate(point.rung, (100 * point.sparsity, point.value), **_BESIDE_A_POINT)
        axes.set(title=printable(title), xlabel="sparsity (%)")
    for axes in grid[len(titles) :]:
        axes.set_axis_off()
    figure.supylabel(quantity, fontsize="medium")
    names = sorted(legend, key=lambda name: name == DENSE)
    figure.legend([legend[name] for name in names], names, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _place(name: str) -> tuple[int, str]:
    """A matrix's block, and its name inside it."""
    found = re.search(r"\.(\d{1,6})\.(.*)", name)
    return (int(found[1]), found[2].removesuffix(".weight")) if found else (0, name)
