"""A model is known by all of its weights, in whichever dtype it was loaded."""

import copy
import json
import shutil
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.tiny_models import tiny_model
from hf_ladder import LadderError, LadderPruningConfig, apply_ladder, evaluate_ladder, load_ladder
from tests.support.distilling import distil
from tests.support.tiny import QUICK, make_ids, make_model, prune, same_rungs

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: Its matrices and its embeddings are longer than any sample of their first values.
LARGE = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1}


def is_taken_for_the_dense_model(candidate, family):
    try:
        evaluate_ladder(family, make_ids(2), dense_model=candidate)
    except LadderError as error:
        if "not the model" not in str(error):
            raise
        return False
    return True


def with_last_value_changed(model, name):
    changed = copy.deepcopy(model)
    changed.get_parameter(name).data.view(-1)[-1] += 0.125
    return changed


def publish(hub, model, folder, **others):
    model.save_pretrained(folder)
    hub.create("lab/base", files={path.name: path.read_bytes() for path in folder.iterdir()} | others)


def is_pushed_in_public(hub, family):
    name = f"me/family-{len(hub.repos)}"
    family.ladder.push_to_hub(name)
    return not hub.repos[name]["private"]


def test_a_change_to_any_weight_makes_another_model():
    dense = make_model("mixtral", **LARGE)
    family = prune(copy.deepcopy(dense), sparsities=0.5, **QUICK)
    assert is_taken_for_the_dense_model(dense, family)
    for name, _ in dense.named_parameters():
        assert not is_taken_for_the_dense_model(with_last_value_changed(dense, name), family), name
    dense.model.norm.weight.data[-1] += 1e-6
    assert not is_taken_for_the_dense_model(dense, family)


@pytest.mark.slow
@pytest.mark.parametrize(("stored", "pruned"), list(product(DTYPES, DTYPES)), ids=str)
def test_the_dense_model_is_known_in_any_dtype(stored, pruned, tmp_path):
    make_model("mixtral", **LARGE).to(stored).save_pretrained(tmp_path)
    family = prune(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=pruned), sparsities=0.5, **QUICK)
    for dtype in DTYPES:
        dense = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
        assert is_taken_for_the_dense_model(dense, family), dtype
        assert not is_taken_for_the_dense_model(with_last_value_changed(dense, "model.norm.weight"), family), dtype


@pytest.mark.parametrize("dtypes", [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32]], ids=str)
def test_a_model_that_was_never_saved_is_known_after_a_cast(dtypes):
    dense, family = make_model(), prune(sparsities=0.5, **QUICK)
    for dtype in dtypes:
        dense.to(dtype)
    assert apply_ladder(family, LadderPruningConfig(sparsities=0.6, **QUICK), make_ids(), dense_model=dense)


def test_a_released_family_finds_its_dense_model_and_no_other(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "family/format-2/own", tmp_path / "family")
    make_model(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    family = load_ladder(tmp_path / "family")
    assert "kl" in evaluate_ladder(family, make_ids(2)).losses[-1]
    for dtype in DTYPES:
        dense = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=dtype)
        assert is_taken_for_the_dense_model(dense, family)
        assert not is_taken_for_the_dense_model(with_last_value_changed(dense, "model.norm.weight"), family)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["mixtral", "gpt2"])
def test_only_the_published_weights_are_pushed_in_public(architecture, hub, tmp_path):
    publish(hub, make_model(architecture, **LARGE), tmp_path / "base")
    published = AutoModelForCausalLM.from_pretrained("lab/base")
    assert is_pushed_in_public(hub, prune(copy.deepcopy(published).bfloat16(), sparsities=0.5, **QUICK))
    for name, parameter in published.named_parameters():
        if parameter.numel() > 1024:
            family = prune(with_last_value_changed(published, name), sparsities=0.5, **QUICK)
            assert not is_pushed_in_public(hub, family), name


@pytest.mark.slow
def test_private_weights_stay_private_however_they_got_into_a_family(hub, tmp_path):
    publish(hub, make_model(**LARGE), tmp_path / "base")
    published = AutoModelForCausalLM.from_pretrained("lab/base")
    tuned, config = with_last_value_changed(published, "lm_head.weight"), LadderPruningConfig(sparsities=0.5, **QUICK)
    guided = apply_ladder(copy.deepcopy(tuned), config, make_ids(), dense_model=published)
    assert not is_pushed_in_public(hub, guided)

    edited, taught, older = (apply_ladder(copy.deepcopy(published), config, make_ids()) for _ in range(3))
    edited.lm_head.weight.data[5, 1] += 1
    assert not is_pushed_in_public(hub, edited)
    distil(taught, tuned, make_ids(16), tmp_path / "run", max_steps=1)
    assert not is_pushed_in_public(hub, taught)
    # 0.3.0 compared only the first values of some tensors with the Hub's.
    older.ladder.save_pretrained(tmp_path / "older")
    report = json.loads((tmp_path / "older/ladder_report.json").read_text())
    report["model"]["origin"].pop("identity", None)
    (tmp_path / "older/ladder_report.json").write_text(json.dumps(report))
    assert not is_pushed_in_public(hub, load_ladder(tmp_path / "older"))


def test_a_change_of_dtype_is_not_taken_for_training():
    family = prune(make_model(dtype=torch.bfloat16, **LARGE), sparsities=0.5, **QUICK)
    for dtype in (torch.float16, torch.float32, torch.bfloat16):
        assert not family.to(dtype).ladder.report["fine_tuned"]


@pytest.mark.parametrize(("dtype", "is_offline"), [("auto", True), ("bfloat16", False)])
def test_a_cache_dir_loses_neither_licence_nor_unloaded_tensors(dtype, is_offline, hub, tmp_path, monkeypatch):
    """In its own dtype, the model is still mapped from that cache. In another, nothing shows where it came from."""
    make_model().save_pretrained(tmp_path / "base")
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "base/model.safetensors").items()}
    save_file(tensors | {"mtp.weight": torch.arange(4.0)}, tmp_path / "base/model.safetensors", {"format": "pt"})
    (tmp_path / "base/LICENSE").write_text("terms")
    hub.create("lab/base", files={path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()})
    model = AutoModelForCausalLM.from_pretrained("lab/base", cache_dir=tmp_path / "elsewhere", dtype=dtype)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    prune(model, **QUICK).ladder.export(tmp_path / "export")
    assert load_file(tmp_path / "export/model.safetensors")["mtp.weight"].tolist() == [0, 1, 2, 3]
    assert is_offline or (tmp_path / "export/LICENSE").read_text() == "terms"
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.safetensors"))


def test_an_older_revision_in_a_cache_dir_keeps_its_own_licence(hub, tmp_path):
    def files(seed):
        make_model(dtype=torch.bfloat16, seed=seed).save_pretrained(tmp_path / "base")
        return {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()} | {"LICENSE": b"%d" % seed}

    hub.create("lab/revised", files=files(0))
    older = hub.repos["lab/revised"]["branches"]["main"]
    hub.commit("lab/revised", "main", files(1))
    model = AutoModelForCausalLM.from_pretrained(
        "lab/revised", revision=older, cache_dir=tmp_path / "own", dtype="float32"
    )
    prune(model, **QUICK).ladder.export(tmp_path / "export")
    assert (tmp_path / "export/LICENSE").read_text() == "0"
    assert model.ladder.report["model"]["origin"]["revision"] == older


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_change_of_dtype_hides_no_edit(dtype):
    family = prune(make_model(**LARGE), sparsities=0.5, **QUICK)
    family.model.embed_tokens.weight.data[5:, 1] += 3
    assert family.to(dtype).ladder.report["fine_tuned"]


def test_a_buffer_that_is_saved_counts_as_a_weight():
    family = prune(tiny_model("deepseek_v3"), sparsities=0.5, **QUICK)
    assert not family.ladder.report["fine_tuned"]
    next(buffer for name, buffer in family.named_buffers() if "correction_bias" in name).add_(1)
    assert family.ladder.report["fine_tuned"]


def test_pruning_and_loading_outlive_a_rename_in_transformers(tmp_path, monkeypatch, caplog):
    make_model().save_pretrained(tmp_path / "base")
    first, second = (AutoModelForCausalLM.from_pretrained(tmp_path / "base") for _ in range(2))
    prune(first, **QUICK).ladder.save_pretrained(tmp_path / "family")
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
    assert same_rungs(prune(second, **QUICK), load_ladder(tmp_path / "family"))
    assert "cannot follow how this version of transformers renames" in caplog.text


def with_dead_rows():
    model = make_model(**LARGE)
    model.model.layers[0].mlp.up_proj.weight.data[:5] = 0
    model.model.layers[0].mlp.down_proj.weight.data[:, :5] = 0
    return model


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"sizes": ["6bpw"]}, {"sparsities": [0.01]}, {"sparsities": ["2:4"]}])
def test_a_model_with_a_few_dead_rows_is_dense(settings):
    family = apply_ladder(with_dead_rows(), LadderPruningConfig(seeded_rows=0, **settings), make_ids())
    assert family.ladder.report["rungs"][0]["kl_from"] == "dense"
    assert is_taken_for_the_dense_model(with_dead_rows(), family)


@pytest.mark.slow
def test_a_size_keeps_the_zeros_of_a_pruned_checkpoint():
    model = make_model(**LARGE)
    model.load_state_dict(prune(make_model(**LARGE), sparsities=0.2, **QUICK).state_dict())
    zeros = {name: parameter == 0 for name, parameter in model.named_parameters()}
    apply_ladder(model, LadderPruningConfig(sizes=["6bpw"], seeded_rows=0), make_ids())
    assert not any(model.get_parameter(name)[zeros[name]].any() for name in model.ladder.masks())
