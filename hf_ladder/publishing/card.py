"""The model card of a family, or of one exported rung."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from hf_ladder.attachment import Attachment
from hf_ladder.data.chat_format import find_chat_format
from hf_ladder.display import tables
from hf_ladder.display.plots import PLOTS, write_plots
from hf_ladder.display.terminal import method, verdict_sentences
from hf_ladder.family import worth
from hf_ladder.family.entries import EvaluationEntry, Report, ScoreRow, is_dense, is_quantized
from hf_ladder.models.origin import LICENCE_KEYS, read_licence
from hf_ladder.publishing.card_file import MARK, place_card, with_digest
from hf_ladder.rung_names import RungName, is_size, show_rung
from hf_ladder.sparsity import parse_pattern, percent
from hf_ladder.utils.sizes import show_bytes

_TEMPLATE = Path(__file__).with_name("card.md.jinja")
PLOT_FOLDER = "ladder-plots"
PLOT_FILES = tuple(f"{PLOT_FOLDER}/{name}.png" for name in PLOTS)
_REPO_ID = re.compile(r"[\w.-]{1,96}(/[\w.-]{1,96})?", re.ASCII)


@dataclass(frozen=True)
class Address:
    """Where a reader of the card will find the model."""

    name: str
    revision: str | None = None
    #: By branch, the rung that it holds as a plain checkpoint.
    branches: Mapping[str, RungName] = field(default_factory=dict)
    on_hub: bool = False


@dataclass(frozen=True)
class Storage:
    shared_values: bool
    needed_bytes: dict[RungName, int]


def write_card(
    folder: Path,
    report: Report,
    address: Address,
    attachment: Attachment,
    storage: Storage | None,
    old_card: bytes | None,
) -> None:
    """Write a family's card and plots or, with no `storage`, the card of an export of the report's one rung."""
    model, tokenizer = attachment.model, attachment.tokenizer
    origin, evaluation = report["model"]["origin"], report["evaluation"]
    base_model = origin["name"] if origin["on_hub"] and _REPO_ID.fullmatch(origin["name"]) else None
    licence = _licence(origin["licence"] or read_licence(base_model or "", on_hub=True), base_model)
    title = address.name.rpartition("/")[2]
    is_patterned = all(parse_pattern(rung["rung"]) for rung in report["rungs"] if rung["sparsity"])
    structure = "semi-structured" if is_patterned and report["rungs"][-1]["sparsity"] else "unstructured"
    tags = ["hf-ladder", "pruning", "sparse", f"{structure}-sparsity"]
    if report["distillations"]:
        tags.append("distillation")
    if is_quantized(report):
        tags.append("quantization")
    data = ModelCardData(
        base_model=base_model,
        library_name="hf-ladder" if storage else "transformers",
        pipeline_tag="text-generation",
        tags=tags,
        model_name=tables.printable(title),
        eval_results=_results(evaluation) or None,
        **licence,
    )
    draws = storage is not None and find_spec("matplotlib") is not None
    plots = write_plots({title: report}, folder / PLOT_FOLDER) if draws else []
    options = {"revision": address.revision, "trust_remote_code": True if model._auto_class else None}
    runs = report["distillations"]
    card = ModelCard.from_template(
        data,
        template_path=str(_TEMPLATE),
        mark=MARK,
        title=title,
        report=report,
        base_model=base_model,
        licence=licence,
        address=address,
        storage=storage,
        is_quantized=is_quantized(report),
        structure=structure,
        has_tokenizer=tokenizer is not None,
        is_chat_model=tokenizer is not None and find_chat_format(model, tokenizer) is not None,
        recommended=worth.recommended(report),
        worth=worth,
        verdicts=verdict_sentences(report),
        location=_literal(address.name),
        options="".join(f", {key}={_literal(value)}" for key, value in options.items() if value),
        plots={path.stem: f"{PLOT_FOLDER}/{path.name}" for path in plots},
        rung_table=_markdown(tables.rungs(report, (storage and storage.needed_bytes) or None)),
        loss_table=evaluation["losses"] and _markdown(tables.losses(evaluation["losses"])),
        divergence_table=tables.compared(evaluation["losses"]) and _markdown(tables.divergences(evaluation["losses"])),
        generation_table=evaluation["generations"] and _markdown(tables.generations(evaluation["generations"])),
        task_table=evaluation["tasks"] and _markdown(tables.tasks(evaluation["tasks"])),
        task_limits=sorted({row["limit"] for row in evaluation["tasks"] if row["limit"]}),
        distillation_table=runs and not is_quantized(report) and _markdown(tables.distillation(runs[-1])),
        speed_table=report["speed"] and storage and _markdown(tables.speed(report["speed"])),
        text=_text,
        literal=_literal,
        method=method,
        percent=percent,
        show=show_rung,
        size=show_bytes,
    )
    for name, content in place_card(with_digest(str(card)), old_card).items():
        (folder / name).write_bytes(content)


def _licence(stated: Mapping[str, object], base_model: str | None) -> dict[str, Any]:
    licence = {key: stated[key] for key in LICENCE_KEYS if isinstance(stated.get(key), str | list)}
    if "license_link" in licence and not str(licence["license_link"]).startswith("https://"):
        # It names a file of the base model's repo.
        link = licence.pop("license_link")
        if base_model:
            licence["license_link"] = f"https://huggingface.co/{base_model}/blob/main/{link}"
    return licence


def _results(evaluation: EvaluationEntry) -> list[EvalResult]:
    losses, tasks = evaluation["losses"], evaluation["tasks"]
    scores: list[tuple[ScoreRow, str, str, float]] = []
    for row in losses:
        scores.append((row, tables.corpus_name(row, losses), "loss", row["loss"]))
        scores.append((row, tables.corpus_name(row, losses), "perplexity", row["perplexity"]))
    scores += [(row, tables.task_name(row, tasks), row["metric"], row["value"]) for row in tasks]
    return [
        EvalResult(
            task_type="text-generation",
            dataset_type=re.sub(r"[^\w./-]", "_", name, flags=re.ASCII),
            dataset_name=re.sub(r"[^\w./-]", "_", name, flags=re.ASCII),
            metric_type=metric,
            metric_name=f"{metric} at {_where(row)}",
            metric_value=round(value, 4),
        )
        for row, name, metric, value in scores
        if not is_dense(row)
    ]


def _where(row: ScoreRow) -> str:
    """The rung, in the name of a metric."""
    name = row["rung"]
    return str(name) if name and is_size(name) else f"{percent(row['sparsity'])} sparsity"


def _text(value: object) -> str:
    """Escape a value, so that it is shown as it is and never read as Markdown, HTML or a link."""
    special = r"[\\`*\[\]<>|&#~$!@]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|:(?=/)|(?<=www)\."
    return re.sub(special, lambda found: f"&#{ord(found[0])};", tables.printable(str(value)))


def _literal(value: str | float) -> str:
    """A value as Python source that cannot end the code block."""
    if not isinstance(value, str):
        return str(value)
    return json.dumps(tables.printable(value), ensure_ascii=False).replace("`", r"\x60")


def _markdown(table: tables.Table) -> str:
    header, *rows = ([_text(cell) for cell in row] for row in table)
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
