"""What holds for every backend, search, architecture and dtype."""

import copy
import random
from fractions import Fraction
from itertools import pairwise

import pytest
import torch

from hf_ladder import LadderPruner, LadderPruningConfig, apply_ladder, load_ladder
from tests.support.tiny import (
    ARCHITECTURES,
    BACKENDS,
    block_matrices,
    log_loss,
    make_ids,
    make_model,
    prune,
    same_bits,
    snapshot,
)

SPARSITIES = (0.1, 0.29, 0.7)
METHODS = [{"search": "fast"}, {"search": "exact", "step_fraction": 0.4}]
METHODS += [{"allocation": name} for name in ("uniform", "owl", "dsa", "lsa")]


def check_family(architecture, dtype, folder, **settings):
    model = make_model(architecture, dtype)
    dense, kind = snapshot(model), type(model)
    assert prune(model, sparsities=SPARSITIES, **settings) is model
    assert type(model) is kind
    twin = prune(make_model(architecture, dtype), sparsities=SPARSITIES, **settings)
    assert same_bits(snapshot(model), snapshot(twin))
    assert model.ladder.sparsities == SPARSITIES
    assert model.ladder.sparsity == 0.7
    matrices = block_matrices(model)
    total = sum(weight.numel() for weight in matrices.values())
    model.ladder.save_pretrained(folder)
    loaded = load_ladder(folder, device_map=model.device)
    last = snapshot(model)

    for sparsity in (0.1, 0.7, 0.29, 0.1, 0.7):
        model.ladder.select(sparsity)
        loaded.ladder.select(sparsity)
        masks, now = model.ladder.masks(sparsity), snapshot(model)
        assert masks.keys() == matrices.keys()
        assert sum(int((~mask).sum()) for mask in masks.values()) == int(Fraction(str(sparsity)) * total)
        assert all(not now[name][~mask].any() for name, mask in masks.items())
        assert same_bits({n: now[n] for n in now.keys() - masks}, {n: dense[n] for n in dense.keys() - masks})
        if settings.get("backend") in ("magnitude", "wanda"):
            assert same_bits({n: now[n][m] for n, m in masks.items()}, {n: dense[n][m] for n, m in masks.items()})
        assert same_bits(masks, twin.ladder.masks(sparsity))
        assert same_bits(masks, loaded.ladder.masks(sparsity))
        assert same_bits(now, snapshot(loaded))
        assert same_bits(now, snapshot(load_ladder(folder, sparsity)))
    assert same_bits(last, snapshot(model))
    for denser, sparser in pairwise(map(model.ladder.masks, SPARSITIES)):
        assert not any((sparser[name] & ~denser[name]).any() for name in denser)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", METHODS, ids=lambda method: next(iter(method.values())))
def test_every_backend_with_every_allocation(backend, method, tmp_path):
    check_family("gpt_neox", torch.float32, tmp_path, backend=backend, **method)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_architecture_and_dtype(architecture, dtype, tmp_path):
    if (architecture, dtype) == ("gpt_oss", torch.float16):
        pytest.skip("from_pretrained widens this model's float16 norms, so a loaded one differs from a new one")
    check_family(architecture, dtype, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["opt-350m", "gemma2"])
@pytest.mark.parametrize("settings", [{}, {"allocation": "owl", "backend": "sparsegpt"}])
def test_the_report_tells_the_truth(architecture, settings):
    model, rows = make_model(architecture), make_ids()
    dense_loss = log_loss(model, rows)
    report = prune(model, rows, precision="full", **settings).ladder.report
    (run,) = report["runs"]
    assert run["start"]["calibration_loss"] == pytest.approx(dense_loss, abs=1e-5)
    assert sum(step["removed"] for step in run["steps"]) == report["rungs"][-1]["masked"]
    assert (run["settings"]["num_samples"], run["settings"]["seq_len"]) == rows.shape
    for rung in report["rungs"]:
        model.ladder.select(rung["sparsity"])
        assert rung["calibration_loss"] == pytest.approx(log_loss(model, rows), abs=1e-5)
        for name, mask in model.ladder.masks().items():
            assert rung["matrices"][name] == pytest.approx(1 - mask.float().mean().item(), abs=1e-6)


def surroundings(model):
    return (
        [(module.training, sorted(vars(module).keys() - {"ladder"})) for module in model.modules()],
        [(len(module._forward_hooks), len(module._forward_pre_hooks)) for module in model.modules()],
        [(id(parameter), parameter.requires_grad, parameter.grad) for parameter in model.parameters()],
        model.generation_config.to_dict(),
        model.config.to_dict(),
        torch.get_rng_state().tolist(),
        random.getstate(),
    )


def model_in_use(dtype):
    model = make_model("gpt2", dtype).train()
    model.transformer.h[0].eval()
    model.transformer.wpe.requires_grad_(False)
    return model


def test_nothing_is_left_behind():
    model = model_in_use(torch.bfloat16)
    before = surroundings(model)
    apply_ladder(model, LadderPruningConfig(num_samples=4))
    assert surroundings(model) == before


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("error", "is_large"), [(KeyboardInterrupt, True), (RuntimeError, False)])
def test_a_failure_leaves_the_model_as_it_was(dtype, error, is_large, monkeypatch):
    if is_large:  # so the backup is on disk
        monkeypatch.setattr("hf_ladder.calibration.working_mode.LARGE_FOR_A_CPU", 0)

    def fail(progress):
        if progress.sparsity > 0.55:
            raise error

    model = model_in_use(dtype)
    weights, before = snapshot(model), surroundings(model)
    with pytest.raises(error):
        LadderPruner(callbacks=[fail]).prune(model, make_ids())
    assert same_bits(snapshot(model), weights)
    assert surroundings(model) == before
    assert not hasattr(model, "ladder")


@pytest.mark.slow
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_autograd_mode_changes_nothing(context):
    model = make_model()
    with context():
        prune(model)
    assert same_bits(snapshot(model), snapshot(prune()))


@pytest.mark.slow
@pytest.mark.parametrize("search", ["fast", "exact"])
def test_state_on_disk_gives_the_same_family(search, tmp_path):
    config, seen = LadderPruningConfig(sparsities=(0.1, 0.3), search=search), []
    pruner = LadderPruner(config, offload=tmp_path, callbacks=[lambda _: seen.extend(tmp_path.rglob("*.safetensors"))])
    assert same_bits(snapshot(pruner.prune(make_model(), make_ids())), snapshot(prune(**config.to_dict())))
    assert seen


def test_progress_is_reported_and_nothing_is_printed(capsys, caplog):
    events = []
    with caplog.at_level("INFO", "hf_ladder"):
        model = LadderPruner(callbacks=[events.append], progress_bar=True).prune(make_model(), make_ids())
    done = [event.done for event in events]
    assert done == sorted(done)
    assert 0 < done[0] < done[-1] == 1
    losses = [rung["calibration_loss"] for rung in model.ladder.report["rungs"]]
    assert [event.loss for event in events if event.event == "rung"] == losses
    output = capsys.readouterr()
    assert not output.out
    assert "left, sparsity 90.0%, loss" in output.err
    assert f"{losses[-1]:.3f}" in caplog.text


def test_one_short_row_is_enough():
    assert prune(rows=torch.tensor([[5, 6]])).ladder.sparsities == (0.3, 0.6)


def test_rung_zero_is_the_dense_model_even_with_a_chance_zero():
    model = make_model()
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 0
    dense = snapshot(model)
    prune(model, sparsities=(0, 0.5)).ladder.select(0)
    assert same_bits(snapshot(model), dense)


def test_a_copy_has_its_own_ladder():
    model = prune()
    before, twin = snapshot(model), copy.deepcopy(model)
    twin.ladder.select(0.3)
    assert same_bits(snapshot(model), before)
    assert not same_bits(snapshot(twin), before)
