from dataclasses import replace

import pytest
import torch
import transformers

from hf_ladder import LadderError, LadderPruningConfig, apply_ladder, load_ladder
from hf_ladder.attachment import attached
from tests.support.tiny import (
    QUICK,
    block_matrices,
    divergence,
    make_ids,
    make_model,
    prune,
    same_bits,
    same_rungs,
    snapshot,
)


def nests(sparser, denser):
    return not any((sparser[name] & ~denser[name]).any() for name in denser)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"search": "exact", "backend": "sparsegpt"}, {"allocation": "lsa"}])
def test_a_saved_family_gains_a_sparser_rung(settings, tmp_path):
    prune(allocation="owl", backend="wanda", exclude_modules=["o_proj"]).ladder.save_pretrained(tmp_path)
    before = {sparsity: snapshot(load_ladder(tmp_path, sparsity)) for sparsity in (0.3, 0.6)}
    prune(load_ladder(tmp_path), sparsities=(0.7,), **settings).ladder.save_pretrained(tmp_path, overwrite=True)
    model = load_ladder(tmp_path)
    assert model.ladder.sparsities == (0.3, 0.6, 0.7)
    masks = model.ladder.masks()
    assert nests(masks, model.ladder.masks(0.6))
    assert not any("o_proj" in name for name in masks)
    assert sum(int((~mask).sum()) for mask in masks.values()) == 7 * sum(map(torch.numel, masks.values())) // 10
    assert [rung["run"] for rung in model.ladder.report["rungs"]] == [0, 0, 1]
    for sparsity, weights in before.items():
        model.ladder.select(sparsity)
        assert same_bits(snapshot(model), weights)


def test_going_on_from_a_middle_rung_says_what_it_leaves_out(caplog):
    model = prune()
    model.ladder.select(0.3)
    assert prune(model, sparsities=(0.3, 0.5)).ladder.sparsities == (0.3, 0.5)
    assert "Rungs [0.6]" in caplog.text


def pruned_elsewhere():
    model = make_model()
    for weight in block_matrices(model).values():
        weight.data[:, ::2] = 0
    return model


@pytest.mark.parametrize("settings", [{}, {"allocation": "uniform", "backend": "sparsegpt"}])
def test_another_tools_zeros_are_kept(settings):
    model = pruned_elsewhere()
    theirs, weights = {name: weight.cpu() != 0 for name, weight in block_matrices(model).items()}, snapshot(model)
    prune(model, sparsities=(0.5, 0.7), **settings)
    assert same_bits(model.ladder.masks(0.5), theirs)
    assert nests(model.ladder.masks(0.7), theirs)
    model.ladder.select(0.5)
    assert same_bits(snapshot(model), weights)


@pytest.mark.slow
def test_a_dense_model_pulls_the_result_towards_itself():
    dense, config, rows = make_model(), LadderPruningConfig(sparsities=(0.6,)), make_ids(64, 24)
    guided = apply_ladder(pruned_elsewhere(), config, rows, dense_model=dense)
    assert divergence(dense, guided, rows) < divergence(dense, apply_ladder(pruned_elsewhere(), config, rows), rows)
    assert same_bits(snapshot(dense), snapshot(make_model()))


def test_trained_weights_start_a_new_family():
    model = prune()
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    zeros = model.ladder.masks()
    assert prune(model, sparsities=(0.7,)).ladder.sparsities == (0.7,)
    assert nests(model.ladder.masks(), zeros)


@pytest.mark.slow
def test_pruning_cannot_go_back():
    with pytest.raises(LadderError, match="zero already"):
        prune(pruned_elsewhere(), sparsities=(0.4, 0.7))
    with pytest.raises(LadderError, match=r"stands on rung 0\.6"):
        prune(prune(), sparsities=(0.5, 0.7))
    with pytest.raises(LadderError, match="own targets"):
        prune(prune(), sparsities=(0.7,), target_modules=["up_proj"])
    with pytest.raises(LadderError, match="vocabulary"):
        apply_ladder(pruned_elsewhere(), None, make_ids(), dense_model=make_model(vocab_size=80))


@pytest.mark.slow
def test_going_on_from_a_family_finds_its_dense_model(saved_family):
    config, dense = LadderPruningConfig(sparsities=[0.8]), transformers.AutoModelForCausalLM.from_pretrained("base")
    found, named, alone = (
        apply_ladder(load_ladder(saved_family), config, make_ids(), dense_model=each) for each in (None, dense, False)
    )
    assert same_rungs(found, named)
    assert [each.ladder.report["rungs"][-1]["kl_from"] for each in (found, alone)] == ["dense", "input"]


def test_a_rung_that_format_1_stored_inexactly_is_still_the_one_that_is_meant():
    model = prune(sparsities=0.3, **QUICK)
    attachment, stored = attached(model), 0.1 + 0.2
    exact = attachment.family
    attachment.family = replace(exact, rungs={stored: stored}, section=lambda rung, *rest: exact.section(0.3, *rest))
    attachment.rung = stored
    model.ladder.report["rungs"][0].update(rung=stored, sparsity=stored)
    assert prune(model, sparsities=(0.3, 0.5), **QUICK).ladder.sparsities == (stored, 0.5)
