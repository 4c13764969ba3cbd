"""The card, the plots and `inspect`."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from hf_ladder import evaluate_ladder, load_ladder
from hf_ladder.cli import main
from hf_ladder.display import plots
from tests.support.tasks import write_task
from tests.support.tiny import block_matrices, make_ids, make_model, prune, run_snippet


def run(command):
    assert main(command.split()) == 0


@pytest.mark.slow
@pytest.mark.plots
def test_a_whole_card(workspace):
    Path("base/README.md").write_text("---\nlicense: gemma\n---\n")
    write_task(Path("tasks"))
    run("prune base --output pruned --sparsities 0.3 0.6 --calibration text.txt")
    run("distill pruned --output family --data text.txt --seq-len 12 --max-steps 4")
    run("eval family --data text.txt --tasks tasks/choice.yaml --limit 20 --batch-size 16 --save")
    card, report = ModelCard.load("family/README.md"), load_ladder("family").ladder.report
    assert (card.data.license, card.data.base_model) == ("gemma", None)
    assert "apache" not in card.content.lower()
    results = {(each.dataset_name, each.metric_name): each.metric_value for each in card.data.eval_results}
    assert results["text.txt", "loss at 60% sparsity"] == round(report["evaluation"]["losses"][-1]["loss"], 4)
    assert ("choice", "acc at 30% sparsity") in results
    assert "--limit 20" in card.text
    for name in plots.PLOTS.keys() - {"size"}:  # which only a quantized family has
        assert f"(ladder-plots/{name}.png)" in card.text
        assert Path(f"family/ladder-plots/{name}.png").stat().st_size > 5000
    assert str(workspace) not in card.content + json.dumps(report)
    assert run_snippet(card.text).ladder.sparsity == 0.6
    run("plot family pruned --output pictures")
    assert len(list(Path("pictures").iterdir())) == 4


def test_an_unknown_licence_is_not_replaced_by_ours(tmp_path):
    prune().ladder.save_pretrained(tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.license is None
    assert "look it up" in card.text


@pytest.mark.slow
@pytest.mark.plots
def test_names_stay_text(tmp_path, monkeypatch):
    nasty = '<img src=x> [a](http:x) `b` *c* | $\\d$ {{7*7}} "); print(1 #'
    monkeypatch.chdir(tmp_path)
    model = prune()
    model.ladder.report["model"]["origin"]["name"] = nasty + "\n# heading"
    model.ladder.report["runs"][0]["calibration"]["source"] = nasty
    evaluate_ladder(model, {nasty: make_ids()}, dense_model=False)
    model.ladder.save_pretrained(nasty)
    card = ModelCard.load(Path(nasty, "README.md"))
    page = MarkdownIt().enable("table").render(card.text)
    shown = nasty.replace("<", "&lt;").replace(">", "&gt;").replace('"', "&quot;")
    assert page.count(shown) == 4
    assert "<img src=x" not in page
    assert page.count("<h1>") == 1
    assert run_snippet(card.text).ladder.sparsities == (0.3, 0.6)


def test_a_card_of_ones_own_is_kept(tmp_path):
    model = prune()
    model.ladder.save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("mine")
    model.ladder.save_pretrained(tmp_path, overwrite=True)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_the_plots_show_the_reports_figures():
    models = {"a": prune(), "b": prune(allocation="uniform")}
    for model in models.values():
        evaluate_ladder(model, make_ids(), dense_model=make_model())
    reports = {label: model.ladder.report for label, model in models.items()}
    drawn = [list(line.get_ydata()) for line in plots.loss_plot(reports).axes[0].lines]
    assert all([row["loss"] for row in report["evaluation"]["losses"]] in drawn for report in reports.values())
    cells = plots.allocation_plot(reports).axes[1].images[0].get_array()
    mask = models["a"].ladder.masks(0.6)["model.layers.1.self_attn.k_proj.weight"]
    assert cells.shape == (7, 2)
    assert cells[1, 1] == pytest.approx(100 * (~mask).float().mean().item())
    assert plots.accuracy_plot(reports) is None
    assert plots.distillation_plot(reports) is None


def test_inspect_compares_checkpoints_of_other_tools(workspace, capsys):
    zeros = []
    for name, share in (("first", 0.3), ("second", 0.5)):
        model = make_model(seed=len(name))
        for matrix in block_matrices(model).values():
            matrix.data *= torch.rand_like(matrix) > share
        zeros.append(torch.cat([matrix.flatten() == 0 for matrix in block_matrices(model).values()]))
        model.save_pretrained(name)
    run("inspect second first --json")
    first, second = json.loads(capsys.readouterr().out)
    assert first["masked"] == zeros[0].sum()
    assert first["model_sparsity"] == first["masked"] / model.num_parameters()
    assert second["nesting_violations"] == (zeros[0] & ~zeros[1]).sum() > 0
    family = prune()
    family.ladder.save_pretrained("family")
    family.ladder.export("plain")
    run("inspect family plain --json")
    assert [row["nesting_violations"] for row in json.loads(capsys.readouterr().out)] == [None, 0, 0]
