import copy
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from hf_ladder import LadderDistillationArguments, LadderDistiller, LadderError, load_ladder
from hf_ladder.attachment import attached
from hf_ladder.cli import main
from tests.support.distilling import (
    KINDS,
    PLAIN,
    FirstGradient,
    arguments,
    assert_gradients_match,
    distil,
    expected_gradient,
    family,
    own_text,
    sharp_model,
)
from tests.support.tiny import (
    DEVICE,
    log_loss,
    make_ids,
    make_model,
    prune,
    rung_snapshots,
    same_bits,
    same_rungs,
    snapshot,
)


def assert_masks_hold(model, masks):
    for rung, kept in masks.items():
        model.ladder.select(rung)
        assert same_bits(model.ladder.masks(), kept)
        assert not any(model.get_parameter(name).cpu()[~mask].any() for name, mask in kept.items())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "granite", "qwen3", "mixtral"])
@pytest.mark.parametrize(
    ("accumulation", "checkpointing", "everything"), [(1, False, False), (4, True, False), (2, True, True)]
)
def test_the_gradient_is_the_papers(architecture, accumulation, checkpointing, everything, tmp_path):
    teacher, sequences, spy = make_model(architecture), make_ids(8), FirstGradient()
    model = family(model=make_model(architecture))
    masks = [model.ladder.masks(rung) for rung in model.ladder.sparsities]
    settings = {"per_device_train_batch_size": 8 // accumulation, "gradient_accumulation_steps": accumulation}
    settings |= {"activation_checkpointing": checkpointing, "train_embeddings": everything, "max_steps": 1}
    distil(
        model, teacher, sequences, tmp_path, [spy], values="shared", start="dense", temperature=2, **PLAIN | settings
    )
    names = dict(teacher.named_parameters()) if everything else masks[0]
    assert_gradients_match(spy.gradients, expected_gradient(teacher, teacher, masks, sequences, 2), names)


def test_a_rung_starts_from_its_own_values(tmp_path):
    model, sequences, spy = family(), make_ids(8), FirstGradient()
    model.ladder.select(0.3)
    expected = expected_gradient(model, sharp_model(), [model.ladder.masks()], sequences, 1)
    distil(model, sharp_model(), sequences, tmp_path, [spy], sparsities=[0.3], max_steps=1, **PLAIN)
    assert_gradients_match(spy.gradients, expected, model.ladder.masks())


@pytest.mark.slow
def test_the_papers_recipe_is_a_plain_adamw_loop_on_masks_that_do_not_nest(tmp_path):
    teacher, sequence = make_model(), make_ids(1)
    models = [family(model=make_model(), sparsities=0.3), family("shared", make_model(), sparsities=0.4)]
    masks = [model.ladder.masks() for model in models]
    assert any((masks[1][name] & ~masks[0][name]).any() for name in masks[0])
    settings = LadderDistillationArguments.paper(str(tmp_path), use_cpu=DEVICE == "cpu", save_strategy="no")
    distiller = LadderDistiller(models, teacher, settings, sequence)
    distiller.train()
    distiller.save_model()

    student = make_model()
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4, weight_decay=0)
    for _ in range(5):
        for name, gradient in expected_gradient(student, teacher, masks, sequence, 2).items():
            student.get_parameter(name).grad = gradient
        optimizer.step()
    for kept, rung in zip(masks, (0.3, 0.4), strict=True):
        for name, parameter in load_ladder(tmp_path / f"sparsity-{rung}").named_parameters():
            wanted = student.get_parameter(name).cpu() * kept.get(name, True)
            torch.testing.assert_close(parameter, wanted, rtol=0, atol=5e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_improves_a_family_of_the_same_kind(kind, dtype, tmp_path):
    teacher = sharp_model(dtype=dtype)
    model, (sequences, unseen) = family(kind, sharp_model(dtype=dtype)), own_text(teacher, 256).split(128)
    masks, before = {rung: model.ladder.masks(rung) for rung in (0.3, 0.6)}, log_loss(model, unseen)
    distiller = distil(model, teacher, sequences, tmp_path, max_steps=40, weight_decay=0.1, logging_steps=5)
    assert log_loss(model, unseen) < before - 0.05
    assert {"loss_0.6", "eval_loss_0.6", *["loss_0.3"] * (kind == "shared")} <= {
        key for entry in distiller.state.log_history for key in entry
    }
    distiller.save_model()
    loaded = load_ladder(tmp_path)
    assert same_rungs(loaded, model)
    assert loaded.dtype == dtype
    assert attached(loaded).family.shared_values == (kind == "shared")
    assert_masks_hold(loaded, masks)
    held_out = distiller.plan.data.validation.ids
    assert not (distiller.plan.data.training.ids[:, None] == held_out).all(-1).any()
    for rung in loaded.ladder.report["distillations"][-1]["rungs"]:
        loaded.ladder.select(rung["sparsity"])
        exact = log_loss(copy.deepcopy(loaded).float(), held_out)
        assert rung["before"] >= rung["after"] == pytest.approx(exact, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_training_that_only_harms_changes_nothing(kind, tmp_path, caplog):
    model, teacher = family(kind), sharp_model()
    before = copy.deepcopy(model)
    distil(model, teacher, own_text(teacher), tmp_path, learning_rate=3.0)
    assert same_rungs(model, before)
    assert ("left some rung worse" in caplog.text) == (kind == "shared")


@pytest.mark.slow
def test_shared_values_keep_the_last_state_that_harmed_none(tmp_path):
    class Spoil(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 21:
                model.model.layers[0].mlp.down_proj.weight.data *= 30

    teacher, model = sharp_model(), family("shared")
    settings = {"per_rung_vectors": False, "max_steps": 30, "eval_strategy": "steps", "eval_steps": 10}
    logs = distil(model, teacher, own_text(teacher, 128), tmp_path, [Spoil()], **settings).state.log_history
    at_20 = next(entry for entry in logs if entry["step"] == 20 and "eval_loss" in entry)
    kept = [rung["after"] for rung in model.ladder.report["distillations"][0]["rungs"]]
    assert kept == [at_20["eval_loss_0.3"], at_20["eval_loss_0.6"]]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "values"), [("shared", "per_rung"), ("per_rung", "shared")])
def test_the_kind_can_be_changed_and_distilled_again(kind, values, tmp_path):
    model = family(kind)
    masks = {rung: model.ladder.masks(rung) for rung in (0.3, 0.6)}
    for settings in ({"values": values, "keep_best": False}, {}):
        distil(model, sharp_model(), make_ids(16), tmp_path, **settings)
        assert attached(model).family.shared_values == (values == "shared")
        assert attached(model).family.overrides
    assert_masks_hold(model, masks)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_finer_than_the_dtype_add_up(dtype, tmp_path):
    narrow = family(model=sharp_model(dtype=dtype), sparsities=0.5)
    wide, start = copy.deepcopy(narrow).float(), snapshot(narrow)
    settings = {"learning_rate": 2e-5, "max_steps": 30, "keep_best": False}
    for model in (narrow, wide):
        distil(model, sharp_model(dtype=dtype), make_ids(8), tmp_path, **settings)
    ours, exact = (
        torch.cat([(m.get_parameter(n).float() - start[n]).flatten() for n in m.ladder.masks()]) for m in (narrow, wide)
    )
    assert (ours @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_the_models_come_back_as_they_were_lent(tmp_path):
    model, teacher = family(model=sharp_model("gpt2", torch.bfloat16)), sharp_model("gpt2", torch.bfloat16).train()
    model.transformer.ln_f.requires_grad_(False)

    def state(each):
        modules = [({**vars(m), "ladder": None}.keys(), m.training, len(m._forward_hooks)) for m in each.modules()]
        return modules, each.config.to_dict(), [(p.requires_grad, p.dtype, p.grad) for p in each.parameters()]

    before, weights = (state(model), state(teacher)), snapshot(teacher)
    distiller = distil(model, teacher, make_ids(16), tmp_path, bf16=True, activation_checkpointing=True)
    assert (state(model), state(teacher)) == before
    assert same_bits(snapshot(teacher), weights)
    assert model.transformer.drop.p == 0.1
    assert not any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    assert distiller.evaluate().keys() >= {"eval_loss_0.3", "eval_loss_0.6"}


def test_making_a_distiller_runs_no_model_and_leaves_the_arguments_alone(tmp_path):
    model, teacher, passes = family(), sharp_model(), []
    for each in (model, teacher):
        each.get_input_embeddings().register_forward_hook(lambda module, *args: passes.append(module))
    settings = arguments(tmp_path, max_steps=-1, num_samples=16, keep_best=False, learning_rate=None)
    before, distiller = settings.to_dict(), LadderDistiller(model, teacher, settings)
    assert not passes
    assert distiller.train().global_step == 4  # two passes over the 16 sequences that the teacher writes only now
    assert len(set(passes)) == 2
    assert settings.to_dict() == before


@pytest.mark.parametrize("settings", [{}, {"memory": "lean", "activation_checkpointing": True}])
def test_a_stage_for_norms_computes_no_matrix_gradients(settings, tmp_path):
    class Spy(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            dimensions.append({parameter.ndim for parameter in model.parameters() if parameter.grad is not None})

    dimensions = []
    distil(family("shared"), sharp_model(), make_ids(16), tmp_path, [Spy()], **settings)
    assert dimensions == [{1, 2}] * 8 + [{1}] * 4


def test_only_the_named_rungs_are_trained_and_all_are_reported_by_name(tmp_path):
    model = prune(sharp_model(), sparsities=("3:4", "2:4"))
    before = rung_snapshots(model)
    distil(model, sharp_model(), make_ids(16), tmp_path, sparsities=["2:4"], keep_best=False, save_strategy="steps")
    assert [same_bits(before[rung], now) for rung, now in rung_snapshots(model).items()] == [True, False]
    assert [rung["rung"] for rung in model.ladder.report["distillations"][0]["rungs"]] == ["3:4", "2:4"]


class Poison(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 9:
            model.model.norm.weight.data.fill_(torch.nan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": lambda: make_model(vocab_size=70)}, "vocabulary of 70"),
        ({"teacher": lambda: None}, "Name the dense model"),
        ({"data": []}, "Too little text"),
        ({"data": make_ids(1)}, "No sequence is left"),
        ({"data": datasets.Dataset.from_dict({"input_ids": []})}, "Too little text"),
        ({"callbacks": [Poison()]}, "not finite at update 10"),
        ({"sparsities": [0.5]}, "not a rung"),
        ({"train_embeddings": True}, "needs values='shared'"),
        ({"temperature": 0}, "above 0"),
        ({"teacher": lambda: make_model("gpt2"), "start": "dense"}, "needs the base model"),
    ],
)
def test_an_error_leaves_the_family_whole(changes, message, tmp_path):
    model, settings = family(), {"teacher": sharp_model, "data": make_ids(16)} | changes
    before = copy.deepcopy(model)
    with pytest.raises(LadderError, match=message):
        distil(model, settings.pop("teacher")(), folder=tmp_path, **settings)
    assert same_rungs(model, before)
    assert model.ladder.report == before.ladder.report


@pytest.mark.slow
def test_the_command_finds_the_base_model_and_no_namesake(workspace, capsys):
    assert main("prune base --output family --sparsities 0.3 0.6 --num-samples 4".split()) == 0
    command = "distill family --output out --data text.txt --max-steps 4 --seq_len 12 --learning-rate 1e-3"
    assert main(command.split()) == 0
    assert "loss before" in capsys.readouterr().out
    assert load_ladder("out").ladder.report["distillations"][0]["updates"] == 4
    for flags, message in (("", "already holds a family"), ("--overwrite --nonsense 1", "unrecognized arguments")):
        assert main(f"{command} {flags}".split()) == 1
        assert message in capsys.readouterr().err
    Path("theirs/checkpoint-1").mkdir(parents=True)
    Path("theirs/checkpoint-1/trainer_state.json").write_text("{}")
    assert main(f"{command} --output theirs --dry-run".split()) == 1
    assert "not from a distillation" in capsys.readouterr().err
    assert main("distill family --output paper --preset paper --data text.txt --seq-len 12 --max-steps 2".split()) == 0
    assert load_ladder("paper").ladder.report["distillations"][0]["settings"]["temperature"] == 2
    make_model("qwen3", torch.bfloat16, seed=1).save_pretrained("base")
    assert main(f"{command} --overwrite".split()) == 1
    assert "has other weights" in capsys.readouterr().err


@pytest.mark.slow
def test_a_large_vocabulary_is_sampled_without_bending_the_gradient(tmp_path):
    teacher, gradients = sharp_model(vocab_size=9000), []
    for precision in ("auto", "full"):
        model, spy = family(model=copy.deepcopy(teacher), sparsities=0.6), FirstGradient()
        distil(model, teacher, make_ids(8), tmp_path, [spy], max_steps=1, precision=precision, **PLAIN)
        gradients.append(torch.cat([gradient.flatten() for gradient in spy.gradients.values()]))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()


def test_a_macs_gpu_is_passed_over(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert LadderDistillationArguments(str(tmp_path)).use_cpu
    assert "will use the CPU" in caplog.text
