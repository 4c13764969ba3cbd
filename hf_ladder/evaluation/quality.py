"""`evaluate_ladder`: every rung, and the dense model, on corpora and tasks."""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.data.calibration import check_vocabulary, tokenizer_of
from hf_ladder.data.generated.writer import CannotWrite
from hf_ladder.data.sources import is_local
from hf_ladder.display.terminal import evaluation_tables
from hf_ladder.errors import LadderError
from hf_ladder.evaluation.corpora import PAPER_CORPORA, PAPER_WINDOW, Corpus, Cutting, read_corpus
from hf_ladder.evaluation.generation import generation_scores
from hf_ladder.evaluation.scoring import (
    DensePredictions,
    corpus_scores,
    dense_head,
    held_out_divergences,
    held_out_predictions,
    scoring_mode,
)
from hf_ladder.evaluation.tasks import Folder, Tasks
from hf_ladder.family.report import with_evaluation, with_held_out_kl
from hf_ladder.family.worth import is_from_dense
from hf_ladder.loading.dense import dense_counterpart, measured_sparsity
from hf_ladder.loading.rungs import load_model
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.models.architecture import context_length
from hf_ladder.models.checks import check_model
from hf_ladder.utils.hub_source import HUB_ERRORS

logger = logging.getLogger(__name__)

_UNREACHABLE: tuple[type[Exception], ...] = (LadderError, *HUB_ERRORS)
_HUB_ID = re.compile(r"[\w.-]+(/[\w.-]+)?", re.ASCII)
#: The dense model's own row.
_NO_DIVERGENCE = {"kl": 0.0, "worst_kl": 0.0, "same_top_token": 1.0}


@dataclass(frozen=True)
class Evaluation:
    """One row for each rung and corpus, and for each rung, task and metric. The dense model has sparsity 0."""

    losses: list[dict[str, Any]] = field(default_factory=list)
    tasks: list[dict[str, Any]] = field(default_factory=list)
    generations: list[dict[str, Any]] = field(default_factory=list)

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """With `generations` only if there are any."""
        return {kind: rows for kind, rows in asdict(self).items() if rows or kind != "generations"}

    def __str__(self) -> str:
        return evaluation_tables(asdict(self))


def evaluate_ladder(
    model: PreTrainedModel | str | os.PathLike[str],
    data: Any = None,
    *,
    tasks: str | Sequence[str] = (),
    generate: bool = False,
    sparsities: Sequence[float] | None = None,
    dense_model: PreTrainedModel | str | os.PathLike[str] | bool = True,
    seq_len: int | None = None,
    max_windows: int | None = None,
    paper_windows: bool = False,
    text_column: str | None = None,
    limit: float | None = None,
    include_path: Folder = None,
    task_data: Folder = None,
    batch_size: int | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Score a family or a plain checkpoint. A family's report gains the results, so its next card shows them.

    Args:
        data: a source as for calibration, a list of files and names, or `{name: source}`. With no `tasks`
            either, the paper's "wikitext2", "ptb" and "c4".
        tasks: lm-eval's task names or YAML files, or "paper" for the paper's seven.
        generate: also have each rung go on from prompts in `data`, and count the answers that end and that loop.
        dense_model: the model that was pruned, to compare with. True finds the family's, if it can be had.
        seq_len: tokens in a window: 2,048, or the model's context if that is shorter.
        paper_windows: give only the first window the tokenizer's start token, as the paper does.
        task_data: a folder with a JSON Lines file for each of the paper's tasks, to use in place of the Hub.
    """
    if isinstance(model, str | os.PathLike):
        model, found = load_model(os.fspath(model), trust_remote_code=trust_remote_code)
        tokenizer = found if tokenizer is None else tokenizer
    check_model(model)
    ladder = getattr(model, "ladder", None)
    if ladder is not None:
        ladder.require_unchanged()
        ladder.forget_stale_scores()
    elif sparsities is not None:
        raise LadderError("The model is not a family, so it has no rungs to choose from.")
    if tokenizer is None:
        tokenizer = tokenizer_of(model) if ladder is None else ladder.tokenizer
    for name, value, least in (("seq_len", seq_len, 2), ("max_windows", max_windows, 1), ("batch_size", batch_size, 1)):
        if value is not None and value < least:
            raise LadderError(f"{name} must be at least {least}, got {value}.")
    if generate and tokenizer is None:
        raise LadderError("generate needs a tokenizer, and this model has none: pass tokenizer=.")
    rungs = [] if ladder is None else ladder.family.chosen(sparsities)
    names = [tasks] if isinstance(tasks, str) else list(tasks)
    length = seq_len or min(PAPER_WINDOW, context_length(model.config) or PAPER_WINDOW)
    cutting = Cutting(tokenizer, length, max_windows, text_column, paper_windows)
    corpora = _paper_corpora(cutting) if data is None and (generate or not names) else _corpora(data, cutting)
    for corpus in corpora:
        _check_corpus(corpus, model, generate)
    scorer = _Scorer(
        corpora, Tasks(names, limit, include_path, task_data) if names else None, tokenizer, batch_size, generate
    )
    with dense_counterpart(model, dense_model, trust_remote_code) as dense:
        if dense is not None:
            scorer.score_dense(dense, model, is_listed=0 not in rungs)
            if ladder is not None:
                scorer.prepare_held_out(dense, [rung for rung in ladder.report["rungs"] if rung["sparsity"] in rungs])
    del dense
    if ladder is None:
        scorer.score(model, measured_sparsity(model))
        return scorer.results
    with ladder.visiting(rungs[0]):
        for rung in rungs:
            if rung != ladder.sparsity:
                ladder.select(rung)
            scorer.score(model, rung)
    ladder.report = with_held_out_kl(with_evaluation(ladder.report, scorer.public_rows()), scorer.worth, "dense")
    return scorer.results


class _Scorer:
    def __init__(
        self, corpora: list[Corpus], tasks: Tasks | None, tokenizer: Any, batch_size: int | None, generates: bool
    ) -> None:
        self.results = Evaluation()
        self._corpora, self._tasks, self._tokenizer, self._batch_size = corpora, tasks, tokenizer, batch_size
        self._scored = [corpus for corpus in corpora if len(corpus.rows)]
        self._prompted = corpora if generates else []
        self._dense: DensePredictions | None = None
        self._held_out: HeldOut | None = None
        #: The held-out KL of the rungs that had none.
        self.worth: dict[float, dict[str, float]] = {}

    def score_dense(self, dense: PreTrainedModel, model: PreTrainedModel, is_listed: bool) -> None:
        """Keep its predictions, to compare `model` with. It is not listed if a rung at 0 takes its place."""
        hidden: dict[str, list[Tensor]] = {corpus.name: [] for corpus in self._scored}
        with scoring_mode(dense):
            rows = [corpus_scores(dense, each, self._batch_size, keep=hidden[each.name]) for each in self._scored]
            self._dense = DensePredictions(dense_head(dense, model), hidden)
            if is_listed:
                self._add(dense, 0.0, [row | _NO_DIVERGENCE for row in rows])

    def prepare_held_out(self, dense: PreTrainedModel, rungs: list[dict[str, Any]]) -> None:
        """For rungs that have no held-out KL from the dense model: older ones, and those that were fine-tuned."""
        unscored = [rung["sparsity"] for rung in rungs if not rung.get("held_out_kl") or not is_from_dense(rung)]
        if unscored:
            with scoring_mode(dense), suppress(CannotWrite):
                self._held_out = held_out_predictions(dense, self._tokenizer)
                self.worth = {rung: {} for rung in unscored}

    def score(self, model: PreTrainedModel, sparsity: float) -> None:
        logger.info("Scoring sparsity %g.", sparsity)
        with scoring_mode(model):
            if self._held_out and self._dense and sparsity in self.worth:
                self.worth[sparsity] = held_out_divergences(model, self._held_out, self._dense)
            self._add(
                model, sparsity, [corpus_scores(model, each, self._batch_size, self._dense) for each in self._scored]
            )

    def public_rows(self) -> dict[str, list[dict[str, Any]]]:
        """For a report, which names no folder and holds none of the user's text."""
        names = {corpus.name: corpus.public_name for corpus in self._corpora}

        def public(row: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in row.items() if key != "samples"} | {"data": names[row["data"]]}

        return {
            "losses": [public(row) for row in self.results.losses],
            "tasks": self.results.tasks,
            "generations": [public(row) for row in self.results.generations],
        }

    def _add(self, model: PreTrainedModel, sparsity: float, losses: list[dict[str, Any]]) -> None:
        rung, tokenizer = {"sparsity": sparsity}, self._tokenizer
        self.results.losses.extend(rung | row for row in losses)
        for corpus in self._prompted:
            self.results.generations.append(rung | generation_scores(model, tokenizer, corpus, self._batch_size))
        if self._tasks is not None:
            self.results.tasks.extend(rung | row for row in self._tasks.run(model, tokenizer, self._batch_size))


def _paper_corpora(cutting: Cutting) -> list[Corpus]:
    """Those that can be had. Nobody asked for them by name, so one that is missing must not cost the others."""
    corpora, errors = [], []
    for name in PAPER_CORPORA:
        try:
            corpora.append(replace(read_corpus(name, cutting), public_name=name))
        except _UNREACHABLE as error:
            errors.append(f"{name} is left out: {error}")
    if not corpora:
        raise LadderError(f"None of the default corpora can be read, so name your own with --data. {errors[0]}")
    for message in errors:
        logger.warning("%s", message)
    return corpora


def _corpora(data: Any, cutting: Cutting) -> list[Corpus]:
    named = type(data) is dict and "input_ids" not in data
    sources = list(data.values()) if named else [] if data is None else list(data) if _names_sources(data) else [data]
    corpora = [read_corpus(source, cutting) for source in sources]
    names = list(map(str, data)) if named else [corpus.name for corpus in corpora]
    public = names
    if len(set(names)) < len(names):  # such as wikitext2/test.txt and ptb/test.txt, whose folders a card must not name
        public = [f"{name} ({number})" for number, name in enumerate(names, 1)]
        names = ["/".join(Path(source).absolute().parts[-2:]) for source in sources]
    if len(set(names)) < len(names):
        raise LadderError(f"Some corpora have the same name: {names}. Give each once, or name them in a dict.")
    return [
        replace(each, name=name, public_name=other) for each, name, other in zip(corpora, names, public, strict=True)
    ]


def _check_corpus(corpus: Corpus, model: PreTrainedModel, generates: bool) -> None:
    check_vocabulary(model, corpus.rows.ids)
    context, length = context_length(model.config), corpus.rows.ids.shape[1]
    if context and max([length, *(len(prompt) + 1 for prompt in corpus.prompts)]) > context:
        raise LadderError(f"Windows of {length} tokens exceed the model's context of {context}.")
    if not len(corpus.rows) and not generates:
        raise LadderError(f"{corpus.name} has prompts but no answers to score. To have them answered, use --generate.")
    if generates and not corpus.prompts:
        raise LadderError(f"{corpus.name} has no prompt that is shorter than seq_len.")


def _names_sources(data: Any) -> bool:
    """A list of strings is a list of documents, unless each could only be a file or a data set's name."""

    def is_name(item: Any) -> bool:
        if not isinstance(item, str):
            return isinstance(item, os.PathLike)
        return 0 < len(item) < 256 and item.isprintable() and bool(_HUB_ID.fullmatch(item) or is_local(item))

    return isinstance(data, list | tuple) and bool(data) and all(map(is_name, data))
