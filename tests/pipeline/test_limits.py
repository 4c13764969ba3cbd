"""Offloaded models, the memory estimate, and hard numerics."""

import copy
import gc
import re
import shutil
import weakref
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.shapes import SHAPES
from hf_ladder import LadderError, LadderPruner, LadderPruningConfig, apply_ladder, estimate_pruning, load_ladder
from hf_ladder.cli import main
from hf_ladder.models import memory
from hf_ladder.pipeline.cost.memory import peak_memory
from hf_ladder.pipeline.plan import Setup, plan_pruning
from hf_ladder.pruning.allocation.fast import FastSearch
from hf_ladder.utils.tensor_store import Store
from tests.support.tiny import (
    BACKENDS,
    DEVICE,
    QUICK,
    block_matrices,
    make_ids,
    make_model,
    prune,
    same_bits,
    same_rungs,
    snapshot,
)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "dtype"), [("qwen3", torch.float32), ("gpt2", torch.bfloat16)])
def test_a_model_offloaded_to_the_cpu(architecture, dtype, tmp_path):
    offloaded = accelerate.cpu_offload(make_model(architecture, dtype).cpu(), torch.device(DEVICE))
    expected, rows = prune(make_model(architecture, dtype)), make_ids().to(DEVICE)
    prune(offloaded)
    assert all(parameter.is_meta for parameter in offloaded.parameters())
    for model in (offloaded, expected):
        model.ladder.select(0.3)
    assert torch.equal(offloaded(rows).logits, expected(rows).logits)
    offloaded.ladder.save_pretrained(tmp_path / "family")
    assert same_rungs(load_ladder(tmp_path / "family"), expected)
    offloaded.ladder.export(tmp_path / "plain")
    assert same_bits(
        snapshot(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")), snapshot(expected)
    )


def test_a_model_with_a_device_maps_hooks():
    model = make_model()
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers", "model.norm", "lm_head"), DEVICE)
    accelerate.dispatch_model(model, places, force_hooks=True)
    assert same_rungs(prune(model), prune())


def test_disk_offload_is_refused(tmp_path):
    with pytest.raises(LadderError, match="offloaded to disk"):
        prune(accelerate.disk_offload(make_model(), tmp_path, torch.device(DEVICE)))


def skeleton(size):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(SHAPES[size])


def test_the_estimate_for_8b_fits_the_promised_cards():
    model = skeleton("8B")
    assert (
        model.num_parameters() * 2 < estimate_pruning(model, offload="cpu", device="cuda").memory["cuda"] < 24 * 2**30
    )
    assert estimate_pruning(model, device="cuda").memory["cuda"] < 72e9


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_the_estimate_counts_the_stores_that_a_run_fills(architecture, monkeypatch):
    def weigh(stage):
        stores = [value for value in stage.state_dict().values() if isinstance(value, Store)]
        return sum(tensor.nbytes for store in stores for bundle in store.values() for tensor in bundle.values())

    def weigh_as_the_first_sweep_ranks(*args):
        search, pruning = searches[0], searches[0].pruning
        held.update(candidates=weigh(search), statistics=weigh(pruning.curvature), masks=weigh(pruning.masks))
        raise KeyboardInterrupt

    held, searches, advance = {}, [], FastSearch.advance
    model, config = make_model(architecture, hidden_size=64, intermediate_size=160, head_dim=32), LadderPruningConfig()
    parts = peak_memory(plan_pruning(model, config, Setup(make_ids())))[model.device]
    monkeypatch.setattr(
        FastSearch, "advance", lambda search, budget: searches.append(search) or advance(search, budget)
    )
    monkeypatch.setattr("hf_ladder.pruning.allocation.fast.priority", weigh_as_the_first_sweep_ranks)
    with pytest.raises(KeyboardInterrupt):
        apply_ladder(model, config, make_ids())
    assert (parts["candidates"], parts["masks"]) == (held["candidates"], held["masks"])
    assert parts["statistics"] == pytest.approx(held["statistics"], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"sizes": ["3bpw"]}, {"allocation": "uniform", "backend": "sparsegpt"}])
def test_the_estimate_is_near_the_peak_that_torchs_profiler_sees(settings):
    model = make_model(hidden_size=256, intermediate_size=768, head_dim=128, num_hidden_layers=3).cpu()
    config, ids = replace(LadderPruningConfig(sparsities=[0.2, 0.3], seeded_rows=0), **settings), make_ids(24, 24)
    parts = peak_memory(plan_pruning(model, config, Setup(ids)))[torch.device("cpu")]
    with torch.profiler.profile(profile_memory=True) as profile:
        apply_ladder(model, config, ids)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    # The weights were there before, and the backup that undoes a failure is no tensor.
    expected = (
        parts.total() - parts["libraries"] - parts["weights"] - sum(m.nbytes for m in block_matrices(model).values())
    )
    # On a CPU, the estimate also allows for freed memory that the allocator keeps, which the profiler does not see.
    assert peak < expected < 2.5 * peak


def test_the_estimate_for_a_size_counts_the_quantizers_statistics_whatever_prunes():
    def statistics(**method):
        plan = plan_pruning(model, LadderPruningConfig(sizes=["2.6bpw"], **method), Setup(device=torch.device("cuda")))
        return peak_memory(plan)[torch.device("cuda")]["statistics"]

    model = skeleton("8B")
    assert statistics(backend="magnitude") == statistics() < statistics(allocation="uniform")


def test_the_estimate_counts_the_copy_that_each_of_several_processes_keeps(monkeypatch):
    def peak(processes, **settings):
        monkeypatch.setenv("WORLD_SIZE", str(processes))
        return estimate_pruning(model, LadderPruningConfig(**settings), device="cuda").memory["cuda"]

    model = skeleton("8B")
    assert peak(8) - peak(1) == sum(matrix.nbytes for matrix in block_matrices(model).values())
    assert peak(8, repair_passes=0) == peak(1, repair_passes=0)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": 10**6}),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": 10**6, "slurm/job_7/step_0/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 10**6, "a/memory.max": 1}),
        ("4:memory:/docker/0123", {"memory/memory.limit_in_bytes": 10**6}),
    ],
)
def test_a_limit_on_any_cgroup_of_the_process_counts(groups, limits, tmp_path, monkeypatch):
    def redirected(method):
        return lambda path, *args, **options: method(tmp_path / path.relative_to("/"), *args, **options)

    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()} | {"proc/self/cgroup": groups}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    with monkeypatch.context() as patch:
        for name in ("exists", "read_text"):
            patch.setattr(Path, name, redirected(getattr(Path, name)))
        assert memory.capacity(torch.device("cpu")) == 10**6


def test_a_job_that_cannot_fit_is_refused_with_settings_that_do(workspace, monkeypatch, capsys):
    SHAPES["1.1B"].save_pretrained("large")
    monkeypatch.setattr(memory, "capacity", lambda device: 85 * 10**8)
    assert main("prune large --output out --device cpu".split()) == 1
    # A CPU without bfloat16 works on a float32 copy, and needs more of these flags.
    advice = re.search(
        r"It would fit with LadderPruner\(offload=DIR\).*? \((--offload DIR.*?)\)", capsys.readouterr().err
    )
    assert main(f"prune large --dry-run --device cpu {advice[1]}".split()) == 0
    assert "roughly" in capsys.readouterr().out
    assert not (workspace / "out").exists()
    monkeypatch.setattr(memory, "capacity", lambda device: 1000)
    with pytest.raises(LadderError, match="No setting would fit"):
        prune()
    assert LadderPruner(check_memory=False).prune(make_model(), make_ids()).ladder.sparsity == 0.9


def test_a_disk_without_room_is_refused(workspace, monkeypatch, capsys):
    expected = estimate_pruning(make_model("qwen3", torch.bfloat16), LadderPruningConfig(sparsities=[0.3, 0.6]))
    command = "prune base --output out --sparsities 0.3 0.6 --num-samples 4"
    monkeypatch.setattr(shutil, "disk_usage", lambda place: SimpleNamespace(free=expected.disk.family - 1))
    for flags, what in (("", "for the family"), ("--offload scratch", "for offloading")):
        assert main(f"{command} {flags}".split()) == 1
        assert what in capsys.readouterr().err
    assert main(f"{command} --no-memory-check".split()) == 0
    saved = sum(t.nbytes for file in workspace.glob("out/*/*.safetensors") for t in load_file(file).values())
    assert expected.disk.family == pytest.approx(saved, rel=0.05)


def test_needs_on_one_disk_add_up_and_checkpoints_give_way(workspace, monkeypatch, capsys, caplog):
    config = LadderPruningConfig(sparsities=[0.6], num_samples=4)
    space = estimate_pruning(make_model("qwen3", torch.bfloat16), config, offload="scratch").disk
    command = "prune base --output out --sparsities 0.6 --num-samples 4 --offload scratch --device".split()
    monkeypatch.setattr(shutil, "disk_usage", lambda place: SimpleNamespace(free=free))
    free = space.family + space.offloaded - 1
    for device in ("cpu", "auto"):
        assert main([*command, device]) == 1
        assert "for the family and offloading" in capsys.readouterr().err
    free += space.checkpoint
    monkeypatch.setattr("hf_ladder.pipeline.checkpoint.write_shards", lambda *_: pytest.fail("it has no room"))
    assert main([*command, "cpu"]) == 0
    assert "cannot resume" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="the flag works on a GPU")
def test_a_limit_on_gpus_that_are_not_there_is_refused(workspace, capsys):
    assert main("prune base --output out --device auto --max-memory 1GB".split()) == 1
    assert "this run has none" in capsys.readouterr().err


@pytest.mark.parametrize(("model", "gigabytes", "fix"), [("8B", [24], "offload='cpu'"), ("70B", [80] * 4, None)])
def test_a_device_map_is_planned_for_where_its_blocks_will_run(model, gigabytes, fix):
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(SHAPES[model])
    sizes, weights = [each * 10**9 for each in gigabytes], 2 * skeleton.num_parameters()
    estimate = estimate_pruning(skeleton, device="cuda")
    assert estimate.room_for_weights([estimate.memory["cuda"]])[0] >= 0.999 * weights
    if fix:  # the statistics alone would fill the GPU, wherever the weights wait
        with pytest.raises(LadderError, match=fix):
            estimate.room_for_weights(sizes)
    room = estimate_pruning(skeleton, device="cuda", offload="cpu").room_for_weights(sizes)
    assert all(size / 2 < each < size for each, size in zip(room, sizes, strict=True))


def test_an_estimate_for_going_on_from_a_family_counts_its_dense_model(saved_family, monkeypatch):
    seen = []
    monkeypatch.setattr("hf_ladder.pipeline.cost.estimate.describe_peaks", lambda peaks: seen.append(peaks) or [])
    for flag in ("", "--no-dense"):
        assert main(f"prune family --sparsities 0.8 --dry-run --device cuda {flag}".split()) == 0
    both, one = (peaks[torch.device("cuda")]["weights"] for peaks in seen)
    assert both == 2 * one


def test_a_killed_runs_offloaded_files_are_deleted_and_no_others(tmp_path):
    live = Store(tmp_path, torch.device("cpu"))
    live["kept"] = {"values": torch.ones(3)}
    (own,) = tmp_path.iterdir()
    shutil.copytree(own, tmp_path / "hf-ladder-killed")  # a copy's lock is held by nobody
    shutil.copytree(own, tmp_path / "hf-ladder-of-a-user", ignore=shutil.ignore_patterns("*.lock"))
    LadderPruner(LadderPruningConfig(**QUICK), offload=tmp_path).prune(make_model(), make_ids())
    assert not (tmp_path / "hf-ladder-killed").exists()
    assert any(tmp_path.glob("hf-ladder-of-a-user/*.safetensors"))
    assert live["kept"]["values"].sum() == 3


def test_a_command_that_runs_out_of_memory_resumes_as_it_advises(workspace, monkeypatch, capsys):
    command = "prune base --sparsities 0.3 0.6 --num-samples 4 --batch-size 1 --output".split()

    def fail_at_the_second_rung(repairer, rung, *args):
        if rung.name == 0.6:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")

    with monkeypatch.context() as patch:
        patch.setattr("hf_ladder.repair.Repairer.repair", fail_at_the_second_rung)
        assert main([*command, "out"]) == 1
    assert "again with --offload cpu" in capsys.readouterr().err
    repaired = []
    monkeypatch.setattr("hf_ladder.repair.Repairer.repair", lambda *args: repaired.append(args))
    assert main([*command, "out", "--offload", "cpu"]) == 0
    assert len(repaired) == 1
    assert load_ladder("out").ladder.sparsity == 0.6


def test_an_offload_folder_that_cannot_be_written_is_refused(workspace):
    with pytest.raises(LadderError, match=r"Cannot write to text\.txt"):
        LadderPruner(offload="text.txt").prune(make_model(), make_ids())


def test_a_large_models_backup_is_counted_on_disk_only_where_that_has_room(monkeypatch):
    monkeypatch.setattr("hf_ladder.calibration.working_mode.LARGE_FOR_A_CPU", 0)
    found, estimate = [], estimate_pruning(make_model().cpu())
    for free in (10**12, 0):
        monkeypatch.setattr(shutil, "disk_usage", lambda place, free=free: SimpleNamespace(free=free))
        found.append((estimate.memory["cpu"], estimate.disk.offloaded))
    assert found[0][1] > found[1][1] == 0
    assert sum(found[0]) == sum(found[1])


def test_a_pruned_model_is_freed_with_its_last_reference():
    weight = weakref.ref(prune().model.layers[0].mlp.up_proj.weight)
    gc.collect()
    assert weight() is None


def dead_channels(model):
    model.model.layers[0].input_layernorm.weight.data[:5] = 0
    model.model.layers[1].post_attention_layernorm.weight.data[:] = 0


def outliers(model):
    model.model.layers[0].post_attention_layernorm.weight.data[3] = 1e4
    model.model.layers[1].self_attn.v_proj.weight.data[0, 0] = 1e4


def overflow(model):
    for matrix in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.gate_proj):
        matrix.weight.data *= 3000
    assert not model(make_ids().to(model.device)).logits.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("trouble", [dead_channels, outliers, overflow])
def test_hard_numerics_give_finite_weights(backend, trouble):
    model = make_model(dtype=torch.float16)
    trouble(model)
    prune(model, make_ids(2, 4), backend=backend)
    assert all(matrix.isfinite().all() for matrix in block_matrices(model).values())
    assert sum(int((~mask).sum()) for mask in model.ladder.masks().values()) == 2304


def test_float16_targets_that_stay_narrow_as_on_a_gpu(monkeypatch):
    """Everything else is widened, so generation too must get the targets converted."""
    monkeypatch.setattr("hf_ladder.calibration.working_mode._is_worked_on_a_copy", lambda target: False)
    model = make_model(dtype=torch.float16)
    overflow(model)
    seen = []
    config = LadderPruningConfig(sparsities=0.6, num_samples=4, seq_len=8)
    LadderPruner(config, callbacks=[lambda _: seen.append(model.model.layers[0].mlp.up_proj.weight.dtype)]).prune(model)
    assert set(seen) == {torch.float16}
    assert all(p.isfinite().all() and p.dtype == torch.float16 for p in model.parameters())


def test_extra_damping_is_recorded(monkeypatch):
    factorise, calls = torch.linalg.cholesky_ex, []

    def fail_first(matrix):
        calls.append(1)
        return factorise(-matrix if len(calls) == 1 else matrix)

    monkeypatch.setattr(torch.linalg, "cholesky_ex", fail_first)
    assert list(prune(backend="sparsegpt").ladder.report["runs"][0]["extra_damping"].values()) == [0.01]


def test_nan_names_the_first_module_affected():
    model = make_model()
    model.model.rotary_emb.inv_freq[0] = torch.nan
    with pytest.raises(LadderError, match=r"output of model\.rotary_emb holds NaN"):
        prune(model)
    model = make_model()
    model.model.layers[1].mlp.act_fn = torch.nn.Threshold(0, torch.nan)
    with pytest.raises(LadderError, match=r"output of model\.layers\.1\.mlp\.act_fn holds NaN"):
        prune(copy.deepcopy(model))
