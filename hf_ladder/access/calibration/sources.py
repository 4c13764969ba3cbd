"""Reading documents from lists, data sets, files and the Hub."""

import glob
import os
import random
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import LadderError

#: Text, chat messages or token ids.
Document = str | list[Any]

_COLUMNS = ("input_ids", "messages", "text")
_BUILDERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}


def open_source(data: Any, column: str | None, seed: int) -> Iterator[Document]:
    """Documents in a seeded random order, or in their own order if the source is a stream."""
    if isinstance(data, str | os.PathLike):
        data = _load(data)
    if isinstance(data, Mapping):
        data = _training_split(data)
    if not isinstance(data, Iterable) or isinstance(data, bytes) or hasattr(data, "iloc"):
        raise LadderError(
            f"calibration_data cannot be a {type(data).__name__}. Give token ids, a list of strings, a "
            "datasets.Dataset, a file or a Hub data set id."
        )
    # A streaming data set can be indexed too, but by column.
    if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
        table: Any = data
        data = (table[index] for index in random.Random(seed).sample(range(len(table)), len(table)))
    return (_document(record, column) for record in data)


def stream_dataset(name: str, subset: str | None = None, **options: Any) -> Any:
    import datasets

    try:
        return _training_split(datasets.load_dataset(name, subset, streaming=True, **options))
    except (OSError, ValueError, RuntimeError) as error:
        raise LadderError(
            f"Calibration source {name!r} is not a local file, and did not load as a Hub data set: {error}"
        ) from error


def _load(source: str | os.PathLike[str]) -> Any:
    if source == "wikitext2":
        # Its rows are lines, and pruning papers join them like this.
        return ["\n\n".join(row["text"] for row in stream_dataset("Salesforce/wikitext", "wikitext-2-raw-v1"))]
    path = Path(source).expanduser()
    if path.is_dir():
        raise LadderError(f"Calibration source {source} is a folder: name one file in it.")
    if path.is_file():
        return _read_file(path)
    if not isinstance(source, str) or path.is_absolute() or path.suffix.lower() in (".txt", ".gz", *_BUILDERS):
        raise LadderError(f"Calibration file {source} does not exist.")
    return stream_dataset(source)


def _read_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix != ".txt" and suffix not in _BUILDERS:
        raise LadderError(f"Cannot read {path}: a calibration file must end in .txt, {', '.join(_BUILDERS)}.")
    try:
        if suffix == ".txt":
            text = path.read_text(encoding="utf-8-sig")
            if "\0" in text:
                raise ValueError("it holds NUL bytes")
            return [text]
        import datasets

        # Left to itself, pandas reads the text "NA" as missing, and shifts a row with a field too many.
        options = {"keep_default_na": False, "index_col": False} if suffix == ".csv" else {}
        # A throwaway cache, so that no copy of the user's text is left behind.
        with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings():
            warnings.filterwarnings("error", "Length of header")
            reader = getattr(datasets.Dataset, f"from_{_BUILDERS[suffix]}")
            return reader(glob.escape(str(path)), cache_dir=cache, keep_in_memory=True, **options)
    except Exception as error:  # each reader has its own errors for a malformed file
        cause = str(error.__cause__ or error).strip() or "it is empty"
        encoding = "" if suffix == ".parquet" else "UTF-8 "
        hint = " (It needs a header row, commas between fields, and quotes around text.)" if suffix == ".csv" else ""
        raise LadderError(f"Cannot read {path} as a {encoding}{suffix} file: {cause}{hint}") from error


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
        known = [name for name in _COLUMNS if name in record]
        # A CSV file holds lists as their printed form, which is not the text that was meant.
        usable = [
            name for name in known if record[name] is not None and isinstance(record[name], str) == (name == "text")
        ]
        name = column or next(iter(usable or known), None)
        if name in ("input_ids", "messages") and isinstance(record.get(name), str):
            raise LadderError(f"The column {name!r} holds text, not lists: save the data as JSON Lines or Parquet.")
        if name not in record:
            wanted = repr(column) if column else "'text', 'messages' or 'input_ids'"
            raise LadderError(f"The calibration data has no column {wanted}: set text_column to one of {list(record)}.")
        record, padding = record[name], record.get("attention_mask")
    record = record.tolist() if hasattr(record, "tolist") else record
    if record is None or isinstance(record, str):
        return record or ""
    if isinstance(record, Sequence) and all(isinstance(item, int) for item in record):
        return list(record) if padding is None else [token for token, real in zip(record, padding, strict=True) if real]
    if isinstance(record, Sequence) and all(isinstance(item, Mapping) and "role" in item for item in record):
        return list(record)
    raise LadderError(
        f"A calibration row holds a {type(record).__name__} that is not text, token ids, or chat messages with "
        "'role' and 'content'."
    )
