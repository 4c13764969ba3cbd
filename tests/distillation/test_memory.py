"""The lean way to train, and the choice of a way that fits."""

import copy

import pytest
import torch
from transformers.optimization import Adafactor

from hf_ladder import LadderDistiller, LadderError
from hf_ladder.cli import main
from hf_ladder.data.generated import writer
from hf_ladder.distillation import ways
from hf_ladder.distillation.optimizer import RATE_FACTOR, LeanAdafactor
from hf_ladder.distillation.teacher import teacher_mode
from hf_ladder.distillation.ways import choose_footprint, wanted_footprint
from hf_ladder.models import memory
from tests.support.distilling import arguments, distil, family, own_text, sharp_model
from tests.support.tiny import divergence, make_model, same_bits, same_rungs, snapshot


def optimised(optimizer, parameter, gradients):
    for gradient in gradients:
        parameter.grad = gradient.to(parameter.dtype)
        optimizer.step()
    return parameter.detach().float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_finer_than_the_dtype_add_up_as_in_float32(dtype):
    torch.manual_seed(0)
    start, gradients = (torch.rand(20, 30) + 1).to(dtype), (torch.randn(200, 20, 30) + 2).to(dtype)
    narrow, wide = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.float())
    wanted = optimised(Adafactor([wide], 3e-4, scale_parameter=False, relative_step=False), wide, gradients)
    found = optimised(LeanAdafactor([narrow], 3e-4 / RATE_FACTOR), narrow, gradients)
    assert (wanted - start).abs().min() > 0.04
    torch.testing.assert_close(found, wanted, rtol=0, atol=1.2 * torch.finfo(dtype).eps)


def test_the_optimiser_goes_on_from_its_saved_state_exactly():
    torch.manual_seed(0)
    first, gradients = torch.nn.Parameter(torch.randn(20, 30).bfloat16()), torch.randn(20, 20, 30)
    optimizer = LeanAdafactor([first], 1e-3)
    second = torch.nn.Parameter(optimised(optimizer, first, gradients[:10]).bfloat16())
    resumed = LeanAdafactor([second], 1.0)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(optimised(resumed, second, gradients[10:]), optimised(optimizer, first, gradients[10:]))


def test_experts_are_not_copied_for_each_token_and_their_setting_comes_back():
    teacher = make_model("mixtral")
    before = teacher.get_experts_implementation()
    with teacher_mode(teacher, teacher.device, is_lean=False):
        assert teacher.get_experts_implementation() == {"": "grouped_mm"}
    assert teacher.get_experts_implementation() == before


@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "per_rung"), (torch.float16, "shared")])
def test_a_lean_run_gains_about_what_a_full_one_does(dtype, kind, tmp_path):
    teacher, gains = sharp_model(dtype=dtype), {}
    rows, own = own_text(teacher), snapshot(teacher)
    for way in ("full", "lean"):
        student = family(kind, sharp_model(dtype=dtype))
        masks, before = student.ladder.masks(), divergence(teacher, student, rows)
        distil(student, teacher, rows, tmp_path, memory=way, activation_checkpointing=True, keep_best=False)
        gains[way] = before - divergence(teacher, student, rows)
        assert student.ladder.report["distillations"][0]["settings"]["memory"] == way
        assert same_bits(student.ladder.masks(), masks)
        assert all(each.dtype == each.grad_dtype == dtype for each in student.parameters())
    assert gains["lean"] > 0.7 * gains["full"] > 0
    assert same_bits(snapshot(teacher), own)


def test_the_best_way_that_fits_is_chosen_and_else_nothing_is_written(tmp_path, monkeypatch):
    student, teacher = (sharp_model(dtype=torch.bfloat16, num_hidden_layers=6) for _ in range(2))
    wanted, seen = wanted_footprint([family(model=student)], teacher, arguments(tmp_path)), []
    device = wanted.args.device
    with pytest.raises(LadderError, match="can be had"):
        for _ in range(5):
            chosen = choose_footprint(wanted)
            seen.append((chosen.name, chosen.recomputes))
            room = chosen.peaks()[device].total()
            monkeypatch.setattr(memory, "capacity", lambda asked, less=room - 1: less if asked == device else None)
    assert seen == [("full", False), ("full", True), ("lean", True)]
    monkeypatch.setattr(teacher, "generate", None)
    with pytest.raises(LadderError, match="check_memory=False"):
        LadderDistiller(student, teacher, arguments(tmp_path))
    monkeypatch.undo()
    monkeypatch.setattr(memory, "capacity", lambda asked: room if asked == device else 10**12)
    monkeypatch.setattr(writer, "free_bytes", lambda device: 10**9)
    distiller = LadderDistiller(student, teacher, arguments(tmp_path, num_samples=8))
    assert isinstance(distiller.create_optimizer(), LeanAdafactor)
    with pytest.raises(LadderError, match="can be had"):
        LadderDistiller(student, teacher, arguments(tmp_path, memory="full"))
    with pytest.raises(LadderError, match="optimiser of your choice"):
        LadderDistiller(student, teacher, arguments(tmp_path, memory="lean", optim="sgd"))


def test_a_run_resumes_in_its_own_way_whatever_is_free_by_then(tmp_path, monkeypatch, caplog):
    teacher = sharp_model(dtype=torch.bfloat16)
    rows, settings = own_text(teacher), {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    unbroken, resumed = (family(model=sharp_model(dtype=torch.bfloat16), sparsities=[0.6]) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(ways, "shortage", lambda peaks: "too little")
        distil(unbroken, teacher, rows, tmp_path, check_memory=False, **settings)
    assert "this run is lean" in caplog.text
    distiller = LadderDistiller(resumed, teacher, arguments(tmp_path, **settings), rows)
    assert distiller.args.memory == "full"
    distiller.train(str(tmp_path / "checkpoint-4"))
    assert distiller.args.activation_checkpointing
    assert resumed.ladder.report["distillations"][0]["settings"]["optim"] == "adafactor"
    assert same_rungs(resumed, unbroken)


def test_a_dry_run_shows_the_memory(saved_family, capsys):
    assert main("distill family --output out --dry-run --memory lean".split()) == 0
    shown = capsys.readouterr().out
    assert "memory       lean" in shown
    assert "for each checkpoint" in shown
