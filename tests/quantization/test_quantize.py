"""`quantize_ladder` and `hf-ladder quantize`."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_ladder import (
    LadderCallback,
    LadderError,
    LadderPruner,
    LadderPruningConfig,
    apply_ladder,
    evaluate_ladder,
    load_ladder,
    quantize_ladder,
)
from hf_ladder.family.worth import recommended
from hf_ladder.quantization import quantizer
from tests.support.distilling import distil, own_text, sharp_model
from tests.support.quantizing import NO_SEEDED_ROWS, held_bytes, quantize, quantized_family, wide_model
from tests.support.tiny import (
    ARCHITECTURES,
    QUICK,
    block_matrices,
    divergence,
    make_ids,
    make_model,
    prune,
    run,
    rung_snapshots,
    same_bits,
    same_rungs,
    snapshot,
)
from tests.support.worth import assert_reported_kl_is_true


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_masks_stay_and_every_way_of_loading_gives_the_same_model(architecture, tmp_path):
    model = prune(make_model(architecture), sparsities=(0.1, 0.6), **QUICK)
    model.ladder.select(0.1)
    masks = {rung: model.ladder.masks(rung) for rung in (0.1, 0.6)}
    assert quantize(model, 3.5, make_model(architecture)) is model
    assert model.ladder.sparsity == 0.1
    model.ladder.save_pretrained(tmp_path)
    assert same_rungs(load_ladder(tmp_path, device_map=model.device), model)
    sparse, rows = load_ladder(tmp_path, runtime="sparse", device_map=model.device), make_ids().to(model.device)
    for rung, entry in zip(masks, model.ladder.report["rungs"], strict=True):
        model.ladder.select(rung)
        sparse.ladder.select(rung)
        assert all(torch.equal(model.get_parameter(name).cpu() != 0, mask) for name, mask in masks[rung].items())
        assert divergence(model, sparse, rows) < 1e-4
        assert held_bytes(sparse) == model.ladder.size() == sparse.ladder.size() == entry["bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("bits", [2, 2.5, 4, 8])
def test_the_mean_width_is_met_and_no_matrix_has_more_levels_than_its_own(bits, tmp_path):
    model = quantize(prune(wide_model(), sparsities=0.5, **QUICK), bits, wide_model())
    codes = model.ladder.report["rungs"][0]["codes"]
    survivors = {name: int(matrix.count_nonzero()) for name, matrix in block_matrices(model).items()}
    mean = sum(count * codes["widths"][name] for name, count in survivors.items()) / sum(survivors.values())
    assert bits - 0.1 < mean == codes["bits"] <= bits
    model.ladder.save_pretrained(tmp_path)
    stored = load_file(next(tmp_path.glob("weights-1/*values*")))
    for name, width in codes["widths"].items():
        scales = stored[f"{name}.row_scales"].double().T * stored[f"{name}.column_scales"].double()
        levels = (
            (model.get_parameter(name).cpu() / scales).flatten().index_fill(0, stored[f"{name}.exact_places"].long(), 0)
        )
        assert torch.equal(levels, levels.round())
        assert len(levels[levels != 0].unique()) <= 2**width


@pytest.mark.slow
def test_more_bits_and_two_sided_rounding_each_do_less_damage(monkeypatch):
    rows, unseen = make_ids(96, 24), make_ids(48, 24, seed=1)

    def damage(bits):
        return divergence(wide_model(), quantize(prune(wide_model(), sparsities=0, **QUICK), bits, rows=rows), unseen)

    three, four, eight = map(damage, (3, 4, 8))
    assert eight < 0.002 < four < three / 2
    monkeypatch.setattr(quantizer, "ITERATIONS", 0)  # which leaves each weight at its nearest level
    assert three < 0.8 * damage(3)


@pytest.mark.slow
def test_a_matrix_that_matters_more_gets_more_bits():
    dense = wide_model()
    dense.model.layers[1].mlp.down_proj.weight.data *= 0.01
    widths = quantize(prune(dense, sparsities=0, **QUICK), 4).ladder.report["rungs"][0]["codes"]["widths"]
    assert widths["model.layers.1.mlp.up_proj.weight"] == 2 < 4 <= widths["model.layers.0.mlp.up_proj.weight"]


def test_a_huge_weight_stays_exact():
    dense = wide_model()
    dense.model.layers[0].mlp.down_proj.weight.data[3, 5] = 40
    model = quantize(prune(copy.deepcopy(dense), sparsities=0, **QUICK), 2)
    found, wanted = (each.model.layers[0].mlp.down_proj.weight for each in (model, dense))
    assert found[3, 5].item() == pytest.approx(40, rel=0.05)
    assert (found[3] - wanted[3]).abs().median() < 0.1  # its row's step is not stretched to reach it


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3", "granite", "llama"])
def test_the_reported_kl_is_from_the_dense_model_with_its_own_head(architecture):
    def dense():
        return sharp_model(architecture)

    with_sizes = prune(dense(), sparsities=(), sizes="12bpw", seeded_rows=0)
    afterwards = quantize(prune(dense(), sparsities=0.3, **QUICK), 4, dense())
    for model in (with_sizes, afterwards):
        assert_reported_kl_is_true(dense(), model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_family_keeps_its_dtype_and_its_codes_in_any_other(dtype, tmp_path):
    model = quantized_family(dtype=dtype)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    model.ladder.save_pretrained(tmp_path / "own")
    wide = load_ladder(tmp_path / "own", dtype="float32", device_map=model.device)
    assert same_bits(snapshot(wide), snapshot(copy.deepcopy(model).float()))
    wide.ladder.save_pretrained(tmp_path / "wide")
    sparse = load_ladder(tmp_path / "own", runtime="sparse", device_map=model.device).float()
    assert held_bytes(sparse) == wide.ladder.size() == load_ladder(tmp_path / "wide").ladder.size()
    assert divergence(wide, sparse, make_ids()) < 2e-3


@pytest.mark.slow
def test_a_distilled_family_keeps_each_rungs_own_norms(tmp_path):
    model = prune(sharp_model(), **QUICK)
    distil(model, sharp_model(), own_text(sharp_model()), tmp_path, values="per_rung", keep_best=False)
    before = rung_snapshots(model)
    after = rung_snapshots(quantize(model, 6, sharp_model()))
    assert not torch.equal(before[0.3]["model.norm.weight"], before[0.6]["model.norm.weight"])
    assert all(torch.equal(before[rung]["model.norm.weight"], after[rung]["model.norm.weight"]) for rung in before)


@pytest.mark.slow
def test_a_quantized_rung_0_is_scored_beside_the_dense_model():
    model = prune(sparsities=(0, 0.5), **QUICK)
    evaluate_ladder(model, make_ids(seed=2))
    quantize(model, 2)
    assert model.ladder.report["rungs"][0]["kl_from"] == "dense"
    assert [row["sparsity"] for row in model.ladder.report["evaluation"]["losses"]] == [0]
    results = evaluate_ladder(model, make_ids(seed=2), dense_model=make_model())
    assert [(row["sparsity"], row["kl"] > 0) for row in results.losses] == [(0, False), (0, True), (0.5, True)]
    assert [line.split()[0] for line in str(results).splitlines()[2:5]] == ["dense", "0%", "50%"]
    assert len(model.ladder.report["evaluation"]["losses"]) == 3


@pytest.mark.slow
def test_an_interrupted_run_leaves_the_family_and_resumes_to_the_same_one(tmp_path):
    def stop(progress):
        if progress.event == "rung":
            raise KeyboardInterrupt

    model, events = prune(**QUICK), []
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        LadderPruner(NO_SEEDED_ROWS, callbacks=[stop], checkpoint_dir=tmp_path).quantize(model, 3, make_ids())
    assert same_bits(snapshot(model), before)
    assert same_rungs(model, prune(**QUICK))
    pruner = LadderPruner(
        NO_SEEDED_ROWS, callbacks=[events.append], checkpoint_dir=tmp_path, offload=tmp_path.with_name("x")
    )
    with pytest.raises(LadderError, match="different size_or_bits"):
        pruner.quantize(model, 4, make_ids())
    pruner.quantize(model, 3, make_ids())
    assert [event.sparsity for event in events if event.event == "rung"] == [0.6]
    assert same_rungs(model, quantize(prune(**QUICK)))


@pytest.mark.slow
def test_what_would_leave_the_grid_is_refused_with_the_order_that_works(tmp_path):
    model = quantized_family()

    def fine_tune():
        settings = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
        data = [{"input_ids": row, "labels": row} for row in make_ids()]
        transformers.Trainer(model.cpu(), settings, train_dataset=data, callbacks=[LadderCallback()]).train()

    for attempt in (
        lambda: distil(model, make_model(), make_ids(), tmp_path),
        fine_tune,
        lambda: prune(model, sparsities=0.8),
        model.ladder.adopt_weights,
        lambda: LadderCallback(config=LadderPruningConfig(sizes="9bpw")),
    ):
        with pytest.raises(LadderError, match=r"[Qq]uantize last"):
            attempt()
    with pytest.raises(LadderError, match="quantized already"):
        quantize(model)


def test_a_model_that_the_family_was_not_pruned_from_is_refused():
    family, other = prune(**QUICK), make_model(seed=1)
    with pytest.raises(LadderError, match="not the model that the family was pruned from"):
        quantize(family, dense=other)
    with pytest.raises(LadderError, match="not the model that the family was pruned from"):
        apply_ladder(family, LadderPruningConfig(sparsities=0.8), make_ids(), dense_model=other)


@pytest.mark.slow
def test_a_dry_run_refuses_what_the_run_would(saved_family, capsys):
    quantized_family().ladder.save_pretrained("small")
    for command, message in {
        "prune family --sizes 9bpw": "use quantize instead",
        "prune family --sparsities 0.5": "only goes on from there",
        "prune small --sparsities 0.9": "Quantize last",
        "quantize family --dense-model ./missing": "missing",
        "quantize ./missing": "folder",
    }.items():
        assert run(f"{command} --dry-run") == 1
        assert message in capsys.readouterr().err
    assert run("prune family --from-sparsity 0.3 --sparsities 0.5 --dry-run") == 0


def test_the_card_recommends_the_smallest_close_rung():
    rungs = [{"sparsity": s, "bytes": size, "held_out_kl": {"text": 0.1}} for s, size in ((0.1, 900), (0.3, 950))]
    assert recommended({"rungs": rungs})["sparsity"] == 0.1


@pytest.mark.parametrize("bits", [1.9, 9, "3", True, float("nan")])
def test_bad_bits_are_refused(bits):
    with pytest.raises(LadderError, match="from 2 to 8"):
        quantize_ladder(make_model(), bits)


@pytest.mark.slow
@pytest.mark.plots
def test_the_commands_work_on_a_quantized_family(saved_family, hub, capsys):
    assert run("quantize base --output small") == 1
    assert "--sizes" in capsys.readouterr().err
    assert run("quantize family --bits 2.5 --dry-run") == 0
    assert "rung 60%" in capsys.readouterr().out
    for command in (
        "quantize family --bits 2.5 --output small --data text.txt --seq-len 16 --seeded-rows 0",
        "eval small --data other/text.txt --seq-len 16 --max-windows 2 --save",
        "bench small --sparsities 0.6 --new-tokens 2 --repeats 1",
        "export small --sparsity 0.3 --output plain",
        "push small me/small",
        "inspect me/small",
    ):
        assert run(command) == 0, capsys.readouterr().err
    assert "quantized to 2.5 bits" in capsys.readouterr().out
    assert "ladder-plots/size.png" in Path("small/README.md").read_text()
    assert same_bits(snapshot(AutoModelForCausalLM.from_pretrained("plain")), snapshot(load_ladder("me/small", 0.3)))
    assert len(evaluate_ladder(load_ladder("small", runtime="sparse"), make_ids()).losses) == 3


@pytest.mark.parametrize("runtime", ["dense", "sparse"])
def test_an_exact_weight_at_a_masked_place_is_refused(runtime, tmp_path):
    model, name = quantized_family(sparsities=0.5), "model.layers.0.mlp.up_proj.weight"
    model.ladder.save_pretrained(tmp_path)
    path = next(tmp_path.glob("weights-1/*values*"))
    stored = {key: tensor.clone() for key, tensor in load_file(path).items()}
    stored[f"{name}.exact_places"] = (~model.ladder.masks()[name]).flatten().nonzero()[:1, 0].int()
    stored[f"{name}.exact_values"] = torch.ones(1)
    save_file(stored, path)
    manifest = json.loads((tmp_path / "ladder.json").read_text())
    (tmp_path / "ladder.json").write_text(json.dumps(manifest | {"checksums": {}}))
    with pytest.raises(LadderError, match=f"the codes of {name} do not fit its mask"):
        load_ladder(tmp_path, runtime=runtime)
