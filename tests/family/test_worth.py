"""Every rung says what it is worth: its size, its KL on held-out text, and a verdict."""

import copy
import io
import re
import time
from contextlib import redirect_stderr
from itertools import chain, groupby

import pytest
import torch

from hf_ladder import LadderPruner, LadderPruningConfig, apply_ladder, load_ladder
from hf_ladder.cli import main
from hf_ladder.family import worth
from tests.support.distilling import distil, own_text, sharp_model
from tests.support.sequences import chat_tokenizer
from tests.support.tiny import make_ids, make_model, prune, run_snippet
from tests.support.worth import assert_reported_kl_is_true


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "settings"), [("gemma2", {}), ("llama", {"allocation": "uniform"})])
def test_the_held_out_kl_is_the_measured_one(architecture, settings):
    config, tokenizer = LadderPruningConfig(sparsities=[0.3, 0.8], **settings), chat_tokenizer()
    model = apply_ladder(make_model(architecture), config, make_ids(), tokenizer)
    assert set(model.ladder.report["rungs"][0]["held_out_kl"]) == {"plain text", "chat"}
    assert_reported_kl_is_true(make_model(architecture), model, tokenizer)


@pytest.mark.slow
def test_distillation_measures_its_rungs_anew(tmp_path):
    dense = sharp_model()
    model = prune(copy.deepcopy(dense), allocation="uniform", backend="sparsegpt")
    before = worth.mean_kl(model.ladder.report["rungs"][-1])
    distil(model, dense, own_text(dense), tmp_path, max_steps=30)
    assert worth.mean_kl(model.ladder.report["rungs"][-1]) < 0.9 * before
    assert_reported_kl_is_true(dense, model)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_size_is_what_the_sparse_runtime_holds(architecture, dtype, tmp_path):
    model = make_model(architecture, hidden_size=256, num_hidden_layers=1).cpu()
    prune(model, sparsities=(0, 0.5, 0.98), allocation="uniform", backend="magnitude").ladder.save_pretrained(tmp_path)
    dense = load_ladder(tmp_path, dtype=dtype)
    for rung in model.ladder.sparsities:
        sparse = load_ladder(tmp_path, rung, runtime="sparse", dtype=dtype)
        held = sum(tensor.nbytes for tensor in chain(sparse.parameters(), sparse.buffers()))
        assert dense.ladder.size(rung) == held
        assert sparse.ladder.size() == held


def scored(*divergences):
    model = prune(sparsities=(0.3, 0.5, 0.9), allocation="uniform", backend="magnitude")
    for rung, (text, other) in zip(model.ladder.report["rungs"], divergences, strict=True):
        rung["held_out_kl"] = {"plain text": text, "chat": text, "code and signs": text, "other scripts": other}
    return model


@pytest.mark.parametrize(
    ("divergences", "verdicts", "advice", "shown"),
    [
        ([(0.02, 0.03), (0.1, 0.1), (9, 9)], "close close ruined", "Start with the 50% rung", 0.5),
        ([(0.02, 0.4), (0.4, 0.5), (0.3, 79)], "damaged damaged ruined", "least damaged", 0.3),
        ([(2, 2), (3, 3), (4, 4)], "ruined ruined ruined", "No rung is recommended", 0.3),
    ],
)
def test_tables_and_the_card_give_the_verdicts(divergences, verdicts, advice, shown, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = scored(*divergences)
    model.ladder.save_pretrained("family")
    assert main(["inspect", "family"]) == 0
    card = (tmp_path / "family/README.md").read_text()
    for text in (str(model.ladder), capsys.readouterr().out, card):
        assert re.findall(r"\)[ |]+(close|damaged|ruined)", text) == verdicts.split()
        assert f"{model.ladder.size(0.5):,} B" in text
        assert "Ruined: " in text
    assert advice in card
    assert run_snippet(card).ladder.sparsity == shown


def test_kl_from_a_pruned_input_is_not_passed_off_as_the_dense_models():
    foreign = make_model()
    foreign.load_state_dict(prune(sparsities=(0.8,)).state_dict())
    table = str(prune(foreign, sparsities=(0.81,)).ladder)
    assert "not from the dense model" in table
    assert "close" not in table.lower()


def test_a_chat_models_snippet_uses_its_template(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = LadderPruningConfig(sparsities=[0.3], allocation="uniform", backend="magnitude")
    apply_ladder(make_model().cpu(), config, make_ids(), chat_tokenizer()).ladder.save_pretrained("family")
    run_snippet((tmp_path / "family/README.md").read_text())
    assert re.match(r"w4 (<unk> )+</s> w5", capsys.readouterr().out)


@pytest.mark.slow
def test_progress_names_each_phase_and_reaches_its_end_only_when_the_run_does():
    seen, screen = [], io.StringIO()
    config = LadderPruningConfig(sparsities=[0.5, 0.9], num_samples=8)
    with redirect_stderr(screen):
        LadderPruner(config, callbacks=[seen.append], progress_bar=True).prune(sharp_model())
    frames = [(phase.strip(), int(share)) for phase, share in re.findall(r"\r([A-Za-z ]+?) +(\d+)%", screen.getvalue())]
    phases = list(dict.fromkeys(phase for phase, _ in frames))
    assert phases[1] == "Writing text"
    assert {"Gathering statistics", "Pruning", "Repairing", "Scoring"} < set(phases)
    assert [share for _, share in frames] == sorted(share for _, share in frames)
    # A phase's first frame is drawn as it begins. The others come from a timer, and differ from run to run.
    last_starts = {phase: next(run)[1] for phase, run in groupby(frames, key=lambda frame: frame[0])}
    assert last_starts["Repairing"] < last_starts["Scoring"] < 100
    assert frames[-1][1] == 100
    assert 0 < seen[0].done < seen[-2].done < seen[-1].done == 1


def test_the_clock_runs_while_nothing_else_happens(monkeypatch):
    screen, model = io.StringIO(), make_model()

    def stall(*args, **kwargs):
        deadline = time.monotonic() + 30
        while "00:02 elapsed" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.05)
        raise KeyboardInterrupt

    monkeypatch.setattr(model, "generate", stall)
    with redirect_stderr(screen), pytest.raises(KeyboardInterrupt):
        LadderPruner(progress_bar=True).prune(model)
    assert re.search(r"Writing text[^\r]*00:01 elapsed", screen.getvalue())


def test_eval_gives_a_verdict_to_rungs_that_have_none(workspace, capsys):
    assert main("prune base --output family --sparsities 0.6 --allocation uniform --dtype float32".split()) == 0
    model = load_ladder("family")
    expected = model.ladder.report["rungs"][0].pop("held_out_kl")
    model.ladder.save_pretrained("older")
    assert main("eval older --data text.txt --seq-len 16 --save".split()) == 0
    assert load_ladder("older").ladder.report["rungs"][0]["held_out_kl"] == pytest.approx(expected, rel=0.05)
