"""Data as people save it gives the clean file's sequences, or an error that names the cause."""

import csv
import gzip
import importlib
import io
import json
import tracemalloc

import datasets
import pyarrow.feather
import pytest
import torch

from hf_ladder import LadderError
from hf_ladder.data import files as reading
from hf_ladder.data import sources
from tests.support.sequences import TEXTS, calibrate, turn
from tests.support.tiny import make_tokenizer

COMPRESS = {"gz": gzip.compress, "zst": lambda data: importlib.import_module("compression.zstd").compress(data)}
BOM = "\ufeff"
WITH_NAN = [{"text": text} for text in [*TEXTS[:9], float("nan"), *TEXTS[9:]]]


def lines(key="text", end="\n"):
    return "".join(json.dumps({key: text}) + end for text in TEXTS)


def table(header="text", texts=TEXTS, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows([("id", header), *enumerate(texts)])
    return output.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            COMPRESS.get(name.rpartition(".")[2], bytes)(content.encode(errors="surrogateescape"))
        )
    return folder / next(iter(files)).partition("/")[0]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": BOM + lines(end="\r\n")},
        {"a[1].jsonl": lines(end="\n\n")},
        {"a.jsonl.gz": lines()},
        {"a.JSONL": lines("content")},
        {"a.json": json.dumps([{"text": text} for text in TEXTS], indent=2)},
        {"a.csv": BOM + table("Text")},
        {"a.csv.gz": table(" text ")},
        {"a.tsv": table(delimiter="\t")},
        {"a.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL)},
        {"a.csv": table(delimiter=";")},
        {"a.csv": "sep=;\r\n" + table(delimiter=";")},
        {"a.tsv": table()},
        {"a.csv": table().replace(",", ", ")},
        {"a.json": json.dumps(WITH_NAN)},
        {"a.json": json.dumps(WITH_NAN, indent=2)},
        {"a.jsonl.zst": lines()},
        {"a.json": lines()},
        {"a.json": BOM + json.dumps([{"text": text} for text in TEXTS])},
        {"a.jsonl": "".join(json.dumps({"text": text}, indent=2) + "\n" for text in TEXTS)},
        {"a.jsonl": "".join(json.dumps({("text", "content")[n % 2]: text}) + "\n" for n, text in enumerate(TEXTS))},
        {"a.jsonl": lines()[:-2] + ', "added": {"in": "the last row"}}'},
        {"data/a-blood-test.txt": TEXTS[0], "data/b-train-times.txt": TEXTS[1], "data/c.csv": table(texts=TEXTS[2:])},
        {"a.csv": table(texts=[cell for text in TEXTS for cell in (text, "")])},
        {"a.jsonl": '{"text": null}\n{"text": " "}\n' + lines()},
        {f"data/{number:02}.txt": text for number, text in enumerate(TEXTS)}
        | {"data/README.md": "w9", "data/.hidden.txt": "w9"},
        {"data/0.txt.gz": TEXTS[0], "data/more/rest.csv": table(texts=TEXTS[1:]), "data/z.txt": ""},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_clean_files_sequences(files, tokenizer, tmp_path):
    assert torch.equal(calibrate(write(tmp_path, files), tokenizer).sequences, calibrate(TEXTS, tokenizer).sequences)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data/train.txt": "w5", "data/test.jsonl": lines()}, "several splits"),
        ({"data/ptb.train.txt": "w5", "data/ptb.test.txt": "w5"}, "several splits"),
        ({"data/train/a.txt": "w5", "data/test/b.txt": "w5"}, "several splits"),
        ({"data/notes.txt": "w5 w6", "data/shard-0.tfrecord": lines()}, "shard-0.tfrecord"),
        ({"a.jsonl": json.dumps({"messages": [{"role": "user", "content": [{"type": "image"}]}]})}, "'image'"),
        ({"data/notes.txt": "w5 w6", "data/shard-0.jsonl.xz": lines()}, "shard-0.jsonl.xz"),
        ({"a.csv": "prompt,\nw5,w6 w7\n"}, "column2=answer"),
        ({"a.csv": ",prompt,,\n0,w5,42,\n"}, "column3=answer"),
        ({"a.csv": ",prompt\nw6,w5\n"}, "column1=answer"),
        ({"a.jsonl": lines("story")}, r"text_column to one of \['story'\]"),
        ({"a.jsonl": json.dumps({"messages": [{"role": "user", "utterance": "w5"}]})}, "needs its text in 'content'"),
        ({"a.csv": "text,text\nw5,w6\n"}, "'text' twice"),
        ({"a.csv": 'text\nw5\n"w6\nw7\n'}, "line 3 has a stray quote"),
        ({"a.csv": ""}, r"Cannot read .*a\.csv"),
        ({"a.csv": "text\nw5, w6\nw7\n"}, r"a\.csv.* line 2 has 2 fields"),
        ({"a.csv": "text\nw7\nw5, w6\n"}, r"a\.csv.* line 3 has 2 fields"),
        ({"a.txt": "w5 é".encode("utf-16").decode(errors="surrogateescape")}, r"Cannot read .*a\.txt as a UTF-8"),
        ({"a.docx": "w5"}, r"Cannot read .*a\.docx.* must end in"),
        ({"data/a.png": "w5"}, "holds no file"),
        ({"data/wiki.train.jsonl": lines(), "data/c4-validation.jsonl": lines()}, "several splits"),
        ({"data/a.txt": "w5", "data/b.jsonl": '{"text": "w5"}\n{oops\n'}, r"b\.jsonl"),
    ],
)
def test_an_error_names_the_cause(files, message, tokenizer, tmp_path):
    with pytest.raises(LadderError, match=message):
        calibrate(write(tmp_path, files), tokenizer)


@pytest.mark.parametrize("column", ["text", "messages"])
def test_every_container_gives_the_same_sequences(column, tokenizer, tmp_path):
    documents = TEXTS if column == "text" else [[turn("user", text)] for text in TEXTS]
    data = datasets.Dataset.from_dict({column: documents, "url": ["x"] * len(TEXTS)})
    splits = datasets.DatasetDict(train=data, test=data.select([0]))
    data.to_parquet(tmp_path / "a.parquet")
    data.to_json(tmp_path / "a.jsonl")
    data.save_to_disk(tmp_path / "one")
    splits.save_to_disk(tmp_path / "both")
    pyarrow.feather.write_feather(data.data.table, tmp_path / "indexed.arrow")
    expected = calibrate(documents, tokenizer).sequences
    for source in (data, splits, *tmp_path.iterdir(), *tmp_path.glob("one/*.arrow"), str(tmp_path / "a.jsonl")):
        assert torch.equal(calibrate(source, tokenizer).sequences, expected), source
    assert torch.equal(calibrate(data.rename_column(column, "tale"), tokenizer, text_column="tale").sequences, expected)


@pytest.mark.parametrize(
    ("texts", "quoting"),
    [
        (['"An open quote', "None at all", '"Honey," she said.'], {"quoting": csv.QUOTE_NONE, "quotechar": None}),
        (['"An open quote', "None at all", 'It is five inches: 5"'], {"quoting": csv.QUOTE_NONE, "quotechar": None}),
        (['She said "no".', "Two\nlines"], {}),
    ],
)
def test_only_a_spreadsheets_quotes_join_the_lines_of_a_tsv(texts, quoting, tmp_path):
    path = write(tmp_path, {"a.tsv": table(texts=texts, delimiter="\t", **quoting)})
    assert list(sources.open_source(path, None, None)) == texts


@pytest.mark.parametrize("separator", [",", ";", ", "])
def test_a_csv_field_may_open_with_a_quoted_word(separator, tmp_path):
    fields = {
        '"Quoted" words begin this': '"Quoted" words begin this',
        '"Yes, sir" she said': '"Yes, sir" she said',
        '"One; ""two"" and\n""three"" lines"': 'One; "two" and\n"three" lines',
        '"Padded" ': "Padded",
        'Five inches: 5"': 'Five inches: 5"',
    }
    for order in (1, -1):
        sequences = [["id", "text"], *(["7", field] for field in fields)]
        path = write(tmp_path, {"a.csv": "".join(separator.join(sequence[::order]) + "\n" for sequence in sequences)})
        assert list(sources.open_source(path, None, None)) == list(fields.values())


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('prompt,answer\n"One\nand ""two""","Yes" he said\n', ['One\nand "two"', '"Yes" he said']),
        ('prompt,input,answer\n"a\nb","c\nd","Yes" he said\n', ["a\nb\n\nc\nd", '"Yes" he said']),
        (",prompt,context,answer\n0,Why?,NaN,So.\n", ["Why?", "So."]),
    ],
)
def test_a_csv_row_is_a_prompt_and_its_answer(content, texts, tmp_path):
    [chat] = sources.open_source(write(tmp_path, {"a.csv": content}), None, None)
    assert [message["content"] for message in chat.messages] == texts


@pytest.mark.parametrize("name", ["paper.pdf", "notes.docx", "scan.png", "backup.zip", "backup.tar.xz", "dump.sql.bz2"])
def test_other_files_in_a_folder_are_named_and_passed_over(name, tokenizer, tmp_path, caplog):
    folder = write(tmp_path, {"data/a.jsonl": lines(), f"data/{name}": lines() * 9})
    assert torch.equal(calibrate(folder, tokenizer).sequences, calibrate(TEXTS, tokenizer).sequences)
    assert name in caplog.text


def test_the_template_gets_the_tools_and_no_null_content():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{% for tool in tools %}{{ tool.name }} {% endfor %}{% for m in messages %}{{ m.content + ' ' }}"
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0].name }} {% endif %}{% endfor %}"
    )
    messages = [turn("user", "w5"), turn("assistant", None) | {"tool_calls": [{"name": "w7"}]}]
    data = datasets.Dataset.from_list([{"tools": [{"name": "w9"}], "messages": messages}])
    assert calibrate(data, tokenizer, num_samples=1, seq_len=3).sequences.tolist() == [[9, 5, 7]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["large.jsonl", "large.json", "large.txt", "large.csv"])
def test_a_large_file_is_sampled_throughout_but_not_held(name, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LEAST_HELD_CHARACTERS", 400_000)
    monkeypatch.setattr(reading, "WHOLE_TEXT_CHARACTERS", 200_000)
    texts = [f"w{10 + number // 100} " * 1000 for number in range(5000)]
    records = [{"text": text} for text in texts]
    forms = {"jsonl": "\n".join(map(json.dumps, records)), "json": json.dumps(records), "txt": "".join(texts)}
    path = write(tmp_path, {name: forms.get(name.partition(".")[2]) or table(texts=texts)})
    tracemalloc.start()
    documents = list(sources.open_source(path, None, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5
    assert max(int(document.split()[1][1:]) for document in documents) > 30
