"""A rung is named as it was asked for, and found, saved, shown and published under that name."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from hf_ladder import LadderError, bench_ladder, evaluate_ladder, load_ladder
from tests.support.distilling import distil
from tests.support.quantizing import quantize, wide_model
from tests.support.tiny import QUICK, make_ids, make_model, prune, run, run_snippet, same_bits, same_rungs, snapshot

RELEASED = Path(__file__).parent / "format-2"
SIZES = ("0.1MB", "4bpw", "2.6bpw")
#: The names of the stored families' rungs, and the sparsities that 0.3.0 knew them by.
OLD_NAMES = {"sized": {"24KB": 0.01, "4bpw": 0.02, "2.6bpw": 0.66}, "patterns": {0: 0.0, "2:4": 0.5, "1:4": 0.75}}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sized")
    prune(wide_model(), sparsities=(), sizes=["2.6 bpw", "4bpw", "0.1MB"], seeded_rows=0).ladder.save_pretrained(folder)
    return folder


@pytest.fixture
def sized(made, tmp_path, monkeypatch):
    """A folder in the working one. Its first two rungs have the sparsity 0."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(made, Path("sized"))


def edit_report(folder, change):
    report = json.loads((folder / "ladder_report.json").read_text())
    change(report)
    (folder / "ladder_report.json").write_text(json.dumps(report))


def test_two_rungs_may_have_one_sparsity_and_are_told_apart_by_name(sized):
    model = load_ladder(sized)
    ladder = model.ladder
    assert (ladder.rungs, ladder.sparsities[:2], ladder.rung) == (SIZES, (0, 0), "2.6bpw")
    assert 100_000 >= ladder.size("0.1MB") > ladder.size("4bpw") > ladder.size()
    assert all(mask.all() for mask in ladder.masks("4bpw").values())
    weights = []
    for name, spellings in {"0.1MB": ["100 kb", 100_000], "4bpw": ["4.0 BPW"], "2.6bpw": [ladder.sparsity]}.items():
        for spelling in spellings:
            ladder.select(spelling)
            assert ladder.rung == name
            assert same_bits(snapshot(model), snapshot(load_ladder(sized, rung=spelling)))
        weights.append(snapshot(model))
    assert not same_bits(*weights[:2])
    for ask in (ladder.select, ladder.size, ladder.visiting, lambda rung: load_ladder(sized, rung)):
        with pytest.raises(LadderError, match=r"Several.*\['0.1MB', '4bpw'\]"):
            ask("0%")
        with pytest.raises(LadderError, match=r"not a rung.*'2.6bpw'"):
            ask("3 bits")


def test_patterns_are_names_and_the_released_keywords_stay(tmp_path):
    model, other = prune(sparsities=["2:4", 0, "1:4"], backend="magnitude"), make_model()
    ladder = model.ladder
    assert (ladder.rungs, ladder.sparsities) == ((0, "2:4", "1:4"), (0, 0.5, 0.75))
    ladder.save_pretrained(tmp_path)
    assert not any(set(path.name) & set('<>:"|?*') for path in tmp_path.rglob("*"))
    assert load_ladder(tmp_path, sparsity="50%").ladder.rung == "2:4"
    ladder.apply_masks(other, sparsity=0.5)
    with ladder.visiting(sparsity=0.5):
        assert same_bits(snapshot(model), snapshot(other))
        assert ladder.size(sparsity=0.75) < ladder.size() == ladder.size(rung="2 : 4")
    with pytest.raises(LadderError, match="only one"):
        ladder.select("2:4", sparsity=0.5)


def test_the_default_rung_is_kept_for_as_long_as_it_exists(tmp_path):
    model = prune(**QUICK)
    assert model.ladder.default == 0.6
    with pytest.raises(LadderError, match="not a rung"):
        model.ladder.default = 0.5
    model.ladder.default = "30%"
    distil(model, make_model(), make_ids(16), tmp_path / "run", max_steps=2)
    prune(model, sparsities=[0.7], **QUICK)
    quantize(copy.deepcopy(model)).ladder.save_pretrained(tmp_path / "family")
    loaded = load_ladder(tmp_path / "family").ladder
    assert (loaded.rungs, loaded.rung, loaded.default) == ((0.3, 0.6, 0.7), 0.3, 0.3)
    loaded.default = None
    model.ladder.adopt_weights()
    assert loaded.default == model.ladder.default == 0.7


def test_the_command_prunes_on_from_the_last_rung_whatever_the_default(saved_family):
    model = load_ladder(saved_family)
    model.ladder.default = 0.3
    model.ladder.save_pretrained(saved_family, overwrite=True)
    for number, (flag, rungs) in enumerate({"": (0.3, 0.6, 0.8), "--from-rung 30%": (0.3, 0.8)}.items()):
        assert run(f"prune family {flag} --sparsities 0.8 --allocation uniform --num-samples 4 --output {number}") == 0
        assert load_ladder(str(number)).ladder.rungs == rungs


@pytest.mark.plots
def test_results_tables_and_the_card_go_by_name(sized, capsys):
    model = load_ladder(sized)
    for rungs in (["4bpw"], ["2.6bpw", "100KB"]):
        found = evaluate_ladder(model, make_ids(), rungs=rungs, dense_model=wide_model()).losses
    assert [(row["rung"], row["sparsity"]) for row in found[:2]] == [(None, 0), ("0.1MB", 0)]
    assert found[0]["kl"] == 0 < found[1]["kl"]
    assert [row["rung"] for row in model.ladder.report["evaluation"]["losses"]] == [None, *SIZES]
    model.ladder.save_pretrained("scored")
    assert run("inspect scored") == run("export scored --rung 100kb --output plain") == 0
    lines = [line.split()[0] for line in capsys.readouterr().out.partition("Loss in nats")[2].splitlines()[2:6]]
    assert lines == ["dense", *SIZES]
    card = ModelCard.load("scored/README.md")
    assert {f"loss at {name}" for name in SIZES} < {result.metric_name for result in card.data.eval_results}
    assert f"Start with the {run_snippet(card.text).ladder.rung} rung" in card.text
    plain = transformers.AutoModelForCausalLM.from_pretrained("plain")
    assert same_bits(snapshot(plain), snapshot(load_ladder(sized, "0.1MB")))


@pytest.mark.slow
def test_speed_rows_have_names(sized):
    rows = bench_ladder(sized, rungs=["4bpw"], new_tokens=2, prompt_tokens=2, repeats=1)
    assert [(row["rung"], row["sparsity"]) for row in rows] == [(None, None), ("4bpw", 0)]


@pytest.mark.parametrize("name", ["../4bpw", "<b>", "4bpw\n", "2:4", 0.5, "100KB", "0.1MB", None, "1e999999999"])
def test_a_name_that_no_run_gives_is_refused(name, sized):
    edit_report(sized, lambda report: report["rungs"][1].update(rung=name))
    with pytest.raises(LadderError, match="damaged"):
        load_ladder(sized)


@pytest.mark.parametrize("kind", OLD_NAMES)
def test_the_rungs_of_format_2_get_their_names_from_its_report(kind, tmp_path):
    """The stored families must never be made again: they stand for those that users have saved."""
    expected, names = load_file(RELEASED / "expected-named.safetensors"), OLD_NAMES[kind]
    model = load_ladder(RELEASED / kind)
    assert dict(zip(model.ladder.rungs, model.ladder.sparsities, strict=True)) == names
    for key, weight in expected.items():
        family, sparsity, tensor = key.split()
        if family == kind:
            model.ladder.select(sparsity)
            assert torch.equal(model.get_parameter(tensor), weight)
    report, old = model.ladder.report, json.loads((RELEASED / kind / "ladder_report.json").read_text())
    assert [row["rung"] for row in report["speed"]] == [None, *names]
    assert [row["rung"] for row in report["evaluation"]["losses"]] == [None, *filter(None, names)]
    assert [row["loss"] for row in report["evaluation"]["losses"]] == [r["loss"] for r in old["evaluation"]["losses"]]
    assert [row["rung"] for each in report["distillations"] for row in each["rungs"]] == (
        list(names) if kind == "patterns" else []
    )
    model.ladder.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "ladder.json").read_text())["format_version"] == 3
    assert same_rungs(load_ladder(tmp_path), model)
    assert load_ladder(tmp_path).ladder.report == report


def test_an_old_family_takes_new_results_in_place_even_with_one_size_twice(tmp_path):
    folder = shutil.copytree(RELEASED / "sized", tmp_path / "old")
    edit_report(folder, lambda report: report["rungs"][1]["codes"].update(fits="24000B"))
    assert run(f"bench {folder} --rungs 2% --new-tokens 2 --prompt-tokens 2 --repeats 1 --save") == 0
    ladder = load_ladder(folder).ladder
    assert (ladder.rungs, ladder.report["speed"][-1]["rung"]) == (("24KB", 0.02, "2.6bpw"), 0.02)


def test_plain_branches_keep_their_spelling_and_old_ones_are_brought_up_to_date(hub, sized):
    def served(branch):
        return snapshot(transformers.AutoModelForCausalLM.from_pretrained("me/family", revision=branch))

    patterns = load_ladder(RELEASED / "patterns")
    patterns.ladder.push_to_hub("me/family", plain_rungs=["2:4"])
    assert b"loss at 50% sparsity" in hub.files("me/family", "sparsity-0.5")["README.md"]
    prune(sparsities=[0.02], **QUICK).ladder.push_to_hub("me/family", plain_rungs=[0.02])
    load_ladder(RELEASED / "sized").ladder.push_to_hub("me/family", plain_rungs=["4bpw"])
    for branch in ("sparsity-0.02", "size-4bpw"):
        assert same_bits(served(branch), snapshot(load_ladder(RELEASED / "sized", "4bpw")))
    load_ladder(sized).ladder.push_to_hub("me/family")
    assert same_bits(served("size-4bpw"), snapshot(load_ladder(sized, "4bpw")))
    assert "model.safetensors" not in hub.files("me/family", "sparsity-0.02")


def test_a_pattern_does_not_find_an_unstructured_rung(workspace):
    assert run("prune base --output half --rungs 0.5 --num-samples 4 --allocation uniform") == 0
    with pytest.raises(LadderError, match="2:4 is not a rung"):
        load_ladder("half", rung="2:4")
    assert load_ladder("half", rung="50%").ladder.rungs == (0.5,)
