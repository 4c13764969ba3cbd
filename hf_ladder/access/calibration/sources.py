"""Reading documents from lists, data sets, files and the Hub."""

import os
import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from ...errors import LadderError
from .files import SUFFIXES, read_path

#: Text, chat messages or token ids.
Document = str | list[Any]

_COLUMNS = ("input_ids", "messages", "text")
_OTHER_NAMES = ("content", "sentence", "document", "body", "conversation")
_MAX_CLEANED_ROWS = 100_000
_LIST_COLUMNS = ("input_ids", "messages", "conversation")


def open_source(data: Any, column: str | None, seed: int | None) -> Iterator[Document]:
    """Documents in a seeded random order. With no seed, or from a stream, they come in their own order."""
    tables = _load(data) if isinstance(data, str | os.PathLike) else [data]
    tables = [_training_split(table) if isinstance(table, Mapping) else table for table in tables]
    if any(not isinstance(table, Iterable) or isinstance(table, bytes) or hasattr(table, "iloc") for table in tables):
        raise LadderError(
            f"The data cannot be a {type(data).__name__}. Give token ids, a list of strings, a "
            "datasets.Dataset, a file or a Hub data set id."
        )
    records: Iterable[Any] = (record for table in tables for record in table)
    # A streaming data set can be indexed too, but by column.
    if seed is not None and all(hasattr(table, "__len__") and hasattr(table, "__getitem__") for table in tables):
        if isinstance(data, str | os.PathLike | list | tuple) and sum(map(len, tables)) <= _MAX_CLEANED_ROWS:
            # Blank rows go before the shuffle, so that a file gives the same sample with or without them.
            documents = (_document(record, column) for record in records)
            tables = [[each for each in documents if (each.strip() if isinstance(each, str) else each)]]
        records = _shuffled(tables, seed)
    return (_document(record, column) for record in records)


def _shuffled(tables: Sequence[Sequence[Any]], seed: int) -> Iterator[Any]:
    starts = [0, *accumulate(map(len, tables))]
    for index in random.Random(seed).sample(range(starts[-1]), starts[-1]):
        table = bisect_right(starts, index) - 1
        yield tables[table][index - starts[table]]


def stream_dataset(name: str, subset: str | None = None, split: str | None = None, **options: Any) -> Any:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset, streaming=True, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise LadderError(f"{name!r} is not a local file, and did not load as a Hub data set: {error}") from error
    if split is None:
        return _training_split(splits)
    # Text to score must not come from the training split by default.
    for candidate in (split, "validation", *(splits if len(splits) == 1 else ())):
        if candidate in splits:
            return splits[candidate]
    raise LadderError(f"{name} has no {split!r} split, only {list(splits)}: load one and pass that.")


def is_local(source: str | os.PathLike[str]) -> bool:
    """Whether it is, or can only be meant as, a path."""
    path = Path(source).expanduser()
    return (
        path.exists() or not isinstance(source, str) or path.is_absolute() or path.suffix.lower() in (".gz", *SUFFIXES)
    )


def require_present(source: str | os.PathLike[str]) -> None:
    if is_local(source) and not Path(source).expanduser().exists():
        raise LadderError(f"The file {source} does not exist.")


def _load(source: str | os.PathLike[str]) -> list[Any]:
    if source == "wikitext2":
        # Its rows are lines, and pruning papers join them like this.
        return [["\n\n".join(row["text"] for row in stream_dataset("Salesforce/wikitext", "wikitext-2-raw-v1"))]]
    if not is_local(source):
        return [stream_dataset(os.fspath(source))]
    require_present(source)
    return read_path(Path(source).expanduser())


def _training_split(splits: Mapping[str, Any]) -> Any:
    if "input_ids" in splits:  # a tokenizer's output
        columns = [name for name in ("input_ids", "attention_mask") if name in splits]
        return [dict(zip(columns, row, strict=True)) for row in zip(*(splits[c] for c in columns), strict=True)]
    if "train" not in splits and len(splits) != 1:
        raise LadderError(f"The data set has no 'train' split, only {list(splits)}: load one and pass that.")
    return splits["train"] if "train" in splits else next(iter(splits.values()))


def _document(record: Any, column: str | None) -> Document:
    padding = None
    if isinstance(record, Mapping):
        record, padding = record[_find_column(record, column)], record.get("attention_mask")
    record = record.tolist() if hasattr(record, "tolist") else record
    if record is None or isinstance(record, str):
        return record or ""
    if isinstance(record, Sequence) and all(isinstance(item, int) for item in record):
        return list(record) if padding is None else [token for token, real in zip(record, padding, strict=True) if real]
    if isinstance(record, Sequence) and all(isinstance(item, Mapping) and "role" in item for item in record):
        return list(record)
    raise LadderError(
        f"A row of the data holds a {type(record).__name__} that is not text, token ids, or chat messages with "
        "'role' and 'content'."
    )


def _find_column(record: Mapping[str, Any], wanted: str | None) -> str:
    names = {str(name).strip().lower(): name for name in record}
    if wanted is not None:
        known = [wanted] if wanted in record else []
    else:
        known = [names[name] for name in _COLUMNS if name in names]
        others = [names[name] for name in _OTHER_NAMES if name in names]
        known = known or (others if len(others) == 1 else [])
    if not known:
        hint = " Its fields must be separated by commas." if len(names) == 1 and set(*names) & set(";\t|") else ""
        missing = repr(wanted) if wanted else "'text', 'messages' or 'input_ids'"
        raise LadderError(f"The data has no column {missing}: set text_column to one of {list(record)}.{hint}")
    # A CSV file holds lists as their printed form, which is not the text that was meant.
    printed = [name for name in known if isinstance(record[name], str) and str(name).lower() in _LIST_COLUMNS]
    usable = [name for name in known if record[name] is not None and name not in printed]
    if printed and not usable:
        raise LadderError(f"The column {printed[0]!r} holds text, not lists: save the data as JSON Lines or Parquet.")
    return (usable or known)[0]
