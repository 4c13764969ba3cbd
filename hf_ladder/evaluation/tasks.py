"""Zero-shot tasks, run by lm-eval itself."""

import copy
import glob
import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.errors import LadderError, require_extra
from hf_ladder.family.entries import MEAN_TASK, ScoreRow, TaskRow
from hf_ladder.models.placement import head_device

PAPER_SET = "paper"
#: The paper's metric for each of its tasks, and where lm-eval defines the task.
PAPER_TASKS = {
    "arc_easy": ("acc_norm", "arc/arc_easy.yaml"),
    "arc_challenge": ("acc_norm", "arc/arc_challenge.yaml"),
    "boolq": ("acc", "super_glue/boolq/default.yaml"),
    "hellaswag": ("acc_norm", "hellaswag/hellaswag.yaml"),
    "openbookqa": ("acc_norm", "openbookqa/openbookqa.yaml"),
    "piqa": ("acc_norm", "piqa/piqa.yaml"),
    "winogrande": ("acc", "winogrande/default.yaml"),
}

#: Every request of a batch holds the logits of all its positions.
_CPU_BATCH = 4

Folder = str | os.PathLike[str] | None


class Tasks:
    """Making this loads the tasks and their data, so that a mistake shows before any model runs."""

    def __init__(self, names: Sequence[str], limit: float | None, include_path: Folder, data: Folder) -> None:
        require_extra("lm_eval")
        if limit is not None and limit <= 0:
            raise LadderError(f"limit must be a count of examples, or a share below 1; got {limit}.")
        for folder in filter(None, (include_path, data)):
            if not Path(folder).is_dir():
                raise LadderError(f"{folder} is not a folder.")
        self._limit = int(limit) if limit and limit >= 1 else limit
        self._is_paper_set = PAPER_SET in names
        wanted = [task for name in names for task in (PAPER_TASKS if name == PAPER_SET else [name])]
        try:
            with _stock_seeds():
                self._tasks = _load(list(dict.fromkeys(wanted)), include_path, data)
        except LadderError:
            raise
        except Exception as error:  # each task loads its data in its own way
            raise LadderError(f"lm-eval cannot load the tasks {list(names)}: {error.__cause__ or error}") from error

    def run(
        self,
        model: PreTrainedModel,
        scored: ScoreRow,
        tokenizer: PreTrainedTokenizerBase | None,
        batch_size: int | None,
    ) -> list[TaskRow]:
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        if tokenizer is None:
            raise LadderError("Tasks need a tokenizer, and this model has none: pass tokenizer=.")
        # lm-eval finds the batch that fits by running out of memory, which a process survives only on a GPU.
        batch = batch_size or ("auto" if head_device(model).type == "cuda" else _CPU_BATCH)
        with _stock_seeds():
            # HFLM gives a tokenizer a padding token, which must not end up in the family.
            wrapped = HFLM(model, backend="causal", tokenizer=copy.deepcopy(tokenizer), batch_size=batch)
            results = evaluate(wrapped, self._tasks, limit=self._limit, log_samples=False)["results"]
        rows = [row for task, scores in results.items() for row in self._rows(scored, task, scores)]
        return [*rows, self._mean(scored, rows)] if self._is_paper_set else rows

    def only_task(self) -> tuple[str, dict[str, bool]]:
        """Its name and, for each of its metrics, whether higher is better."""
        if len(self._tasks["tasks"]) != 1:
            raise LadderError(f"A criterion needs one task, and this names {len(self._tasks['tasks'])}.")
        ((name, task),) = self._tasks["tasks"].items()
        return name, task.higher_is_better()

    def _rows(self, scored: ScoreRow, task: str, scores: dict[str, object]) -> Iterator[TaskRow]:
        for key, value in scores.items():
            metric, comma, variant = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            if self._is_paper_set and metric != PAPER_TASKS.get(task, [metric])[0]:
                continue
            error = scores.get(f"{metric}_stderr,{variant}")
            yield {
                **scored,
                "task": task,
                "metric": metric if variant == "none" else key,
                "value": float(value),
                "stderr": float(error) if isinstance(error, int | float) else None,
                "limit": self._limit,
            }

    def _mean(self, scored: ScoreRow, rows: list[TaskRow]) -> TaskRow:
        """Unweighted, with the tasks' errors taken as independent."""
        rows = [row for row in rows if row["task"] in PAPER_TASKS]
        errors = [row["stderr"] for row in rows if row["stderr"] is not None]
        return TaskRow(
            **scored,
            task=MEAN_TASK,
            metric="accuracy",
            value=sum(row["value"] for row in rows) / len(rows),
            stderr=math.hypot(*errors) / len(rows) if len(errors) == len(rows) else None,
            limit=self._limit,
        )


def _load(names: list[str], include_path: Folder, data: Folder) -> Any:
    import lm_eval.tasks
    from lm_eval.tasks._yaml_loader import load_yaml

    # Indexing all the built-in tasks takes many seconds, so it is done only if one is needed that is not the paper's.
    manager = lm_eval.tasks.TaskManager(include_path=include_path, include_defaults=False)
    specs: list[str | dict[str, object]] = []
    for name in names:
        file = Path(data, f"{name}.jsonl") if data else None
        if name in PAPER_TASKS and name not in manager.all_tasks:
            spec = load_yaml(Path(lm_eval.tasks.__file__).parent / PAPER_TASKS[name][1])
            if file is not None and not file.is_file():
                raise LadderError(f"{data} has no {file.name}.")
            if file is not None:
                splits = {"training_split": None, "validation_split": None, "test_split": "test"}
                source = {"dataset_path": "json", "dataset_name": None}
                spec |= splits | source | {"dataset_kwargs": {"data_files": {"test": glob.escape(str(file))}}}
            specs.append(spec)
        else:
            specs.append(name)
    if any(isinstance(spec, str) and spec not in manager.all_tasks and not Path(spec).is_file() for spec in specs):
        manager = lm_eval.tasks.TaskManager(include_path=include_path)
    loaded = manager.load(specs)
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", 0)
    return loaded


@contextmanager
def _stock_seeds() -> Iterator[None]:
    """The seeds of the lm_eval command, with the caller's random state put back afterwards."""
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            random.seed(0)
            numpy.random.seed(1234)
            torch.manual_seed(1234)
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
