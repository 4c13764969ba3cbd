"""From the measured rows to JSON, tables and a plot."""

import json
from itertools import groupby
from pathlib import Path

from ..jobs import SMOLLM2
from ..protocol import DOMAINS
from ..results import markdown_table
from .trial import Row

NAMES = {
    "ladder": "hf_ladder",
    "unpruned": "hf_ladder, unpruned",
    "ggml": "llama.cpp",
    "gptq": "GPTQ",
    "dense": "dense",
}


def write_report(folder: Path, output: Path) -> str:
    rows = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    rows.sort(key=lambda row: (row["model"], -round(row["bits"], 1), list(NAMES).index(row["method"])))
    (output / "sizes.json").write_text(json.dumps(rows, indent=1) + "\n")
    text = "# Loss against size\n"
    for model, of_model in groupby(rows, key=lambda row: row["model"]):
        dense, *others = of_model
        tables = [_loss_table(others, dense), _kind_table(others)]
        text += f"\n## {model}\n\nDense loss: {dense['losses']['mean']:.3f}\n"
        text += "".join(f"\n{table}\n" for table in tables if table)
        if model == SMOLLM2:
            _plot(others, dense, output / "sizes.png")
    (output / "sizes.md").write_text(text)
    return text


def _label(row: Row) -> str:
    return f"{NAMES[row['method']]}, {row['setting']}"


def _loss_table(rows: list[Row], dense: Row) -> str:
    lines = [["method", "bits a weight", "loss", "rise", "rung", "MB", "from the ends", "CPU s", "peak MB"]]
    for row in rows:
        loss, ours = row["losses"]["mean"], ["", "", ""]
        if "sparsity" in row:
            from_ends = loss - row["losses_with_dense_ends"]["mean"]
            ours = [f"{row['sparsity']:.0%}", f"{row['bytes'] / 1e6:.1f}", f"{from_ends:.3f}"]
        seconds = f"{row['cpu_seconds']:.0f}" + (f" for {row['rungs']}" if row.get("rungs", 1) > 1 else "")
        losses = [f"{loss:.3f}", f"{loss - dense['losses']['mean']:.3f}"]
        lines.append([_label(row), f"{row['bits']:.2f}", *losses, *ours, seconds, f"{row['peak_mb']:.0f}"])
    return markdown_table(lines)


def _kind_table(rows: list[Row]) -> str:
    lines = [
        [_label(row), *(f"{value:.2f}" for value in row["kinds"].values()), f"{row['worst_position']:.0f}"]
        for row in rows
        if "kinds" in row
    ]
    return markdown_table([["KL by kind of text", "c4", *DOMAINS, "worst position"], *lines]) if lines else ""


def _plot(rows: list[Row], dense: Row, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["bits"] < 8]  # 8 bits is as good as dense, and would squeeze the rest
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, name in NAMES.items():
        if points := [(row["bits"], row["losses"]["mean"]) for row in rows if row["method"] == method]:
            style = {"linewidth": 2.5, "marker": "o"} if method == "ladder" else {"marker": ".", "linestyle": "--"}
            axes.plot(*zip(*points, strict=True), label=name, **style)
    axes.axhline(dense["losses"]["mean"], color="grey", linestyle=":", label="dense")
    axes.set(xlabel="bits a weight", ylabel="mean loss (nats; lower is better)", title=dense["model"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
