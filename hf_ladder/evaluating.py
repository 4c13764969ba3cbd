"""`evaluate_ladder`: every rung, and the dense model, on corpora and tasks."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from .access.calibration import find_tokenizer
from .access.calibration.rows import check_vocabulary
from .access.calibration.sources import is_local
from .access.checks import check_model
from .access.layout import context_length
from .access.placement import materialised
from .access.targets import find_targets
from .errors import LadderError
from .evaluation.corpora import PAPER_CORPORA, PAPER_WINDOW, Corpus, read_corpus
from .evaluation.scoring import corpus_loss, scoring_mode
from .evaluation.tasks import Folder, Tasks
from .loading import find_base_model, load_dense, load_model
from .outputs.summary import evaluation_tables

logger = logging.getLogger(__name__)

#: What makes two rows of a kind the same measurement.
_KEYS = {"losses": ("sparsity", "data", "seq_len", "tokens"), "tasks": ("sparsity", "task", "metric", "limit")}


@dataclass(frozen=True)
class Evaluation:
    """One row for each rung and corpus, and for each rung, task and metric. The dense model has sparsity 0."""

    losses: list[dict[str, Any]] = field(default_factory=list)
    tasks: list[dict[str, Any]] = field(default_factory=list)

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        return asdict(self)

    def __str__(self) -> str:
        return evaluation_tables(self.losses, self.tasks)


def evaluate_ladder(
    model: PreTrainedModel | str | os.PathLike[str],
    data: Any = None,
    *,
    tasks: str | Sequence[str] = (),
    sparsities: Sequence[float] | None = None,
    dense_model: PreTrainedModel | str | os.PathLike[str] | bool = True,
    seq_len: int | None = None,
    max_windows: int | None = None,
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
        dense_model: the model to compare with. True finds the family's base model, if it can be had.
        seq_len: tokens in a window: 2,048, or the model's context if that is shorter.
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
    elif sparsities:
        raise LadderError("The model is not a family, so it has no rungs to choose from.")
    if tokenizer is None:
        tokenizer = find_tokenizer(model.name_or_path) if ladder is None else ladder.tokenizer
    for name, value, least in (("seq_len", seq_len, 2), ("max_windows", max_windows, 1), ("batch_size", batch_size, 1)):
        if value is not None and value < least:
            raise LadderError(f"{name} must be at least {least}, got {value}.")
    rungs = [] if ladder is None else sorted(set(map(ladder.family.find, sparsities or ladder.sparsities)))
    names = [tasks] if isinstance(tasks, str) else list(tasks)
    corpora = _corpora(
        model, PAPER_CORPORA if data is None and not names else data, tokenizer, seq_len, max_windows, text_column
    )
    suite = Tasks(names, limit, include_path, task_data) if names else None
    results = Evaluation()

    def score(each: PreTrainedModel, sparsity: float) -> None:
        logger.info("Scoring sparsity %g.", sparsity)
        with scoring_mode(each):
            results.losses.extend({"sparsity": sparsity} | corpus_loss(each, corpus, batch_size) for corpus in corpora)
            results.tasks.extend(
                {"sparsity": sparsity} | row for row in (suite.run(each, tokenizer, batch_size) if suite else ())
            )

    if 0 not in rungs:
        with _dense_model(model, dense_model, trust_remote_code) as dense:
            if dense is not None:
                for corpus in corpora:
                    check_vocabulary(dense, corpus.windows)
                score(dense, 0.0)
        del dense
    if ladder is None:
        score(model, _measured_sparsity(model))
        return results
    with ladder.visiting(rungs[0]):
        for rung in rungs:
            if rung != ladder.sparsity:
                ladder.select(rung)
            score(model, rung)
    public = {corpus.name: corpus.public_name for corpus in corpora}
    rows = {"losses": [row | {"data": public[row["data"]]} for row in results.losses], "tasks": results.tasks}
    ladder.report = ladder.report | {"evaluation": _merged(ladder.report["evaluation"], rows)}
    return results


def _corpora(
    model: PreTrainedModel, data: Any, tokenizer: Any, length: int | None, max_windows: int | None, column: str | None
) -> list[Corpus]:
    context = context_length(model.config)
    length = length or min(PAPER_WINDOW, context or PAPER_WINDOW)
    named = type(data) is dict and "input_ids" not in data
    sources = list(data.values()) if named else [] if data is None else list(data) if _names_sources(data) else [data]
    corpora = [read_corpus(source, tokenizer, length, max_windows, column) for source in sources]
    names = list(map(str, data)) if named else [corpus.name for corpus in corpora]
    public = names
    if len(set(names)) < len(names):  # such as wikitext2/test.txt and ptb/test.txt, whose folders a card must not name
        public = [f"{name} ({number})" for number, name in enumerate(names, 1)]
        names = ["/".join(Path(source).absolute().parts[-2:]) for source in sources]
    if len(set(names)) < len(names):
        raise LadderError(f"Some corpora have the same name: {names}. Give each once, or name them in a dict.")
    for corpus in corpora:
        check_vocabulary(model, corpus.windows)
        if context and corpus.windows.shape[1] > context:
            raise LadderError(f"Windows of {corpus.windows.shape[1]} tokens exceed the model's context of {context}.")
    return [Corpus(name, each.windows, other) for name, each, other in zip(names, corpora, public, strict=True)]


def _names_sources(data: Any) -> bool:
    """A list of strings is a list of documents, unless each could only be a file or a data set's name."""

    def is_name(item: Any) -> bool:
        is_word = isinstance(item, str) and len(item) < 256 and item.isprintable() and bool(item)
        return isinstance(item, os.PathLike) or (is_word and (" " not in item or is_local(item)))

    return isinstance(data, list | tuple) and bool(data) and all(map(is_name, data))


@contextmanager
def _dense_model(model: PreTrainedModel, given: Any, trust: bool) -> Iterator[PreTrainedModel | None]:
    """One that is loaded here takes the model's place on its device for a while, so that a GPU holds only one."""
    if given is False or given is None or (given is True and not hasattr(model, "ladder")):
        yield None
        return
    if isinstance(given, PreTrainedModel):
        yield given
        return
    dense = None
    if given is True:
        try:
            advice = "It is left out; name it with dense_model= (--dense-model)."
            dense = find_base_model(model, advice, trust_remote_code=trust)
        except LadderError as error:
            logger.warning("%s", error)
            yield None
            return
        given = dense.name_or_path
    is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
    if dense is None or (not hasattr(dense, "ladder") and (is_spread or dense.dtype != model.dtype)):
        dense = load_dense(os.fspath(given), "auto" if is_spread else "cpu", dtype=model.dtype, trust_remote_code=trust)
    if is_spread or (device := model.device).type != "cuda":
        yield dense
        return
    try:
        model.cpu()
        yield dense.to(device)
    finally:
        dense.cpu()
        model.to(device)


def _measured_sparsity(model: PreTrainedModel) -> float:
    with materialised(model):
        targets = find_targets(model)
        kept = sum(int(target.parameter.count_nonzero()) for target in targets)
    return round(1 - kept / sum(target.size for target in targets), 3)


def _merged(old: Mapping[str, list[Any]], new: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """A new row replaces only one of the very same measurement."""
    return {
        kind: list({tuple(row[key] for key in keys): row for row in (*old[kind], *new[kind])}.values())
        for kind, keys in _KEYS.items()
    }
