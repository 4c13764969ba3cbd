"""Reading documents from lists, data sets, files and the Hub."""

import heapq
import logging
import os
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from pathlib import Path

from hf_ladder.data.files import data_files, is_saved_dataset, read_records
from hf_ladder.data.hub_datasets import NAMED_CORPORA, choose_split, stream_corpus, stream_dataset
from hf_ladder.data.names import SourceKind, kind_of, require_present
from hf_ladder.data.records import Document, DocumentKind, document_kind, is_blank, to_document
from hf_ladder.errors import LadderError

logger = logging.getLogger(__name__)

#: A larger source is sampled as it is read, so that only this much of it is held: more costs memory, less variety.
LEAST_HELD_CHARACTERS = 32_000_000
#: What holding a document costs besides its text.
_CHARACTERS_PER_DOCUMENT = 100
#: Of a folder with more than this, only some files are read, chosen at random: to read them all would take minutes.
_MOST_BYTES_READ = 2 << 30


def open_source(
    data: object,
    column: str | None,
    seed: int | None,
    characters: int = 0,
    split: str = "train",
    read_as: Mapping[str, str] | None = None,
) -> Iterable[Document]:
    """Documents in a seeded random order. With no seed, or from a stream, they come in their own order.

    They are a list if the source had to be read to its end.

    Args:
        characters: about how much text will be used.
        split: the one to take from a data set that has several.
    """

    def documents_of(records: Iterable[object]) -> Iterator[Document]:
        return (to_document(record, column, read_as or {}) for record in records)

    held = max(characters, LEAST_HELD_CHARACTERS)
    require_present(data)
    kind = kind_of(data)
    if kind is SourceKind.NAMED_CORPUS:  # its records are lines, so together they are one document
        data = [NAMED_CORPORA[str(data)].join(stream_corpus(str(data), split))]
    elif kind is SourceKind.HUB:
        data = stream_dataset(str(data), split)
    elif isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if not is_saved_dataset(path):
            documents = documents_of(chain.from_iterable(map(read_records, _some_files(path, seed))))
            return documents if seed is None else _shuffled(documents, seed, held)
        data = _load_saved(path)
    table = choose_split(data, split)
    if not isinstance(table, Iterable) or isinstance(table, bytes) or hasattr(table, "iloc"):
        raise LadderError(
            f"The data cannot be a {type(data).__name__}. Give token ids, a list of strings, a "
            "datasets.Dataset, a file or a Hub data set id."
        )
    # A streaming data set can be indexed too, but by column, and it has no length.
    if seed is None or not (isinstance(table, Sized) and hasattr(table, "__getitem__")):
        return documents_of(table)
    if isinstance(data, list | tuple):
        return _shuffled(documents_of(table), seed, held)
    order = random.Random(seed).sample(range(len(table)), len(table))
    return documents_of(map(table.__getitem__, order))


def _shuffled(documents: Iterable[Document], seed: int, characters: int) -> list[Document]:
    """Shuffle the documents, keeping of each kind a fair sample of about that many `characters`, and no blank one."""
    draws, sizes = random.Random(seed), Counter[DocumentKind]()
    kept: dict[DocumentKind, list[tuple[float, int, Document]]] = defaultdict(list)
    for place, document in enumerate(each for each in documents if not is_blank(each)):
        kind = document_kind(document)
        heapq.heappush(kept[kind], (draws.random(), place, document))
        sizes[kind] += len(document) + _CHARACTERS_PER_DOCUMENT
        while sizes[kind] - len(kept[kind][0][2]) - _CHARACTERS_PER_DOCUMENT > characters:
            sizes[kind] -= len(heapq.heappop(kept[kind])[2]) + _CHARACTERS_PER_DOCUMENT
    in_order = [document for _, _, document in sorted(chain(*kept.values()), key=lambda entry: entry[1])]
    return random.Random(seed).sample(in_order, len(in_order))


def _some_files(path: Path, seed: int | None) -> list[Path]:
    files = data_files(path)
    if seed is None:
        return files
    chosen, size = [], 0
    for file in random.Random(seed).sample(files, len(files)):
        if size < _MOST_BYTES_READ:
            chosen.append(file)
            size += file.stat().st_size
    if len(chosen) < len(files):
        logger.warning("%s is large, so %d of its %d files are read, chosen at random.", path, len(chosen), len(files))
    return sorted(chosen)


def _load_saved(path: Path) -> object:
    import datasets

    try:
        return datasets.load_from_disk(os.fspath(path))
    except (OSError, ValueError, KeyError) as error:
        raise LadderError(f"Cannot read {path} as a folder that save_to_disk wrote: {error}") from error
