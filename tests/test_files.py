"""Data as people save it gives the clean file's rows, or an error that names the cause."""

import csv
import gzip
import io
import json

import datasets
import pytest
import torch

from hf_ladder import LadderError

from .test_calibration import TEXTS, calibrate

BOM = "\ufeff"


def lines(key="text", end="\n"):
    return "".join(json.dumps({key: text}) + end for text in TEXTS)


def table(header="text", rows=TEXTS, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([("id", header), *enumerate(rows)])
    return output.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(content.encode()))
    return folder / next(iter(files)).partition("/")[0]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": BOM + lines(end="\r\n")},
        {"a.jsonl": lines(end="\n\n")},
        {"a.jsonl.gz": lines()},
        {"a.JSONL": lines("content")},
        {"a.json": json.dumps([{"text": text} for text in TEXTS], indent=2)},
        {"a.csv": BOM + table("Text")},
        {"a.csv.gz": table(" text ")},
        {"a.tsv": table(delimiter="\t")},
        {"a.csv": table(rows=[row for text in TEXTS for row in (text, "")])},
        {"a.jsonl": '{"text": null}\n{"text": " "}\n' + lines()},
        {f"data/{number:02}.txt": text for number, text in enumerate(TEXTS)}
        | {"data/README.md": "w9", "data/.hidden.txt": "w9"},
        {"data/0.txt.gz": TEXTS[0], "data/more/rest.csv": table(rows=TEXTS[1:]), "data/z.txt": ""},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_clean_files_rows(files, tokenizer, tmp_path):
    assert torch.equal(calibrate(write(tmp_path, files), tokenizer).rows, calibrate(TEXTS, tokenizer).rows)


def test_chats_in_parquet_and_json_lines(tokenizer, tmp_path):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    for suffix, save in (("parquet", datasets.Dataset.to_parquet), ("jsonl", datasets.Dataset.to_json)):
        save(datasets.Dataset.from_dict({"messages": chats}), tmp_path / f"chats.{suffix}")
        assert torch.equal(calibrate(tmp_path / f"chats.{suffix}", tokenizer).rows, calibrate(chats, tokenizer).rows)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": table(delimiter=";")}, "separated by commas"),
        ({"a.jsonl": lines("story")}, r"text_column to one of \['story'\]"),
        ({"a.docx": "w5"}, "must end in"),
        ({"data/a.png": "w5"}, "holds no file"),
        ({"data/wiki.train.jsonl": lines(), "data/c4-validation.jsonl": lines()}, "several splits"),
        ({"data/a.txt": "w5", "data/b.jsonl": '{"text": "w5"}\n{oops\n'}, r"b\.jsonl"),
    ],
)
def test_an_error_names_the_cause(files, message, tokenizer, tmp_path):
    with pytest.raises(LadderError, match=message):
        calibrate(write(tmp_path, files), tokenizer)
