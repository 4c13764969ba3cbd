"""A family's report as text for a terminal."""

from hf_ladder.display import tables
from hf_ladder.display.tables import align, printable
from hf_ladder.family import worth
from hf_ladder.family.entries import (
    DistillationEntry,
    EvaluationEntry,
    GenerationRow,
    Report,
    RunEntry,
    RungEntry,
    SpeedRow,
    default_rung,
)
from hf_ladder.rung_names import RungName, show_rung, show_rungs
from hf_ladder.utils.sizes import show_bytes

#: How much of a sample's prompt and answer is shown.
_SHOWN_CHARACTERS = 160


def rung_table(report: Report, needed_bytes: dict[RungName, int] | None = None) -> str:
    lines = [align(tables.rungs(report, needed_bytes)), "", *verdict_sentences(report)]
    if len({run["calibration"]["sha256"] for run in report["runs"]}) > 1:
        lines.append("Rungs from different runs were calibrated on different rows.")
    # A distillation's losses are of the rungs before they were quantized.
    distillations = [] if "quantization" in report else report["distillations"][-1:]
    return "\n\n".join(["\n".join(lines), *map(distillation_table, distillations)])


def verdict_sentences(report: Report) -> list[str]:
    """What the table's figures come to. They hold none of a user's text."""

    def names(rungs: list[RungEntry]) -> str:
        return show_rungs(rung["rung"] for rung in rungs)

    rungs, sentences = report["rungs"], []
    for verdict, meaning in worth.MEANINGS.items():
        if judged := [rung for rung in rungs if worth.verdict(rung) == verdict]:
            label = "Close to the dense model" if verdict == worth.CLOSE else verdict.capitalize()
            sentences.append(f"{label}: {names(judged)}. Such a rung {meaning}.")
    scored = [rung for rung in rungs if worth.mean_kl(rung) is not None]
    if others := [rung for rung in scored if not worth.is_from_dense(rung)]:
        sentences.append(
            f"The KL of {names(others)} is from a pruned input or another teacher, and not from the dense model, "
            "so the damage may be greater."
        )
    if unscored := [rung for rung in rungs if rung not in scored]:
        sentences.append(f"No held-out KL is known for {names(unscored)}. hf-ladder eval --save measures it.")
    return sentences


def distillation_table(run: DistillationEntry) -> str:
    rows = "held-out rows" if run["held_out"] else "rows that it trained on"
    return f"Distilled for {run['updates']} updates. On {rows}:\n{align(tables.distillation(run))}"


def evaluation_tables(evaluation: EvaluationEntry) -> str:
    losses, generations, tasks = evaluation["losses"], evaluation["generations"], evaluation["tasks"]
    parts = []
    if losses:
        note = ", on the answers' tokens in chats" if any(row.get("chat") for row in losses) else ""
        parts.append(f"Loss in nats (perplexity){note}:\n{align(tables.losses(losses))}")
    if tables.compared(losses):
        heading = "KL from the dense model (at the worst position), and how often the likeliest token is the same"
        parts.append(f"{heading}:\n{align(tables.divergences(losses))}")
    if generations:
        parts.append(f"Greedy answers:\n{align(tables.generations(generations))}")
        parts += _samples(generations)
    if tasks:
        parts.append(f"Zero-shot tasks, with accuracies in percent:\n{align(tables.tasks(tasks))}")
    return "\n\n".join(parts)


def _samples(generations: list[GenerationRow]) -> list[str]:
    """Each rung's answer to the first prompt of each corpus."""
    parts = []
    for name in dict.fromkeys(row["data"] for row in generations):
        if rows := [row for row in generations if row["data"] == name and row.get("samples")]:
            lines = [f"After {rows[0]['samples'][0]['prompt'][-_SHOWN_CHARACTERS:]!r}:"]
            for row in rows:
                lines.append(f"{tables.rung_name(row):>6}  {row['samples'][0]['answer'][:_SHOWN_CHARACTERS]!r}")
            parts.append("\n".join(map(printable, lines)))
    return parts


def speed_table(rows: list[SpeedRow]) -> str:
    return f"{printable(rows[0]['setup'])}:\n{align(tables.speed(rows))}" if rows else ""


def method(run: RunEntry) -> str:
    settings = run["settings"]
    allocation = f"{settings['search']} search" if settings["allocation"] == "ladder" else settings["allocation"]
    return f"{allocation} with {settings['backend']}"


def describe(report: Report, shared_values: bool, total_bytes: int, needed_bytes: dict[RungName, int]) -> str:
    model = report["model"]
    lines = [
        f"model    {model['name'] or 'unnamed'} ({model['class']}, {model['dtype']})",
        f"targets  {model['target_weights']:,} of {model['parameters']:,} weights",
        f"default  {show_rung(default_rung(report))}",
        f"values   {'shared by all rungs' if shared_values else 'one set per rung'}",
        "nesting  no violations: a family stores each rung as the weights that it adds",
    ]
    if total_bytes:
        lines.append(f"on disk  {show_bytes(total_bytes)}")
    for run in report["runs"]:
        calibration = run["calibration"]
        lines.append(
            f"run      {method(run)}, on {calibration['num_samples']} × {calibration['seq_len']} tokens from "
            f"{calibration['source']}, {run['seconds']:.0f} s on {run['device']}"
        )
    if quantization := report.get("quantization"):
        calibration = quantization["calibration"]
        lines.append(
            f"run      quantized to {quantization['bits']:g} bits, on {calibration['num_samples']} × "
            f"{calibration['seq_len']} tokens from {calibration['source']}, {quantization['seconds']:.0f} s"
        )
    parts = [
        "\n".join(map(printable, lines)),
        rung_table(report, needed_bytes),
        evaluation_tables(report["evaluation"]),
        speed_table(report["speed"]),
    ]
    return "\n\n".join(filter(None, parts))
