"""A report's figures as rows of text, for a terminal or a card. The first row is the header."""

import math
from collections.abc import Sequence
from operator import itemgetter

from hf_ladder.family import worth
from hf_ladder.family.entries import (
    DistillationEntry,
    DistilledRung,
    GenerationRow,
    LossRow,
    ModelEntry,
    Report,
    RungEntry,
    ScoreRow,
    SpeedRow,
    TaskRow,
    TextRow,
    is_dense,
)
from hf_ladder.rung_names import RungName, show_rung
from hf_ladder.utils.sizes import show_bytes

Table = list[list[str]]
#: What the unpruned model is called in every table.
DENSE = "dense"


def rung_name(row: ScoreRow | SpeedRow) -> str:
    return DENSE if row["rung"] is None else show_rung(row["rung"])


def teacher_name(run: DistillationEntry) -> str:
    return DENSE if run.get("from_dense", True) else "teacher"


def rungs(report: Report, needed_bytes: dict[RungName, int] | None = None) -> Table:
    """A column that no rung has a figure for is left out."""
    model, start = report["model"], report["runs"][0]["start"]
    is_dense = start["masked"] < model["target_weights"] / 1000
    first = RungEntry(
        rung=DENSE if is_dense else "input",
        sparsity=start["masked"] / model["target_weights"],
        masked=start["masked"],
        calibration_loss=start["calibration_loss"],
        matrices={},
        bytes=model.get("bytes", 0) if is_dense else 0,
    )
    rows = [_rung_cells(rung, model, needed_bytes or {}) for rung in report["rungs"]]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    rows.insert(0, _rung_cells(first, model, {}))
    return [columns, *([row[name] for name in columns] for row in rows)]


def _rung_cells(rung: RungEntry, model: ModelEntry, needed: dict[RungName, int]) -> dict[str, str]:
    divergence, loss, codes = worth.mean_kl(rung), rung["calibration_loss"], rung.get("codes")
    return {
        "rung": show_rung(rung["rung"]),
        "sparsity": f"{rung['sparsity']:.0%}" if isinstance(rung["rung"], str) else "",
        "size": show_bytes(rung["bytes"]) if rung.get("bytes") else "",
        "bits a weight": f"{8 * codes['target_bytes'] / model['target_weights']:.2f}" if codes else "",
        "mean width": f"{codes['bits']:.2f}" if codes else "",
        "held-out KL": "" if divergence is None else f"{divergence:.3f}",
        "worst kind of text": "" if divergence is None else "{1:.3f} ({0})".format(*worth.worst_kind(rung)),
        "verdict": worth.verdict(rung) or "",
        "masked weights": f"{rung['masked']:,}",
        "of all": f"{rung['masked'] / model['parameters']:.1%}",
        "calibration loss": "" if loss is None else f"{loss:.3f}",
        "to load": show_bytes(needed[rung["rung"]]) if rung["rung"] in needed else "",
    }


def matrices(report: Report) -> Table:
    each = report["rungs"]
    rows = [[name, *(f"{rung['matrices'].get(name, 0):.1%}" for rung in each)] for name in each[0]["matrices"]]
    return [["matrix", *(show_rung(rung["rung"]) for rung in each)], *rows]


def recovered_share(run: DistillationEntry, rung: DistilledRung) -> float | None:
    """Of the gap to the teacher. None where there is hardly a gap."""
    gap = rung["before"] - run["teacher_loss"]
    return (rung["before"] - rung["after"]) / gap if gap > 0.01 else None


def distillation(run: DistillationEntry) -> Table:
    table = [["rung", "loss before", "loss after", "gap recovered"]]
    for rung in run["rungs"]:
        share = "" if (found := recovered_share(run, rung)) is None else f"{found:.0%}"
        table.append([show_rung(rung["rung"]), f"{rung['before']:.3f}", f"{rung['after']:.3f}", share])
    return [*table, [teacher_name(run), f"{run['teacher_loss']:.3f}", "", ""]]


def losses(rows: Sequence[LossRow]) -> Table:
    return _by_rung([(row, corpus_name(row, rows), f"{row['loss']:.3f} ({row['perplexity']:,.1f})") for row in rows])


def divergences(rows: Sequence[LossRow]) -> Table:
    cells = []
    for row in compared(rows):
        cell = f"{row['kl']:.3f} ({row['worst_kl']:.1f}), {row['same_top_token']:.0%}"
        cells.append((row, corpus_name(row, rows), cell))
    return _by_rung(cells)


def compared(rows: Sequence[LossRow]) -> list[LossRow]:
    """The rows of pruned models that were scored beside the dense one."""
    return [row for row in rows if not is_dense(row) and {"kl", "worst_kl", "same_top_token"} <= row.keys()]


def generations(rows: Sequence[GenerationRow]) -> Table:
    cells = []
    for row in rows:
        name = f"{_distinct_name(row, rows)}, {row['prompts']} prompts"
        cells.append((row, name, f"{row['ended']:.0%} end, {row['looped']:.0%} loop"))
    return _by_rung(cells)


def corpus_name(row: LossRow, rows: Sequence[LossRow]) -> str:
    size_of = itemgetter("seq_len", "tokens")
    name = _distinct_name(row, [other for other in rows if size_of(other) == size_of(row)])
    if len({size_of(other) for other in rows if other["data"] == row["data"]}) == 1:
        return name
    if row.get("chat"):
        return f"{name}, {row['tokens']:,} tokens"
    return f"{name}, {row['tokens'] // max(1, row['seq_len'] - 1)} × {row['seq_len']}"


def _distinct_name(row: TextRow, rows: Sequence[TextRow]) -> str:
    """Files of one name from different folders are told apart by their tokens' digest."""
    digests = {other.get("sha256") for other in rows if other["data"] == row["data"]}
    return f"{row['data']} [{row['sha256'][:6]}]" if len(digests) > 1 and "sha256" in row else row["data"]


def task_name(row: TaskRow, rows: Sequence[TaskRow]) -> str:
    limits = {other["limit"] for other in rows if other["task"] == row["task"]}
    return row["task"] if len(limits) == 1 or row["limit"] is None else f"{row['task']}, limit {row['limit']}"


def tasks(rows: Sequence[TaskRow]) -> Table:
    def cell(row: TaskRow) -> str:
        scale, digits = (100, 1) if is_accuracy(row) else (1, 3)
        error = "" if row["stderr"] is None else f" ± {scale * row['stderr']:.{digits}f}"
        return f"{scale * row['value']:.{digits}f}{error}"

    cells = [(row, f"{task_name(row, rows)} ({row['metric']})", cell(row)) for row in rows]
    # There may be many tasks, so they go down the page and the rungs across it.
    header, *by_task = zip(*_by_rung(cells), strict=True)
    return [["task", *header[1:]], *map(list, by_task)]


def is_accuracy(row: TaskRow) -> bool:
    return row["metric"].startswith(("acc", "exact_match"))


def speed(rows: Sequence[SpeedRow]) -> Table:
    dense = next((row for row in rows if row["rung"] is None), rows[0])
    table = [["rung", "tokens a second", "against dense", "prompt seconds", "weights in memory"]]
    for row in rows:
        ratio = row["tokens_per_second"] / (dense["tokens_per_second"] or math.nan)
        rate, prompt = f"{row['tokens_per_second']:.1f}", f"{row['prompt_seconds']:.3f}"
        table.append([rung_name(row), rate, f"{ratio:.2f}×", prompt, show_bytes(row["bytes"])])
    return table


def align(table: Table) -> str:
    # A downloaded report must not send control codes to the terminal.
    table = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table)
    return "\n".join(line.rstrip() for line in lines)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _by_rung(cells: Sequence[tuple[ScoreRow, str, str]]) -> Table:
    """Each cell comes with the row that it shows, and with its column."""
    columns = list(dict.fromkeys(column for _, column, _ in cells))
    lines: dict[str, dict[str, str]] = {}
    for row, column, cell in sorted(cells, key=lambda each: (each[0]["sparsity"], not is_dense(each[0]))):
        lines.setdefault(rung_name(row), {})[column] = cell
    return [
        ["rung", *columns],
        *([name, *(line.get(column, "") for column in columns)] for name, line in lines.items()),
    ]
