"""A family's report as text."""

import math
from collections.abc import Sequence
from typing import Any

from ..sparsity import percent


def rung_table(report: dict[str, Any]) -> str:
    parameters = report["model"]["parameters"]
    lines = [("rung", "masked weights", "of all weights", "calibration loss", "perplexity")]
    start = report["runs"][0]["start"]
    for label, rung in [("input", start), *((percent(rung["sparsity"]), rung) for rung in report["rungs"])]:
        loss = rung["calibration_loss"]
        share = f"{rung['masked'] / parameters:.1%}"
        lines.append((label, f"{rung['masked']:,}", share, f"{loss:.3f}", f"{math.exp(min(loss, 700)):.5g}"))
    table = _align(lines)
    if len({run["calibration"]["sha256"] for run in report["runs"]}) > 1:
        table += "\nRungs from different runs were measured on different calibration rows."
    return table


def describe(report: dict[str, Any], shared_values: bool, size: int | None) -> str:
    model = report["model"]
    lines = [
        f"model    {model['name'] or 'unnamed'} ({model['class']}, {model['dtype']})",
        f"targets  {model['target_weights']:,} of {model['parameters']:,} weights",
        f"values   {'shared by all rungs' if shared_values else 'one set per rung'}",
    ]
    if size is not None:
        lines.append(f"on disk  {size / 1e6:,.1f} MB")
    for run in report["runs"]:
        settings, calibration = run["settings"], run["calibration"]
        method = f"{settings['search']} search" if settings["allocation"] == "ladder" else settings["allocation"]
        lines.append(
            f"run      {method} with {settings['backend']}, on {calibration['num_samples']} × "
            f"{calibration['seq_len']} tokens from {calibration['source']}, {run['seconds']:.0f} s on {run['device']}"
        )
    return "\n".join([*lines, "", rung_table(report)])


def matrix_table(report: dict[str, Any]) -> str:
    rungs = report["rungs"]
    lines = [("matrix", *(percent(rung["sparsity"]) for rung in rungs))]
    lines += [(name, *(f"{rung['matrices'][name]:.1%}" for rung in rungs)) for name in rungs[0]["matrices"]]
    return _align(lines)


def _align(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)
