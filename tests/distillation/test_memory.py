"""The lean way to train, and the choice of a way that fits."""

import copy
import math
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers.optimization import Adafactor

from hf_ladder import LadderDistiller, LadderError, load_ladder
from hf_ladder.distillation.optimizer import RATE_FACTOR, LeanAdafactor
from hf_ladder.distillation.teacher import teacher_mode
from hf_ladder.models import memory
from tests.support.distilling import (
    PLAIN,
    FirstGradient,
    arguments,
    assert_gradients_match,
    distil,
    family,
    own_text,
    sharp_model,
)
from tests.support.sequences import chat_tokenizer, exchanges
from tests.support.tiny import divergence, make_model, run, same_bits, same_rungs, snapshot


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
    sequences, own = own_text(teacher), snapshot(teacher)
    for way in ("full", "lean"):
        student = family(kind, sharp_model(dtype=dtype))
        masks, before = student.ladder.masks(), divergence(teacher, student, sequences)
        distil(student, teacher, sequences, tmp_path, memory=way, activation_checkpointing=True, keep_best=False)
        gains[way] = before - divergence(teacher, student, sequences)
        assert student.ladder.report["distillations"][0]["settings"]["memory"] == way
        assert same_bits(student.ladder.masks(), masks)
        assert all(each.dtype == each.grad_dtype == dtype for each in student.parameters())
    assert gains["lean"] > 0.7 * gains["full"] > 0
    assert same_bits(snapshot(teacher), own)


def test_the_best_way_that_fits_is_chosen(tmp_path, monkeypatch):
    def make(**settings):
        return LadderDistiller(student, teacher, arguments(tmp_path, **settings))

    student, teacher = (sharp_model(dtype=torch.bfloat16, num_hidden_layers=6) for _ in range(2))
    student, device, seen = family(model=student), arguments(tmp_path).device, []
    with pytest.raises(LadderError, match=r"can be had.*check_memory=False"):
        for _ in range(5):
            chosen = make().plan.footprint
            seen.append((chosen.name, chosen.recomputes))
            room = chosen.peaks()[device].total()
            monkeypatch.setattr(memory, "capacity", lambda asked, less=room - 1: less if asked == device else None)
    assert seen == [("full", False), ("full", True), ("lean", True)]
    monkeypatch.setattr(memory, "capacity", lambda asked: room if asked == device else None)
    assert isinstance(make().create_optimizer(), LeanAdafactor)
    with pytest.raises(LadderError, match="can be had"):
        make(memory="full")
    with pytest.raises(LadderError, match="optimiser of your choice"):
        make(memory="lean", optim="sgd")


def test_a_run_resumes_in_its_own_way_whatever_is_free_by_then(tmp_path, monkeypatch, caplog):
    teacher = sharp_model(dtype=torch.bfloat16)
    sequences, settings = own_text(teacher), {"max_steps": 8, "save_strategy": "steps", "save_steps": 4}
    unbroken, resumed = (family(model=sharp_model(dtype=torch.bfloat16), sparsities=[0.6]) for _ in range(2))
    with monkeypatch.context() as patch:
        patch.setattr(memory, "capacity", lambda device: 1)
        distil(unbroken, teacher, sequences, tmp_path, check_memory=False, **settings)
    assert "this run is lean" in caplog.text
    distiller = LadderDistiller(resumed, teacher, arguments(tmp_path, **settings), sequences)
    assert distiller.args.memory == "full"
    distiller.train(str(tmp_path / "checkpoint-4"))
    assert distiller.args.activation_checkpointing
    assert resumed.ladder.report["distillations"][0]["settings"]["optim"] == "adafactor"
    assert same_rungs(resumed, unbroken)


def test_a_dry_run_shows_the_plan_of_the_run_and_writes_nothing(saved_family, capsys):
    command = "distill family --data text.txt --seq-len 12 --max-steps 2"
    assert run(f"{command} --output out --memory lean") == 0
    for flags in ("--memory lean", "--resume-from-checkpoint out/checkpoint-2"):
        assert run(f"{command} --output new --dry-run {flags}") == 0
        shown = capsys.readouterr().out
        assert "on text.txt, for 2 updates" in shown
        assert "memory       lean" in shown
        assert "each checkpoint" in shown
    assert run(f"{command} --output new --dry-run {flags} --temperature 3") == 1
    assert "different temperature" in capsys.readouterr().err
    assert not Path("new").exists()


def test_checkpoints_leave_room_for_the_family(saved_family, monkeypatch, capsys, caplog):
    def saved_bytes(pattern):
        return sum(tensor.nbytes for file in Path().glob(pattern) for tensor in load_file(file).values())

    def checkpoints_made_with(free, folder):
        monkeypatch.setattr(shutil, "disk_usage", lambda place: SimpleNamespace(free=free))
        assert run(f"{command} {folder}") == 0
        return len(list(Path(folder).glob("checkpoint-*")))

    # The estimate has room for the trained values, which are otherwise kept only if two updates happen to help.
    command = "distill family --data text.txt --seq-len 12 --max-steps 2 --save-steps 1 --keep-best false --output"
    expected = LadderDistiller(load_ladder("family"), "base", arguments("out")).plan.footprint
    family_bytes, checkpoint = expected.family_bytes, expected.checkpoint_bytes
    # An old checkpoint goes only once the new one is whole.
    assert checkpoints_made_with(family_bytes + 3 * checkpoint, "two") == 2
    assert checkpoints_made_with(family_bytes + 2 * checkpoint, "one") == 1
    # A run that resumes has the room of the checkpoint that is there, and no more.
    shutil.copytree("two/checkpoint-1", "resumed/checkpoint-1")
    assert checkpoints_made_with(family_bytes + checkpoint, "resumed") == 1
    assert Path("resumed/checkpoint-2").exists()
    assert "cannot resume" not in caplog.text
    assert checkpoints_made_with(family_bytes + checkpoint, "none") == 0
    assert "cannot resume" in caplog.text
    assert family_bytes == pytest.approx(saved_bytes("none/*/*.safetensors"), rel=0.1)
    moments = torch.load("one/checkpoint-2/optimizer.pt")["state"].values()
    optimizer = sum(each["exp_avg"].nbytes + each["exp_avg_sq"].nbytes for each in moments)
    assert checkpoint == pytest.approx(optimizer + saved_bytes("one/checkpoint-2/**/*.safetensors"), rel=0.15)
    monkeypatch.setattr(shutil, "disk_usage", lambda place: SimpleNamespace(free=family_bytes - 1))
    assert run(f"{command} full") == 1
    assert "for the family" in capsys.readouterr().err


@pytest.mark.parametrize("train_on_prompts", [True, False])
def test_running_out_of_memory_makes_the_same_updates_in_pieces(train_on_prompts, tmp_path, caplog):
    def train(first_failure=math.inf, most_sequences=2):
        student, spy, passes = family("shared"), FirstGradient(), count()

        def fail(gradient):  # in the middle of a backward pass, when the later block has its gradients
            if next(passes) >= first_failure and len(gradient) > most_sequences:
                raise torch.OutOfMemoryError

        def watch(module, inputs, output):
            if output.requires_grad:
                output.register_hook(fail)

        student.model.layers[0].mlp.register_forward_hook(watch)
        settings = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2, "seq_len": 24, "max_steps": 1}
        args = arguments(tmp_path, **PLAIN, **settings, train_on_prompts=train_on_prompts)
        LadderDistiller(student, sharp_model(), args, exchanges(60), None, chat_tokenizer(), callbacks=[spy]).train()
        return spy.gradients

    whole, rungs = train(), len(family("shared").ladder.sparsities)
    assert_gradients_match(train(first_failure=rungs + 1), whole, whole)  # in the update's second batch
    assert "2 sequences at a time" in caplog.text
    with pytest.raises(torch.OutOfMemoryError):
        train(first_failure=0, most_sequences=0)
