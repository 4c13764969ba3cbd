"""One evaluation: what it is to score, and the scores as they come in."""

import copy
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.attachment import attached
from hf_ladder.config import ReadAs, field_parts
from hf_ladder.data.given import check_vocabulary
from hf_ladder.data.self_written.writer import CannotWrite
from hf_ladder.display.tables import rung_name
from hf_ladder.errors import LadderError
from hf_ladder.evaluation.corpora import PAPER_WINDOW, Corpus, Cutting
from hf_ladder.evaluation.dense import DenseModel, dense_counterpart, measured_sparsity
from hf_ladder.evaluation.generation import generation_scores
from hf_ladder.evaluation.scoring import (
    DensePredictions,
    corpus_scores,
    dense_head,
    held_out_divergences,
    held_out_predictions,
    scoring_mode,
)
from hf_ladder.evaluation.sources import paper_corpora, read_corpora
from hf_ladder.evaluation.tasks import Folder, Tasks
from hf_ladder.family.entries import DENSE_ROW, EvaluationEntry, LossRow, Report, ScoreRow
from hf_ladder.family.report import no_evaluation, with_evaluation, with_held_out_kl
from hf_ladder.family.worth import is_from_dense
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.models.architecture import context_length
from hf_ladder.rung_names import RungName, find_rungs

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `evaluate_ladder`, which describes them."""

    data: object
    tasks: Sequence[str]
    generate: bool
    rungs: Sequence[RungName] | None
    seq_len: int | None
    max_windows: int | None
    paper_windows: bool
    text_column: str | None
    read_as: ReadAs
    limit: float | None
    include_path: Folder
    task_data: Folder
    batch_size: int | None

    def __post_init__(self) -> None:
        for name, least in (("seq_len", 2), ("max_windows", 1), ("batch_size", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise LadderError(f"{name} must be at least {least}, got {value}.")


class Evaluator:
    """Making one reads and checks all the data and tasks, so that a mistake shows before any model runs."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, request: Request) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._request = request
        #: Empty for a plain checkpoint.
        self.rungs: list[RungName] = []
        if hasattr(model, "ladder"):
            attached(model).require_unchanged()
            self.rungs = find_rungs(request.rungs, attached(model).family.rungs)
        elif request.rungs is not None:
            raise LadderError("The model is not a family, so it has no rungs to choose from.")
        if request.generate and tokenizer is None:
            raise LadderError("generate needs a tokenizer, and this model has none: pass tokenizer=.")
        self.corpora = self._read_corpora()
        self._tasks = None
        if request.tasks:
            self._tasks = Tasks(request.tasks, request.limit, request.include_path, request.task_data)
        self._scored = [corpus for corpus in self.corpora if len(corpus.rows)]
        self._results = no_evaluation()
        self._dense: DensePredictions | None = None
        self._held_out: HeldOut | None = None
        #: The held-out KL of the rungs that had none.
        self._worth: dict[RungName, dict[str, float]] = {}

    def run(self, dense_model: DenseModel, trust_remote_code: bool) -> EvaluationEntry:
        model = self._model
        with dense_counterpart(model, dense_model, trust_remote_code) as dense:
            if dense is not None:
                self._score_dense(dense)
        del dense  # its memory is needed no longer
        if not self.rungs:
            sparsity = measured_sparsity(model)
            self._score(ScoreRow(rung=sparsity, sparsity=sparsity) if sparsity else DENSE_ROW)
            return self._results
        with model.ladder.visiting(self.rungs[0]):
            for rung in self.rungs:
                if rung != model.ladder.rung:
                    model.ladder.select(rung)
                self._score(ScoreRow(rung=rung, sparsity=model.ladder.sparsity))
        return self._results

    def added_to(self, report: Report) -> Report:
        """A report names no folder, and holds none of the user's text."""
        results = copy.deepcopy(self._results)
        public_names = {corpus.name: corpus.public_name for corpus in self.corpora}
        for row in (*results["losses"], *results["generations"]):
            row["data"] = public_names[row["data"]]
        for generation in results["generations"]:
            del generation["samples"]
        return with_held_out_kl(with_evaluation(report, results), self._worth, "dense")

    def _read_corpora(self) -> list[Corpus]:
        request, context = self._request, context_length(self._model.config)
        length = request.seq_len or min(PAPER_WINDOW, context or PAPER_WINDOW)
        fields = request.text_column, field_parts(request.read_as)
        cutting = Cutting(self._tokenizer, length, request.max_windows, *fields, request.paper_windows)
        if request.data is not None:
            corpora = read_corpora(request.data, cutting)
        elif request.generate or not request.tasks:
            corpora = paper_corpora(cutting)
        else:
            corpora = []
        for corpus in corpora:
            _check_corpus(corpus, self._model, request.generate)
        return corpora

    def _score_dense(self, dense: PreTrainedModel) -> None:
        """Keep its predictions, to compare the model with."""
        hidden: dict[str, list[Tensor]] = {corpus.name: [] for corpus in self._scored}
        batch_size = self._request.batch_size
        with scoring_mode(dense):
            rows = [corpus_scores(dense, DENSE_ROW, each, batch_size, keep=hidden[each.name]) for each in self._scored]
            self._dense = DensePredictions(dense_head(dense, self._model), hidden)
            self._add(dense, DENSE_ROW, [{**row, "kl": 0.0, "worst_kl": 0.0, "same_top_token": 1.0} for row in rows])
            if unscored := self._rungs_without_worth():
                with suppress(CannotWrite):
                    self._held_out = held_out_predictions(dense, self._tokenizer)
                    self._worth = {rung: {} for rung in unscored}

    def _rungs_without_worth(self) -> list[RungName]:
        """Those with no held-out KL from the dense model: older ones, and those that were fine-tuned."""
        entries = self._model.ladder.report["rungs"] if self.rungs else []
        known = [entry["rung"] for entry in entries if entry.get("held_out_kl") and is_from_dense(entry)]
        return [rung for rung in self.rungs if rung not in known]

    def _score(self, scored: ScoreRow) -> None:
        logger.info("Scoring %s.", rung_name(scored))
        model, batch_size = self._model, self._request.batch_size
        with scoring_mode(model):
            if self._held_out and self._dense and scored["rung"] in self._worth:
                self._worth[scored["rung"]] = held_out_divergences(model, self._held_out, self._dense)
            losses = [corpus_scores(model, scored, corpus, batch_size, self._dense) for corpus in self._scored]
            self._add(model, scored, losses)

    def _add(self, model: PreTrainedModel, scored: ScoreRow, losses: list[LossRow]) -> None:
        """The `losses`, and what else was asked for."""
        tokenizer, batch_size = self._tokenizer, self._request.batch_size
        corpora = self.corpora if self._request.generate else []
        generations = [generation_scores(model, scored, tokenizer, corpus, batch_size) for corpus in corpora]
        tasks = self._tasks.run(model, scored, tokenizer, batch_size) if self._tasks else []
        self._results["losses"] += losses
        self._results["generations"] += generations
        self._results["tasks"] += tasks


def _check_corpus(corpus: Corpus, model: PreTrainedModel, generates: bool) -> None:
    check_vocabulary(model, corpus.rows.ids)
    context, length = context_length(model.config), corpus.rows.ids.shape[1]
    if context and max([length, *(len(prompt) + 1 for prompt in corpus.prompts)]) > context:
        raise LadderError(f"Windows of {length} tokens exceed the model's context of {context}.")
    if not len(corpus.rows) and not generates:
        raise LadderError(f"{corpus.name} has prompts but no answers to score. To have them answered, use --generate.")
    if generates and not corpus.prompts:
        raise LadderError(f"{corpus.name} has no prompt that is shorter than seq_len.")
