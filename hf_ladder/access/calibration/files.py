"""Reading local files and folders of them."""

import glob
import gzip
import re
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import LadderError

_BUILDERS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_TEXTS = (".txt", ".text", ".md")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")
SUFFIXES = (*_TEXTS, *_BUILDERS)


def read_path(path: Path) -> list[Sequence[Any]]:
    """One table of records for each file."""
    if not path.is_dir():
        return [_read_file(path)]
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        raise LadderError(f"{path} was written by save_to_disk: pass datasets.load_from_disk(...) of it instead.")
    visible = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith((".", "__")) for part in file.relative_to(path).parts)
    ]
    files = [file for file in visible if _suffix(file) in SUFFIXES and file.stem.lower() not in ("readme", "license")]
    if not files:
        raise LadderError(f"The folder {path} holds no file that ends in {', '.join(SUFFIXES)}.")
    splits = {split for file in files for split in _SPLIT.findall(file.relative_to(path).as_posix().lower())}
    if len(splits) > 1:
        raise LadderError(f"The folder {path} holds several splits ({', '.join(sorted(splits))}): name the one to use.")
    return [_read_file(file) for file in files if file.stat().st_size]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path) -> Sequence[Any]:
    suffix = _suffix(path)
    if suffix not in SUFFIXES:
        raise LadderError(f"Cannot read {path}: a data file must end in {', '.join(SUFFIXES)}, and may add .gz.")
    try:
        return [_read_text(path)] if suffix in _TEXTS else _read_table(path, suffix)
    except Exception as error:  # each reader has its own errors for a malformed file
        cause = str(error.__cause__ or error).strip() or "it is empty"
        encoding = "" if suffix == ".parquet" else "UTF-8 "
        hint = " (It needs a header row, commas between fields, and quotes around text.)" if suffix == ".csv" else ""
        raise LadderError(f"Cannot read {path} as a {encoding}{suffix} file: {cause}{hint}") from error


def _read_text(path: Path) -> str:
    # datasets would cut a text into lines, or keep its carriage returns.
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        text = file.read()
    if "\0" in text:
        raise ValueError("it holds NUL bytes")
    return text


def _read_table(path: Path, suffix: str) -> Sequence[Any]:
    import datasets

    options = {}
    if _BUILDERS[suffix] == "csv":
        # Left to itself, pandas reads the text "NA" as missing, and shifts a row with a field too many.
        options = {"keep_default_na": False, "index_col": False, "sep": "\t" if suffix == ".tsv" else ","}
    # A throwaway cache, so that no copy of the user's text is left behind.
    with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings():
        warnings.filterwarnings("error", "Length of header")
        reader = getattr(datasets.Dataset, f"from_{_BUILDERS[suffix]}")
        return reader(glob.escape(str(path)), cache_dir=cache, keep_in_memory=True, **options)
