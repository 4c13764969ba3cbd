"""Criteria for the exact search, from an `evaluate` metric or an lm-eval task."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.names import as_id_table
from hf_ladder.errors import LadderError
from hf_ladder.evaluation.tasks import Folder, Tasks
from hf_ladder.family.entries import DENSE_ROW
from hf_ladder.losses.scores import label_log_probabilities

if TYPE_CHECKING:
    from evaluate import Metric


class MetricCriterion:
    """An `evaluate` metric on rows of token ids. `key` picks one of its results.

    hf_ladder's own metric gets the labels' log-probabilities. Any other gets each position's likeliest token as
    `predictions`, and the true next token as `references`.
    """

    def __init__(self, metric: "Metric", rows: Tensor, key: str, *, greater_is_better: bool, **options: object) -> None:
        self._metric = metric
        self._rows = as_id_table(rows)
        self._key = key
        self._options = options
        self.greater_is_better = greater_is_better
        self.__name__ = f"{metric.name}:{key}"

    @torch.no_grad()
    def __call__(self, model: PreTrainedModel) -> float:
        predictions, references = [], []
        for row in self._rows.to(model.device).split(1):
            logits = model(input_ids=row, use_cache=False)[0]
            if self._metric.name == "next_token_loss":
                predictions += label_log_probabilities(logits, row).tolist()
                references += row.tolist()
            else:
                predictions += logits[0, :-1].argmax(-1).tolist()
                references += row[0, 1:].tolist()
        results = self._metric.compute(predictions=predictions, references=references, **self._options)
        if self._key not in results:
            raise LadderError(f"The metric {self._metric.name} gives {list(results)}, and no {self._key!r}.")
        return results[self._key]


class TaskCriterion:
    """One metric of one lm-eval task; by default its first. The other arguments are `evaluate_ladder`'s."""

    def __init__(
        self,
        task: str,
        tokenizer: PreTrainedTokenizerBase,
        metric: str | None = None,
        *,
        limit: float | None = None,
        include_path: Folder = None,
        task_data: Folder = None,
        batch_size: int | None = None,
    ) -> None:
        self._tasks = Tasks([task], limit, include_path, task_data)
        self._tokenizer = tokenizer
        self._batch_size = batch_size
        name, directions = self._tasks.only_task()
        self._metric = metric or next(iter(directions))
        if self._metric not in directions:
            raise LadderError(f"The task {name} has the metrics {list(directions)}, and no {metric!r}.")
        self.greater_is_better = bool(directions[self._metric])
        self.__name__ = f"{name}:{self._metric}"

    def __call__(self, model: PreTrainedModel) -> float:
        rows = self._tasks.run(model, DENSE_ROW, self._tokenizer, self._batch_size)
        return next(row["value"] for row in rows if row["metric"].partition(",")[0] == self._metric)
