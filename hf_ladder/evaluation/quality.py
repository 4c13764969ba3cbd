"""`evaluate_ladder`: every rung, and the dense model, on corpora and tasks."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.attachment import attached
from hf_ladder.config import ReadAs
from hf_ladder.data.names import DataSource
from hf_ladder.display.terminal import evaluation_tables
from hf_ladder.evaluation.dense import DenseModel
from hf_ladder.evaluation.evaluator import Evaluator, Request
from hf_ladder.evaluation.tasks import Folder
from hf_ladder.family.entries import EvaluationEntry, GenerationRow, LossRow, TaskRow
from hf_ladder.loading.checkpoints import LoadOptions, load_model
from hf_ladder.models.checks import check_model
from hf_ladder.models.tokenizers import tokenizer_of
from hf_ladder.rung_names import RungName, either


@dataclass(frozen=True)
class Evaluation:
    """One row for each rung and corpus, and for each rung, task and metric. The dense model's `rung` is None."""

    losses: list[LossRow] = field(default_factory=list)
    tasks: list[TaskRow] = field(default_factory=list)
    generations: list[GenerationRow] = field(default_factory=list)

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """With `generations` only if there are any."""
        return {kind: rows for kind, rows in asdict(self).items() if rows or kind != "generations"}

    def __str__(self) -> str:
        return evaluation_tables(EvaluationEntry(losses=self.losses, tasks=self.tasks, generations=self.generations))


def evaluate_ladder(
    model: PreTrainedModel | str | os.PathLike[str],
    data: DataSource | None = None,
    *,
    tasks: str | Sequence[str] = (),
    generate: bool = False,
    rungs: Sequence[RungName] | None = None,
    sparsities: Sequence[RungName] | None = None,
    dense_model: DenseModel = True,
    seq_len: int | None = None,
    max_windows: int | None = None,
    paper_windows: bool = False,
    text_column: str | None = None,
    read_as: ReadAs = None,
    limit: float | None = None,
    include_path: Folder = None,
    task_data: Folder = None,
    batch_size: int | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Score a family or a plain checkpoint. A family's report gains the results, so its next card shows them.

    Args:
        data: a source as for calibration, a list of files and names, or `{name: source}`. With no `tasks`
            either, the paper's "wikitext2", "ptb" and "c4".
        tasks: lm-eval's task names or YAML files, or "paper" for the paper's seven.
        generate: also have each rung go on from prompts in `data`, and count the answers that end and that loop.
        rungs: those to score; by default, all. `sparsities` means the same.
        dense_model: the model that was pruned, to compare with. True finds the family's, if it can be had.
        seq_len: tokens in a window: 2,048, or the model's context if that is shorter.
        paper_windows: give only the first window the tokenizer's start token, as the paper does.
        read_as: what some fields of the records are, such as `{"reply": "answer", "notes": "ignore"}`.
        task_data: a folder with a JSON Lines file for each of the paper's tasks, to use in place of the Hub.
    """
    request = Request(
        data=data,
        tasks=[tasks] if isinstance(tasks, str) else list(tasks),
        generate=generate,
        rungs=either(rungs, sparsities),
        seq_len=seq_len,
        max_windows=max_windows,
        paper_windows=paper_windows,
        text_column=text_column,
        read_as=read_as,
        limit=limit,
        include_path=include_path,
        task_data=task_data,
        batch_size=batch_size,
    )
    if isinstance(model, str | os.PathLike):
        model = load_model(model, LoadOptions(trust_remote_code=trust_remote_code))
    check_model(model)
    evaluator = Evaluator(model, tokenizer_of(model, trust_remote_code) if tokenizer is None else tokenizer, request)
    results = evaluator.run(dense_model, trust_remote_code)
    if hasattr(model, "ladder"):
        attached(model).record(evaluator.added_to(model.ladder.report))
    return Evaluation(**results)
