"""Reading documents from lists, data sets, files and the Hub."""

import heapq
import logging
import os
import random
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from hf_ladder.data.files import COMPRESSIONS, SUFFIXES, data_files, is_saved_dataset, read_records
from hf_ladder.data.records import Document, is_blank, to_document
from hf_ladder.errors import LadderError

logger = logging.getLogger(__name__)

#: A larger source is sampled as it is read, so that only this much of it is held.
_LEAST_HELD_CHARACTERS = 32_000_000
#: What holding a document costs besides its text.
_CHARACTERS_PER_DOCUMENT = 100
#: Of a folder with more than this, only some files are read, chosen at random.
_MOST_BYTES_READ = 2 << 30


def open_source(
    data: Any, column: str | None, seed: int | None, characters: int = 0, split: str = "train"
) -> Iterator[Document]:
    """Documents in a seeded random order. With no seed, or from a stream, they come in their own order.

    Args:
        characters: about how much text will be used.
        split: the one to take from a data set that has several.
    """
    held = max(characters, _LEAST_HELD_CHARACTERS)
    if isinstance(data, str | os.PathLike):
        if not is_local(data):
            data = _from_the_hub(os.fspath(data), split)
        elif is_saved_dataset(path := require_present(data)):
            data = _load_saved(path)
        else:
            documents = _documents(chain.from_iterable(map(read_records, _some_files(path, seed))), column)
            return documents if seed is None else _shuffled(documents, seed, held)
    table: Any = choose_split(data, split)
    if not isinstance(table, Iterable) or isinstance(table, bytes) or hasattr(table, "iloc"):
        raise LadderError(
            f"The data cannot be a {type(data).__name__}. Give token ids, a list of strings, a "
            "datasets.Dataset, a file or a Hub data set id."
        )
    # A streaming data set can be indexed too, but by column.
    if seed is None or not (hasattr(table, "__len__") and hasattr(table, "__getitem__")):
        return _documents(table, column)
    if isinstance(data, list | tuple):
        return _shuffled(_documents(table, column), seed, held)
    return _documents(_in_random_order(table, seed), column)


def _in_random_order(table: Any, seed: int) -> Iterator[Any]:
    return (table[index] for index in random.Random(seed).sample(range(len(table)), len(table)))


def _documents(records: Iterable[Any], column: str | None) -> Iterator[Document]:
    return (to_document(record, column) for record in records)


def _shuffled(documents: Iterable[Document], seed: int, characters: int) -> Iterator[Document]:
    """All of them, or a fair sample of about that many `characters`. Blank ones go first, so they change nothing."""
    draws, size = random.Random(seed), 0
    kept: list[tuple[float, int, Document]] = []
    for place, document in enumerate(each for each in documents if not is_blank(each)):
        heapq.heappush(kept, (draws.random(), place, document))
        size += len(document) + _CHARACTERS_PER_DOCUMENT
        while size - len(kept[0][2]) - _CHARACTERS_PER_DOCUMENT > characters:
            size -= len(heapq.heappop(kept)[2]) + _CHARACTERS_PER_DOCUMENT
    in_order = [document for _, _, document in sorted(kept, key=lambda entry: entry[1])]
    return iter(random.Random(seed).sample(in_order, len(in_order)))


def _some_files(path: Path, seed: int | None) -> list[Path]:
    files = data_files(path)
    if seed is None:
        return files
    chosen, size = [], 0
    for file in random.Random(seed).sample(files, len(files)):
        if size < _MOST_BYTES_READ:
            chosen.append(file)
            size += file.stat().st_size
    return sorted(chosen)


def _load_saved(path: Path) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(os.fspath(path))
    except (OSError, ValueError, KeyError) as error:
        raise LadderError(f"Cannot read {path} as a folder that save_to_disk wrote: {error}") from error


def _from_the_hub(name: str, split: str) -> Any:
    if name == "wikitext2":
        # Its rows are lines, and pruning papers join them like this.
        rows = stream_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split)
        return ["\n\n".join(row["text"] for row in rows)]
    return stream_dataset(name, None, split)


def stream_dataset(name: str, subset: str | None = None, split: str = "train", **options: Any) -> Any:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset, streaming=True, **options)
    except (OSError, ValueError, RuntimeError) as error:
        raise LadderError(f"{name!r} is not a local file, and did not load as a Hub data set: {error}") from error
    return choose_split(splits, split)


def choose_split(data: Any, split: str) -> Any:
    """The records of one split of a `DatasetDict`, or those of a tokenizer's output. Anything else is as it was."""
    if not isinstance(data, Mapping):
        return data
    if "input_ids" in data:
        columns = [name for name in ("input_ids", "attention_mask") if name in data]
        return [dict(zip(columns, row, strict=True)) for row in zip(*(data[name] for name in columns), strict=True)]
    # Text to score must not come from the training split by default.
    names = ["train"] if split == "train" else [split, "validation"]
    for name in (*names, *(data if len(data) == 1 else ())):
        if name in data:
            if name == "train" != split:
                logger.warning("The data set has only a 'train' split, so that is what is scored.")
            return data[name]
    raise LadderError(f"The data set has no {split!r} split, only {list(data)}: load one and pass that.")


def is_named(source: Any, names: Iterable[str]) -> bool:
    """Whether it is one of these names. A file or folder that is so named does not change what a name means."""
    if not isinstance(source, str) or source not in names:
        return False
    if Path(source).exists():
        logger.warning("%r is taken as the name of a data set. For the local one, write ./%s.", source, source)
    return True


def is_local(source: str | os.PathLike[str]) -> bool:
    """Whether it is, or can only be meant as, a path."""
    if not isinstance(source, str):
        return True
    if is_named(source, ["wikitext2"]):
        return False
    path = Path(source).expanduser()
    is_path = (
        path.is_absolute() or source.startswith(("./", "../")) or path.suffix.lower() in (*COMPRESSIONS, *SUFFIXES)
    )
    return is_path or os.path.exists(path)  # noqa: PTH110  # which, unlike Path's, takes a name of any length


def require_present(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if is_local(source) and not path.exists():
        raise LadderError(f"The file {source} does not exist.")
    return path
