"""N:M patterns."""

import pytest
import torch

from hf_ladder import LadderError, LadderPruningConfig, load_ladder
from hf_ladder.pruning.backends.selection import PerGroup
from hf_ladder.pruning.backends.sparsegpt import SparseGpt
from tests.support.tiny import BACKENDS, QUICK, block_matrices, divergence, make_ids, make_model, prune, run


def kept_in_each_group(model, group, inputs_first=()):
    matrices = (
        each.mT if any(part in name for part in inputs_first) else each for name, each in block_matrices(model).items()
    )
    return {count for matrix in matrices for count in (matrix != 0).reshape(-1, group).sum(1).tolist()}


@pytest.mark.parametrize("backend", BACKENDS)
def test_patterns_of_one_m_nest_with_any_backend(backend):
    model = prune(sparsities=["1:4", "3:4", "2:4"], backend=backend, seeded_rows=0)
    assert model.ladder.sparsities == (0.25, 0.5, 0.75)
    denser = None
    for kept in (3, 2, 1):
        model.ladder.select(f"{kept}:4")
        assert kept_in_each_group(model, 4) == {kept}
        masks = {name: matrix != 0 for name, matrix in block_matrices(model).items()}
        assert denser is None or not any((masks[name] & ~denser[name]).any() for name in masks)
        denser = masks


@pytest.mark.parametrize(
    ("architecture", "inputs_first"), [("gpt2", ["c_"]), ("mixtral", []), ("gpt_oss", ["experts"])]
)
def test_groups_run_along_the_inputs_however_a_matrix_is_stored(architecture, inputs_first):
    model = prune(make_model(architecture), sparsities="2:4", seeded_rows=0)
    assert kept_in_each_group(model, 4, inputs_first) == {2}


def test_a_third_is_exact():
    model = prune(make_model(hidden_size=24, head_dim=12), sparsities="2:3", backend="wanda", allocation="uniform")
    assert kept_in_each_group(model, 3) == {2}
    assert 3 * model.ladder.report["rungs"][0]["masked"] == model.ladder.report["model"]["target_weights"]


def test_sparsegpt_is_the_published_sweep():
    torch.manual_seed(0)
    weight, inputs = torch.randn(6, 264), torch.randn(600, 264) @ torch.randn(264, 264)
    hessian = inputs.T @ inputs
    backend = SparseGpt()
    found, mask = backend.prune(weight, weight != 0, PerGroup(2, 4), backend.factor_inputs(hessian), {})

    damped = hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(264)
    upper, expected = torch.linalg.cholesky(damped.inverse(), upper=True), weight.double()
    removed = torch.zeros_like(mask)
    for column in range(264):
        if column % 4 == 0:
            scores = (expected[:, column : column + 4] / upper.diagonal()[column : column + 4]) ** 2
            removed.scatter_(1, column + scores.topk(2, largest=False).indices, True)
        error = expected[:, column] * removed[:, column] / upper[column, column]
        expected[:, column:] -= error[:, None] * upper[column, column:]
    assert torch.equal(mask, ~removed)
    torch.testing.assert_close(found, expected.float(), atol=2e-3, rtol=0)


def test_the_default_repairs_and_beats_sparsegpt():
    rows, unseen = make_ids(64, 24), make_ids(64, 24, seed=1)
    ours = prune(rows=rows, sparsities="2:4", seeded_rows=0)
    theirs = prune(rows=rows, sparsities="2:4", allocation="uniform", backend="sparsegpt")
    assert any(repair["kept"] for repair in ours.ladder.report["runs"][0]["repairs"])
    assert divergence(make_model(), ours, unseen) < divergence(make_model(), theirs, unseen)


@pytest.mark.slow
def test_the_command_saves_the_pattern_and_goes_on_from_it(workspace, capsys):
    assert run("prune base --sparsities 3:4 --output family --num-samples 4 --seeded-rows 0") == 0
    assert "3:4" in capsys.readouterr().out
    assert LadderPruningConfig.from_pretrained("family").sparsities == ("3:4",)
    assert run("prune family --sparsities 2:4 --output more --num-samples 4 --seeded-rows 0") == 0
    assert [kept_in_each_group(load_ladder("more", rung), 4) for rung in (0.25, 0.5)] == [{3}, {2}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparsities": ["2:4", "4:8"]}, "same M"),
        ({"sparsities": ["2:4", 0.7]}, "same M"),
        ({"sparsities": "5:4"}, "from 1 to M"),
        ({"sparsities": "0:4"}, "from 1 to M"),
        ({"sparsities": "2:4", "allocation": "owl"}, "same sparsity"),
        ({"sparsities": "8:16"}, "down_proj.weight has 24 inputs"),
    ],
)
def test_what_cannot_be_a_pattern_is_refused(settings, message):
    with pytest.raises(LadderError, match=message):
        prune(**settings)


def test_an_unstructured_rung_cannot_go_on_to_a_pattern():
    with pytest.raises(LadderError, match="keeps fewer than 2 of some 4"):
        prune(prune(sparsities=0.4, backend="magnitude", allocation="uniform"), sparsities="2:4")


def test_a_card_does_not_call_a_pattern_unstructured(tmp_path):
    prune(sparsities="2:4", **QUICK).ladder.export(tmp_path)
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert "a semi-structured sparsity of 50%" in card
    assert "unstructured" not in card
