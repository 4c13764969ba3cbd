"""Reading the records of local files and folders, one at a time, so that a large file costs little memory."""

import codecs
import csv
import importlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Literal

import ijson

from hf_ladder.errors import LadderError

logger = logging.getLogger(__name__)

_TEXTS = (".txt", ".text", ".md")
SUFFIXES = (*_TEXTS, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
#: The module that opens each. It is imported on use, since a Python may be built without it.
COMPRESSIONS = {".gz": "gzip", ".zst": "compression.zstd", ".zstd": "compression.zstd"}
#: The name of a data set's shard that cannot be read, for its format or for its compression.
_UNREAD_SHARD = re.compile(r"\.((tfrecords?|mds|avro|orc)(\.\w+)?|(txt|\w*jsonl?|[ct]sv|parquet|arrow)\.(bz2|xz|lz4))$")
#: A text file up to this long is one document. A longer one comes in pieces, each a `Piece`.
WHOLE_TEXT_CHARACTERS = 16_000_000
PIECE_CHARACTERS = 100_000
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")
_LONGEST_FIELD = 2**31 - 1
_BATCH_ROWS = 256
_NAMES_SHOWN = 5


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
    contents = [file for file in visible if file.stem.lower() not in ("readme", "license", "licence")]
    files = [file for file in contents if _suffix(file) in SUFFIXES]
    if not files:
        raise LadderError(f"The folder {path} holds no file that ends in {', '.join(SUFFIXES)}.")
    _report_unread(path, files, [file for file in contents if _suffix(file) not in SUFFIXES])
    _require_one_split(path, files)
    return [file for file in files if file.stat().st_size]


def _report_unread(folder: Path, files: list[Path], unread: list[Path]) -> None:
    """Warn of the `unread` files. Refuse a folder whose data set is in them, since `files` are then only its notes."""
    shards = [file for file in unread if _UNREAD_SHARD.search(file.name.lower())]
    if sum(file.stat().st_size for file in shards) > sum(file.stat().st_size for file in files):
        raise LadderError(
            f"Most of {folder} is in files that cannot be read, such as {shards[0].name}. "
            f"Convert them to one of {', '.join(SUFFIXES)}, or name the file that you mean."
        )
    if unread:
        names = ", ".join(file.name for file in unread[:_NAMES_SHOWN])
        more = f" and {len(unread) - _NAMES_SHOWN} more" if len(unread) > _NAMES_SHOWN else ""
        logger.warning("Not read from %s: %s%s. Data files end in %s.", folder, names, more, ", ".join(SUFFIXES))


def _require_one_split(folder: Path, files: list[Path]) -> None:
    """Refuse several splits. Text files, such as `blood-test.txt`, are splits only if named alike but for that."""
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
    module = importlib.import_module(COMPRESSIONS.get(path.suffix.lower(), "io"))
    return module.open(path, mode, **encoding)


def _starts_with(path: Path, start: bytes) -> bool:
    with _open(path, "rb") as file:
        return file.read(len(start)) == start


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
    """Read one record on each line or, whatever the file's ending, an array of records or several over many lines."""
    with _open(path) as file:
        start = file.read(PIECE_CHARACTERS).lstrip()
    first_line = start.partition("\n")[0].strip()
    if first_line == "{" or (start.startswith("[") and not re.match(r"\[.*\][ \t]*\n\s*\[", start)):
        yield from _read_json_values(path, in_array=start[0] == "[")
        return
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number}: {error.msg} at column {error.colno}") from None


def _read_json_values(path: Path, in_array: bool) -> Iterator[object]:
    given = 0
    try:
        with _open(path, "rb") as file:
            if _starts_with(path, codecs.BOM_UTF8):
                file.read(len(codecs.BOM_UTF8))
            for record in ijson.items(file, "item" if in_array else "", multiple_values=True, use_float=True):
                yield record
                given += 1
    except ijson.JSONError:  # Python writes NaN into JSON, and only its own parser, which holds the file, reads that
        with _open(path) as file:
            yield from islice(json.load(file) if in_array else [json.load(file)], given, None)


def _read_delimited(path: Path, suffix: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    with _open(path) as file:
        first_line = next((line for line in file if line.strip()), "")
    # In much of the world, a spreadsheet's CSV has semicolons. Some say so in a line before the header.
    stated = re.fullmatch(r"sep=(.)\n", first_line)
    delimiter = stated[1] if stated else max(",;\t|", key=re.sub('"[^"]*"', "", first_line).count)
    delimiter = "\t" if suffix == ".tsv" and ("\t" in first_line or delimiter not in first_line) else delimiter
    is_spaced = f"{delimiter} " in first_line
    quotes_are_text = suffix == ".tsv" and delimiter == "\t" and _quotes_are_text(path)
    with _open(path) as file:
        lines = islice(_split_rows(file, delimiter, is_spaced, quotes_are_text), 1 if stated else 0, None)
        rows = ((number, row) for number, row in lines if any(field.strip() for field in row))
        if not (header := next(rows, (0, []))[1]):
            raise ValueError("it is empty")
        header = [name if name.strip() else f"column{place}" for place, name in enumerate(header, 1)]
        if twice := [name for name in header if header.count(name) > 1]:
            raise ValueError(f"its header has {twice[0]!r} twice")
        for number, row in rows:
            if any(row[len(header) :]):
                raise ValueError(f"line {number} has {len(row)} fields, and the header {len(header)}")
            yield dict(zip(header, row + [""] * len(header), strict=False))


def _split_rows(
    file: IO[str], delimiter: str, is_spaced: bool, quotes_are_text: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and its fields. In `"Quoted" words`, which go on past the quote, quotes are text."""
    separator, spaces = re.escape(delimiter), " *" if is_spaced else ""
    quoted_field = re.compile(rf'(?<![^{separator}]){spaces}("(?:[^"]+|"")*+(?:"([^{separator}\n]*))?)')

    def well_quoted(field: re.Match[str]) -> str:
        text, after_quote = field[1], field[2] or ""
        return '"' + text.replace('"', '""') + '"' if after_quote.strip() else text.removesuffix(after_quote)

    def continued(line: str) -> str:
        """A further line of a row. It starts inside a quoted field, so only the fields after that one are mended."""
        end = field_end.end() if (field_end := re.match(rf'(?:[^"]+|"")*+"(?={separator})', line)) else len(line)
        return line[:end] + quoted_field.sub(well_quoted, line[end:])

    quoting: Literal[0, 3] = csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL
    number = 1
    for line in file:
        lines = chain([line if quotes_are_text else quoted_field.sub(well_quoted, line)], map(continued, file))
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
        try:
            yield number, next(reader)
        except csv.Error as error:
            raise ValueError(f"the row that starts on line {number} has a stray quote ({error})") from None
        number += reader.line_num


def _quotes_are_text(path: Path) -> bool:
    """Whether a TSV's quotes are text. Only spreadsheets quote its fields, and a stray quote must not join rows."""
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
        elif _starts_with(path, b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            for offset in range(0, len(batch), _BATCH_ROWS):
                yield from batch.slice(offset, _BATCH_ROWS).to_pylist()
