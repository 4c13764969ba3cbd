import copy
import json
import math
import random
import sys
from pathlib import Path

import datasets
import evaluate
import numpy
import pytest
import torch
import transformers
from lm_eval.__main__ import cli_evaluate

import hf_ladder
from hf_ladder import LadderError, MetricCriterion, TaskCriterion, evaluate_ladder, load_ladder
from hf_ladder.cli import main
from tests.support.distilling import distil
from tests.support.tasks import write_paper_tasks, write_task
from tests.support.tiny import DEVICE, QUICK, log_loss, make_ids, make_model, make_texts, prune, same_bits, snapshot


@pytest.fixture
def family(workspace):
    assert main("prune base --output family --sparsities 0.3 0.6 --num-samples 4 --dtype float32".split()) == 0
    return "family"


@torch.no_grad()
def plain_loop(model, tokenizer, text, length):
    ids = tokenizer(text, return_tensors="pt").input_ids
    windows = [ids[:, start : start + length] for start in range(0, ids.shape[1] - length + 1, length)]
    return sum(model(window, labels=window).loss.item() for window in windows) / len(windows), len(windows)


@pytest.mark.slow
def test_loss_equals_a_plain_loop(family, tokenizer, capsys):
    assert (
        main("eval family --data text.txt --seq-len 13 --batch-size 4 --paper-windows --output scores.json".split())
        == 0
    )
    assert "dense" in capsys.readouterr().out
    rows = json.loads(Path("scores.json").read_text())["losses"]
    dense = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    for row, model in zip(rows, [dense, load_ladder(family, 0.3), load_ladder(family, 0.6)], strict=True):
        loss, windows = plain_loop(model, tokenizer, Path("text.txt").read_text(), 13)
        assert (row["loss"], row["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-5)
        assert (row["data"], row["tokens"]) == ("text.txt", 12 * windows)
    assert [row["sparsity"] for row in rows] == [0, 0.3, 0.6]
    assert not load_ladder(family).ladder.report["evaluation"]["losses"]
    assert main("export family --sparsity 0.6 --output plain".split()) == 0
    (row,) = evaluate_ladder("plain", "text.txt", seq_len=13, paper_windows=True).losses
    assert (row["sparsity"], row["loss"]) == pytest.approx((0.6, rows[2]["loss"]), rel=1e-5)


def test_the_papers_corpora(tokenizer, monkeypatch):
    texts, asked = make_texts(1200, 3), []

    def load_dataset(name, subset, streaming, data_files=None):
        asked.append((name, subset, data_files and data_files["test"].rpartition("/")[2]))
        return {"train": None, "test": datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    rows = evaluate_ladder(make_model(), seq_len=8, tokenizer=tokenizer, batch_size=256, paper_windows=True).losses
    assert {row["data"]: row["tokens"] // 7 for row in rows} == {"wikitext2": 450, "ptb": 450, "c4": 256}
    assert asked == [
        ("Salesforce/wikitext", "wikitext-2-raw-v1", None),
        ("text", None, "ptb.test.txt"),
        ("allenai/c4", None, "c4-validation.00000-of-00008.json.gz"),
    ]


def test_scoring_leaves_the_model_and_keeps_earlier_results(tokenizer, caplog):
    model = prune(make_model(dtype=torch.float16)).train()
    model.ladder.select(0.3)
    before = snapshot(model)
    evaluate_ladder(model, {"a": make_ids(), "b": make_texts()}, tokenizer=tokenizer)
    evaluate_ladder(model, {"a": make_ids(3)}, sparsities=[0.6])
    assert same_bits(snapshot(model), before)
    assert model.training
    assert "is left out" in caplog.text
    evaluate_ladder(model, {"a": make_ids(3)}, sparsities=[0.6])
    found = [
        (row["sparsity"], row["tokens"]) for row in model.ladder.report["evaluation"]["losses"] if row["data"] == "a"
    ]
    assert found == [(0.3, 66), (0.6, 66), (0.6, 33)]


@pytest.mark.slow
def test_the_dense_model_in_another_dtype_and_namesake_files(family):
    for folder in ("first-secret", "second-secret"):
        Path(folder).mkdir()
        Path(folder, "test.txt").write_text(Path("text.txt").read_text())
    assert main("eval family --data first-secret/test.txt second-secret/test.txt --dtype float16 --save".split()) == 0
    assert [row["sparsity"] for row in load_ladder(family).ladder.report["evaluation"]["losses"]] == [
        0,
        0,
        0.3,
        0.3,
        0.6,
        0.6,
    ]
    assert "secret" not in Path("family/README.md").read_text()


def test_scores_do_not_outlive_the_weights_that_they_describe(tmp_path):
    model = prune()
    evaluate_ladder(model, make_ids(), dense_model=False)
    model.bfloat16().ladder.save_pretrained(tmp_path / "same")
    model.model.norm.weight.data *= 2
    model.ladder.save_pretrained(tmp_path / "changed")
    same, changed = (load_ladder(tmp_path / name).ladder.report for name in ("same", "changed"))
    assert same["evaluation"]["losses"]
    assert not changed["evaluation"]["losses"]
    assert changed["fine_tuned"]


@pytest.mark.slow
def test_accuracies_equal_the_stock_command(family, monkeypatch):
    write_task(Path("tasks"))
    results = evaluate_ladder(family, tasks="choice", include_path="tasks", sparsities=[0.6], limit=30)
    assert main("export family --sparsity 0.6 --output plain".split()) == 0
    # Indexing the built-in tasks would take most of this test's time.
    monkeypatch.setattr("lm_eval.tasks.TaskManager.__init__.__defaults__", (None, None, False, None))
    command = f"lm_eval --model hf --model_args pretrained=plain --device {DEVICE} --tasks choice --include_path tasks"
    monkeypatch.setattr(sys, "argv", f"{command} --limit 30 --output_path stock".split())
    cli_evaluate()
    stock = json.loads(next(Path("stock").rglob("results*.json")).read_text())["results"]["choice"]
    ours = {row["metric"]: (row["value"], row["stderr"]) for row in results.tasks if row["sparsity"] == 0.6}
    assert ours == {metric: (stock[f"{metric},none"], stock[f"{metric}_stderr,none"]) for metric in ("acc", "acc_norm")}
    assert 0 < stock["acc,none"] < 1


def test_the_papers_seven_tasks(tokenizer, tmp_path):
    write_paper_tasks(tmp_path)
    state, model = (random.getstate(), torch.get_rng_state()), make_model(max_position_embeddings=64)
    torch.set_rng_state(state[1])
    *rows, mean = evaluate_ladder(model, tasks="paper", task_data=tmp_path, tokenizer=tokenizer, batch_size=16).tasks
    assert random.getstate() == state[0]
    assert torch.equal(torch.get_rng_state(), state[1])
    assert len(rows) == 7
    assert {row["task"] for row in rows if row["metric"] == "acc"} == {"boolq", "winogrande"}
    assert mean["value"] == pytest.approx(sum(row["value"] for row in rows) / 7)
    assert 0 < mean["stderr"] == pytest.approx(math.sqrt(sum(row["stderr"] ** 2 for row in rows)) / 7)


def test_the_metric_in_compute_metrics(tmp_path):
    metric, sequences = evaluate.load(hf_ladder.METRIC_PATH), make_ids(8)
    data = [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < 4, -100)} for ids in sequences]
    results = transformers.Trainer(
        make_model(),
        transformers.TrainingArguments(str(tmp_path), use_cpu=DEVICE == "cpu", per_device_eval_batch_size=4),
        compute_metrics=lambda found: metric.compute(predictions=found.predictions, references=found.label_ids),
        preprocess_logits_for_metrics=hf_ladder.label_log_probabilities,
    ).evaluate(data)
    stock = make_model()(sequences.to(DEVICE), labels=torch.stack([each["labels"] for each in data]).to(DEVICE)).loss
    assert results["eval_tokens"] == 64
    assert results["eval_perplexity"] == pytest.approx(stock.exp().item(), rel=1e-5)


def test_a_metric_or_a_task_as_the_criterion(tokenizer, tmp_path):
    settings = {"search": "exact", "backend": "magnitude", "sparsities": 0.2, "target_modules": ["down_proj"]}
    criterion = MetricCriterion(evaluate.load(hf_ladder.METRIC_PATH), make_ids(), "perplexity", greater_is_better=False)
    assert criterion(make_model()) == pytest.approx(math.exp(log_loss(make_model(), make_ids())), rel=1e-5)
    assert same_bits(
        prune(criterion=criterion, **settings).ladder.masks(), prune(criterion="perplexity", **settings).ladder.masks()
    )

    task = TaskCriterion(str(write_task(tmp_path)), tokenizer, batch_size=64)
    model = prune(criterion=task, **settings)
    run = model.ladder.report["runs"][0]
    assert run["settings"]["greater_is_better"]
    assert run["settings"]["criterion"] == "callable:choice:acc"
    assert task(make_model()) - task(copy.deepcopy(model)) == pytest.approx(
        sum(step["damage"] for step in run["steps"])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "does not exist"),
        ("--data text.txt --seq-len 64", "exceed the model's context"),
        ("--data text.txt --seq-len 1", "at least 2"),
        ("--data text.txt --sparsities 0.5", "not a rung"),
        ("--data text.txt text.txt", "same name"),
        ("--tasks paper --task-data base", "has no arc_easy.jsonl"),
        ("--data text.txt --output base", "is a folder"),
    ],
)
def test_mistakes(family, flags, message, capsys):
    assert main(f"eval family {flags}".split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("document", ["", "w5 " * 100_000], ids=["empty documents", "long documents"])
def test_an_endless_source_is_cut_or_refused(document, tokenizer):
    cut = evaluate_ladder(make_model(), iter(lambda: "w5 w6", None), max_windows=2, tokenizer=tokenizer)
    assert cut.losses[0]["tokens"] == 62
    with pytest.raises(LadderError, match="too large to score whole"):
        evaluate_ladder(make_model(), iter(lambda: document, None), tokenizer=tokenizer)


def test_a_wrong_setting_is_named_before_the_model_loads(tmp_path):
    with pytest.raises(LadderError, match="seq_len must be at least 2"):
        evaluate_ladder(tmp_path / "no such model", seq_len=1)


def test_a_folder_does_not_change_what_a_corpus_name_means(tokenizer, tmp_path, monkeypatch, caplog):
    def load_dataset(name, subset, streaming, data_files=None):
        if name != "Salesforce/wikitext":
            raise ConnectionError("unreachable")
        return {"train": [{"text": "w5 " * 99}], "test": [{"text": "w6 " * 7}]}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    Path("wikitext2").mkdir()
    Path("wikitext2/own.txt").write_text("w7 " * 14)
    for data, tokens in (("wikitext2", 7), ("./wikitext2", 14), (None, 7)):
        (row,) = evaluate_ladder(make_model(), data, seq_len=8, tokenizer=tokenizer).losses
        assert row["tokens"] == tokens
    assert "ptb is left out" in caplog.text
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_list(rows) for name, rows in load_dataset("Salesforce/wikitext", 0, 0).items()}
    )
    assert evaluate_ladder(make_model(), splits, seq_len=8, tokenizer=tokenizer).losses[0]["tokens"] == 7


def test_every_window_has_the_start_token(tokenizer):
    model, words = make_model(), make_ids(3, 7).clamp(min=4)
    windows = torch.nn.functional.pad(words, (1, 0), value=tokenizer.bos_token_id)
    (row,) = evaluate_ladder(model, [tokenizer.decode(words.flatten())], seq_len=8, tokenizer=tokenizer).losses
    assert row["loss"] == pytest.approx(log_loss(model, windows), rel=1e-5)


def test_documents_without_spaces_are_not_taken_for_hub_ids(tokenizer):
    assert evaluate_ladder(make_model(), ["今天天气很好", "我们去公园"], seq_len=3, tokenizer=tokenizer).losses


def test_an_unrelated_model_is_not_shown_as_the_dense_one():
    family, plain = prune(**QUICK), make_model()
    plain.load_state_dict(family.state_dict())
    for model in (family, plain):
        with pytest.raises(LadderError, match="not the model that this one was pruned from"):
            evaluate_ladder(model, make_ids(), dense_model=make_model(seed=1))
        assert evaluate_ladder(model, make_ids(), dense_model=make_model()).losses[-1]["kl"] > 0
    with pytest.raises(LadderError, match="is not dense"):
        evaluate_ladder(plain, make_ids(), dense_model=plain)


def test_sparsities_from_arange_name_their_rungs_everywhere(tmp_path):
    rungs = numpy.arange(0.1, 0.4, 0.1)
    model = prune(sparsities=rungs, **QUICK)
    assert model.ladder.sparsities == (0.1, 0.2, 0.3, 0.4)
    distil(model, make_model(), make_ids(16), tmp_path, sparsities=rungs[2:], max_steps=2)
    assert len(evaluate_ladder(model, make_ids(), sparsities=rungs[2:], dense_model=False).losses) == 2
