"""`evaluate_ladder`: every rung, and the dense model, on corpora and tasks."""

import copy
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.attachment import attached
from hf_ladder.config import ReadAs
from hf_ladder.data.given import check_vocabulary
from hf_ladder.data.names import DataSource
from hf_ladder.data.self_written.writer import CannotWrite
from hf_ladder.display.tables import rung_name
from hf_ladder.display.terminal import evaluation_tables
from hf_ladder.errors import LadderError, require_at_least
from hf_ladder.evaluation.corpora import Corpus, Cutting, paper_corpora, read_corpora
from hf_ladder.evaluation.generation import generation_scores
from hf_ladder.evaluation.scoring import DensePredictions, corpus_scores, scoring_mode
from hf_ladder.evaluation.tasks import Folder, Tasks
from hf_ladder.family.entries import DENSE_ROW, EvaluationEntry, GenerationRow, LossRow, Report, ScoreRow, TaskRow
from hf_ladder.family.report import no_evaluation, with_evaluation, with_held_out_kl
from hf_ladder.family.worth import is_from_dense
from hf_ladder.loading.checkpoints import LoadOptions, load_model
from hf_ladder.loading.dense import DenseModel, dense_counterpart
from hf_ladder.models.architecture import context_length
from hf_ladder.models.checks import check_model
from hf_ladder.models.tokenizers import tokenizer_of
from hf_ladder.models.zeros import Zeros
from hf_ladder.rung_names import RungName, either, find_rungs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """One row for each rung and corpus, and for each rung, task and metric. The dense model's `rung` is None."""

    losses: list[LossRow] = field(default_factory=list)
    tasks: list[TaskRow] = field(default_factory=list)
    generations: list[GenerationRow] = field(default_factory=list)

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """The rows by their kind, with `generations` only if there are any."""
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
    cutting = Cutting(seq_len, max_windows, text_column, read_as, paper_windows)
    names = [tasks] if isinstance(tasks, str) else list(tasks)
    loaded = Tasks(names, limit, include_path, task_data) if names else None
    if isinstance(model, str | os.PathLike):
        model = load_model(model, LoadOptions(trust_remote_code=trust_remote_code))
    check_model(model)
    tokenizer = tokenizer_of(model, trust_remote_code) if tokenizer is None else tokenizer
    evaluator = Evaluator(model, tokenizer, either(rungs, sparsities), data, cutting, loaded, generate, batch_size)
    results = evaluator.run(dense_model, trust_remote_code)
    if hasattr(model, "ladder"):
        attached(model).record(evaluator.added_to(model.ladder.report))
    return results


class Evaluator:
    """One evaluation. Making it reads and checks all the data, so that a mistake shows before any model runs."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        rungs: Sequence[RungName] | None,
        data: object,
        cutting: Cutting,
        tasks: Tasks | None,
        generate: bool,
        batch_size: int | None,
    ) -> None:
        require_at_least(1, batch_size, "batch_size")
        self._model, self._tokenizer = model, tokenizer
        self._tasks, self._generates, self._batch_size = tasks, generate, batch_size
        #: Empty for a plain checkpoint.
        self.rungs: list[RungName] = []
        if hasattr(model, "ladder"):
            attached(model).require_unchanged()
            self.rungs = find_rungs(rungs, attached(model).family.rungs)
        elif rungs is not None:
            raise LadderError("The model is not a family, so it has no rungs to choose from.")
        if generate and tokenizer is None:
            raise LadderError("generate needs a tokenizer, and this model has none: pass tokenizer=.")
        cutting = replace(cutting, tokenizer=tokenizer, context=context_length(model.config))
        if data is not None:
            self.corpora = read_corpora(data, cutting)
        else:
            self.corpora = paper_corpora(cutting) if generate or not tasks else []
        for corpus in self.corpora:
            _check_corpus(corpus, model, generate)
        self._scored = [corpus for corpus in self.corpora if len(corpus.sequences)]
        self._results = no_evaluation()
        self._dense: DensePredictions | None = None
        #: The held-out KL of the rungs that had none.
        self._worth: dict[RungName, dict[str, float]] = {}

    def run(self, dense_model: DenseModel, trust_remote_code: bool) -> Evaluation:
        """Score the dense model, if there is one, and then each rung."""
        model = self._model
        with dense_counterpart(model, dense_model, trust_remote_code) as dense:
            if dense is not None:
                self._score_dense(dense)
        del dense  # its memory is needed no longer
        if not self.rungs:
            zeros = Zeros.in_model(model)
            sparsity = 0.0 if zeros.is_dense else round(zeros.share, 3)
            self._score(ScoreRow(rung=sparsity, sparsity=sparsity) if sparsity else DENSE_ROW)
            return Evaluation(**self._results)
        with model.ladder.visiting(self.rungs[0]):
            for rung in self.rungs:
                model.ladder.select(rung)
                self._score(ScoreRow(rung=rung, sparsity=model.ladder.sparsity))
        return Evaluation(**self._results)

    def added_to(self, report: Report) -> Report:
        """The report with these results, without any folder's name or any of the user's text."""
        results = copy.deepcopy(self._results)
        public_names = {corpus.name: corpus.public_name or corpus.name for corpus in self.corpora}
        for row in (*results["losses"], *results["generations"]):
            row["data"] = public_names[row["data"]]
        for generation in results["generations"]:
            del generation["samples"]
        return with_held_out_kl(with_evaluation(report, results), self._worth, "dense")

    def _score_dense(self, dense: PreTrainedModel) -> None:
        """Score the dense model, and keep its predictions to compare the rungs with."""
        batch_size = self._batch_size
        with scoring_mode(dense):
            self._dense = DensePredictions(dense, self._model)
            hidden = self._dense.hidden
            rows = [corpus_scores(dense, DENSE_ROW, each, batch_size, keep=hidden[each.name]) for each in self._scored]
            self._add(dense, DENSE_ROW, [{**row, "kl": 0.0, "worst_kl": 0.0, "same_top_token": 1.0} for row in rows])
            if unscored := self._rungs_without_worth():
                with suppress(CannotWrite):
                    self._dense.write_held_out(dense, self._tokenizer)
                    self._worth = {rung: {} for rung in unscored}

    def _rungs_without_worth(self) -> list[RungName]:
        """The rungs with no held-out KL from the dense model: older ones, and those that were fine-tuned."""
        entries = self._model.ladder.report["rungs"] if self.rungs else []
        known = [entry["rung"] for entry in entries if entry.get("held_out_kl") and is_from_dense(entry)]
        return [rung for rung in self.rungs if rung not in known]

    def _score(self, scored: ScoreRow) -> None:
        logger.info("Scoring %s.", rung_name(scored))
        model, batch_size = self._model, self._batch_size
        with scoring_mode(model):
            if self._dense and scored["rung"] in self._worth:
                self._worth[scored["rung"]] = self._dense.held_out_kl(model)
            losses = [corpus_scores(model, scored, corpus, batch_size, self._dense) for corpus in self._scored]
            self._add(model, scored, losses)

    def _add(self, model: PreTrainedModel, scored: ScoreRow, losses: list[LossRow]) -> None:
        """Add the `losses` to the results, and run the generations and tasks that were asked for."""
        tokenizer, batch_size = self._tokenizer, self._batch_size
        corpora = self.corpora if self._generates else []
        generations = [generation_scores(model, scored, tokenizer, corpus, batch_size) for corpus in corpora]
        tasks = self._tasks.run(model, scored, tokenizer, batch_size) if self._tasks else []
        self._results["losses"] += losses
        self._results["generations"] += generations
        self._results["tasks"] += tasks


def _check_corpus(corpus: Corpus, model: PreTrainedModel, generates: bool) -> None:
    check_vocabulary(model, corpus.sequences.ids)
    context, length = context_length(model.config), corpus.sequences.ids.shape[1]
    if context and max([length, *(len(prompt) + 1 for prompt in corpus.prompts)]) > context:
        raise LadderError(f"Windows of {length} tokens exceed the model's context of {context}.")
    if not len(corpus.sequences) and not generates:
        raise LadderError(f"{corpus.name} has prompts but no answers to score. To have them answered, use --generate.")
    if generates and not corpus.prompts:
        raise LadderError(f"{corpus.name} has no prompt that is shorter than seq_len.")
