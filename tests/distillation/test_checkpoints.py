"""Checkpoints of a distillation, and going on from them."""

import copy
from pathlib import Path

import pytest
import torch

from hf_ladder import LadderDistiller, LadderError
from hf_ladder.cli import main
from tests.support.distilling import FirstGradient, arguments, distil, family, own_text, sharp_model
from tests.support.rows import write_other_rows
from tests.support.tiny import QUICK, make_model, make_rows, prune, run, same_rungs


def test_a_checkpoint_that_cannot_be_written_does_not_end_a_distillation(tmp_path, monkeypatch, caplog):
    def full(*args):
        raise RuntimeError("unexpected pos 704 vs 598")  # as torch.save does

    monkeypatch.setattr(torch, "save", full)
    model = prune(**QUICK)
    distil(model, make_model(), make_rows(16), tmp_path, save_strategy="steps", save_steps=4, max_steps=4)
    assert model.ladder.report["distillations"][0]["updates"] == 4
    assert "the run goes on" in caplog.text
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.slow
def test_another_trainers_checkpoints_are_left_alone(saved_family, capsys):
    Path("out/checkpoint-1").mkdir(parents=True)
    Path("out/checkpoint-1/trainer_state.json").write_text("{}")
    command = "distill family --output out --max-steps 3 --num-samples 8 --save-steps 1"
    assert run(command) == 1
    assert "not from a distillation" in capsys.readouterr().err
    assert run(f"{command} --save-strategy no") == 0
    assert Path("out/checkpoint-1/trainer_state.json").read_text() == "{}"


@pytest.mark.slow
def test_distillation_resumes_with_its_own_rows(tmp_path, monkeypatch):
    dense = sharp_model()
    whole = prune(copy.deepcopy(dense), sparsities=0.6, **QUICK)
    resumed, settings = copy.deepcopy(whole), {"save_strategy": "steps", "save_steps": 6, "num_samples": 24}
    distil(whole, dense, None, tmp_path, **settings)
    write_other_rows(monkeypatch)
    LadderDistiller(resumed, dense, arguments(tmp_path, **settings)).train(str(tmp_path / "checkpoint-6"))
    assert same_rungs(resumed, whole)


def test_another_distillations_checkpoints_are_left_alone(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    distil(prune(**QUICK), make_model(), make_rows(16), tmp_path, **settings)
    with pytest.raises(LadderError, match="from a run with a different"):
        distil(prune(sparsities=0.5, **QUICK), make_model(), make_rows(16), tmp_path, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "architecture"), [("shared", "llama"), ("per_rung", "mixtral")])
def test_resuming_gives_the_unbroken_result(kind, architecture, tmp_path):
    """Mixtral's checkpoints usually have other names than its parameters."""
    teacher, start = sharp_model(architecture), family(kind, sharp_model(architecture))
    start.generation_config.temperature = 0.6  # which transformers refuses to save
    rows, saves = own_text(teacher), {"save_strategy": "steps", "save_steps": 1, "save_total_limit": None}
    whole = distil(copy.deepcopy(start), teacher, rows, tmp_path, **saves).model
    for step in (1, 2, 7, 8, 11):
        model = copy.deepcopy(start)
        LadderDistiller(model, teacher, arguments(tmp_path / "again"), rows).train(str(tmp_path / f"checkpoint-{step}"))
        assert same_rungs(model, whole)
        assert not same_rungs(model, start)
    with pytest.raises(LadderError, match="different temperature"):
        LadderDistiller(start, teacher, arguments(tmp_path, temperature=3), rows).train(True)
    with pytest.raises(LadderError, match="different data"):
        LadderDistiller(start, teacher, arguments(tmp_path), rows[1:]).train(True)


@pytest.mark.slow
def test_the_output_folder(tmp_path):
    distiller = distil(family(), sharp_model(), make_rows(16), tmp_path, save_strategy="steps", hub_token="hf_secret")
    distiller.save_state()
    distiller.save_metrics("train", {"loss": 1.0})
    distiller.save_model()
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    spy = FirstGradient()
    with pytest.raises(LadderError, match="already holds a family"):
        distil(family(), sharp_model(), make_rows(16), tmp_path, [spy])
    assert spy.gradients is None


@pytest.mark.slow
def test_the_command_resumes_even_over_an_old_family(workspace, monkeypatch):
    assert main("prune base --output family --sparsities 0.5 --num-samples 4".split()) == 0
    command = (
        "distill family --output family --overwrite --data text.txt --seq-len 12 --max-steps 6 --save-steps 2".split()
    )
    step, updates = LadderDistiller.training_step, []

    def interrupted(self, *args):
        updates.append(self.state.global_step)
        if len(updates) == 6:
            raise KeyboardInterrupt
        return step(self, *args)

    monkeypatch.setattr(LadderDistiller, "training_step", interrupted)
    assert (main(command), main(command)) == (130, 0)
    assert updates == [0, 1, 2, 3, 4, 5, 4, 5]
