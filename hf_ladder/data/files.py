"""Reading the records of local files and folders, one at a time, so that a large file costs little memory."""

import codecs
import csv
import gzip
import json
import mimetypes
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

import ijson
import zstandard

from hf_ladder.errors import LadderError

_TEXTS = (".txt", ".text", ".md")
SUFFIXES = (*_TEXTS, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
COMPRESSIONS: dict[str, Any] = {".gz": gzip.open, ".zst": zstandard.open, ".zstd": zstandard.open}
#: A text file up to this long is one document. A longer one comes in pieces, each a `Piece`.
WHOLE_TEXT_CHARACTERS = 16_000_000
PIECE_CHARACTERS = 100_000
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")
_LONGEST_FIELD = 2**31 - 1
_BATCH_ROWS = 256


class Piece(str):
    """Text that goes on directly from the record before it."""


def is_saved_dataset(path: Path) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    return (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()


def data_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith((".", "__")) for part in file.relative_to(path).parts)
    ]
    files = [file for file in visible if _suffix(file) in SUFFIXES and file.stem.lower() not in ("readme", "license")]
    if not files:
        raise LadderError(f"The folder {path} holds no file that ends in {', '.join(SUFFIXES)}.")
    _require_mostly_readable(path, files, [file for file in visible if _suffix(file) not in SUFFIXES])
    _require_one_split(path, files)
    return [file for file in files if file.stat().st_size]


def _require_mostly_readable(folder: Path, files: list[Path], others: list[Path]) -> None:
    """Beside data in a format that is not read, the files that are read are only its notes."""

    def may_be_data(file: Path) -> bool:
        is_media = (mimetypes.guess_type(file.name)[0] or "").startswith(("image/", "audio/", "video/"))
        return not is_media and file.stem.lower() not in ("readme", "license")

    unread = {file: file.stat().st_size for file in others if may_be_data(file)}
    if sum(unread.values()) > sum(file.stat().st_size for file in files):
        raise LadderError(
            f"Most of {folder} is in files that cannot be read, such as {max(unread, key=unread.__getitem__).name}. "
            f"Convert them to one of {', '.join(SUFFIXES)}, or name the file that you mean."
        )


def _require_one_split(folder: Path, files: list[Path]) -> None:
    """Text files are documents, such as `blood-test.txt`, unless their names differ in nothing but the split."""
    splits = defaultdict(set)
    for file in files:
        name = file.relative_to(folder).as_posix().lower()
        for found in _SPLIT.finditer(name):
            rest = re.split(r"[/.\d]", name[found.end() :])[0].strip("-_ ")
            if _suffix(file) in _TEXTS:
                splits[name[: found.start()], rest].add(found[1])
            if _suffix(file) not in _TEXTS or not rest + name[: found.start()]:
                splits["", ""].add(found[1])
    if clash := next((words for words in splits.values() if len(words) > 1), None):
        raise LadderError(
            f"The folder {folder} holds several splits ({', '.join(sorted(clash))}): name the one to use."
        )


def read_records(path: Path) -> Iterator[object]:
    suffix = _suffix(path)
    if suffix not in SUFFIXES:
        raise LadderError(
            f"Cannot read {path}: a data file must end in {', '.join(SUFFIXES)}, and may add .gz or .zst."
        )
    try:
        if suffix in _TEXTS:
            yield from _read_text(path)
        elif suffix in (".csv", ".tsv"):
            yield from _read_delimited(path, suffix)
        elif suffix in (".parquet", ".arrow"):
            yield from _read_columnar(path, suffix)
        else:
            yield from _read_json(path)
    except Exception as error:  # each reader has its own errors for a malformed file
        encoding = "" if suffix in (".parquet", ".arrow") else "UTF-8 "
        hint = " (It needs a header row, and quotes around text that holds the separator.)" if suffix == ".csv" else ""
        raise LadderError(f"Cannot read {path} as a {encoding}{suffix} file: {str(error).strip()}{hint}") from error


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _open(path: Path, mode: str = "rt") -> IO[Any]:
    encoding = {"encoding": "utf-8-sig"} if mode == "rt" else {}
    return COMPRESSIONS.get(path.suffix.lower(), open)(path, mode, **encoding)


def _read_text(path: Path) -> Iterator[str]:
    with _open(path) as file:
        text = file.read(WHOLE_TEXT_CHARACTERS)
        if "\0" in text:
            raise ValueError("it holds NUL bytes")
        if len(text) < WHOLE_TEXT_CHARACTERS:
            yield text
            return
        file_start = [text[start : start + PIECE_CHARACTERS] for start in range(0, len(text), PIECE_CHARACTERS)]
        yield file_start[0]
        yield from map(Piece, file_start[1:])
        yield from map(Piece, iter(lambda: file.read(PIECE_CHARACTERS), ""))


def _read_json(path: Path) -> Iterator[object]:
    """One record on each line or, whatever the file's ending, an array of records or several over many lines."""
    with _open(path) as file:
        start = file.read(PIECE_CHARACTERS).lstrip()
    first_line = start.partition("\n")[0].strip()
    if first_line == "{" or (start.startswith("[") and not re.match(r"\[.*\][ \t]*\n\s*\[", start)):
        with _open(path, "rb") as file:
            if _has_byte_order_mark(path):
                file.read(len(codecs.BOM_UTF8))
            yield from ijson.items(file, "item" if start[0] == "[" else "", multiple_values=True, use_float=True)
        return
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number}: {error.msg} at column {error.colno}") from None


def _has_byte_order_mark(path: Path) -> bool:
    with _open(path, "rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def _read_delimited(path: Path, suffix: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    with _open(path) as file:
        first_line = next((line for line in file if line.strip()), "")
    # In much of the world, a spreadsheet's CSV has semicolons.
    delimiter = "\t" if suffix == ".tsv" else max(",;\t|", key=re.sub('"[^"]*"', "", first_line).count)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if suffix == ".tsv" and _quotes_are_text(path) else csv.QUOTE_MINIMAL
    with _open(path) as file:
        is_spaced = f"{delimiter} " in first_line
        reader = csv.reader(file, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
        rows = (row for row in reader if any(field.strip() for field in row))
        if (header := next(rows, None)) is None:
            raise ValueError("it is empty")
        for row in rows:
            if any(row[len(header) :]):
                raise ValueError(f"line {reader.line_num} has {len(row)} fields, and the header {len(header)}")
            yield dict(zip(header, row + [""] * len(header), strict=False))


def _quotes_are_text(path: Path) -> bool:
    """Spreadsheets quote a TSV's fields as in CSV. Other programs never do, and a stray quote must not join rows."""
    with _open(path) as file:
        tabs = [line.count("\t") for line in file if line.strip("\n")]
    with _open(path) as file:
        try:
            rows = sum(1 for row in csv.reader(file, delimiter="\t", strict=True) if row)
        except csv.Error:
            return True
    every_line_is_a_row = len(set(tabs)) == 1 and tabs[0] > 0
    return every_line_is_a_row and rows < len(tabs)


def _read_columnar(path: Path, suffix: str) -> Iterator[dict[str, object]]:
    import pyarrow.ipc
    import pyarrow.parquet

    with _open(path, "rb") as file:
        if suffix == ".parquet":
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_BATCH_ROWS)
        else:
            with _open(path, "rb") as start:
                has_index = start.read(6) == b"ARROW1"
            reader = (pyarrow.ipc.open_file if has_index else pyarrow.ipc.open_stream)(file)
            batches = map(reader.get_batch, range(reader.num_record_batches)) if has_index else reader
        for batch in batches:
            for offset in range(0, len(batch), _BATCH_ROWS):
                yield from batch.slice(offset, _BATCH_ROWS).to_pylist()
