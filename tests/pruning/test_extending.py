"""A new backend, allocation or selection needs no change to the rest of the package."""

import pytest
import torch

from hf_ladder import config, load_ladder
from hf_ladder.pruning.backends import backend_class
from hf_ladder.pruning.backends.selection import Selection
from tests.support.check_values import factors_for
from tests.support.tiny import BACKENDS, block_matrices, make_model, make_rows, prune, run


@pytest.fixture(autouse=True)
def toys(monkeypatch):
    monkeypatch.setitem(config.BACKENDS, "toy", "tests.support.toys:BrainDamage")
    monkeypatch.setitem(config.ALLOCATIONS, "toy", "tests.support.toys:LaterIsSparser")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["", "--search exact --step-fraction 0.5", "--allocation owl", "--allocation toy"])
def test_one_line_makes_a_backend_work_everywhere(method, workspace):
    make_model("mixtral").save_pretrained("experts")
    command = f"prune experts --output family --backend toy --sparsities 0.25 0.5 --num-samples 4 {method}"
    assert run(f"{command} --dry-run") == 0
    assert run(command) == 0
    matrices = block_matrices(load_ladder("family")).values()
    assert 2 * sum(int((matrix == 0).sum()) for matrix in matrices) == sum(matrix.numel() for matrix in matrices)
    assert "with toy" in (workspace / "family/README.md").read_text()


def test_the_toy_backend_prunes_by_its_own_rule():
    dense, rows = make_model(), make_rows()
    block = dense.model.layers[0]
    inputs = block.input_layernorm(dense.model.embed_tokens(rows.to(dense.device))).flatten(0, 1)
    scores = block.self_attn.q_proj.weight.square() * inputs.square().sum(0)
    masks = prune(rows=rows, backend="toy", allocation="uniform", sparsities=0.5).ladder.masks()
    assert torch.equal(masks["model.layers.0.self_attn.q_proj.weight"], (scores > scores.median()).cpu())


def test_the_toy_allocation_sets_each_matrixs_sparsity():
    matrices = prune(allocation="toy", sparsities=0.5).ladder.report["rungs"][0]["matrices"]
    for name, sparsity in matrices.items():
        assert sparsity == pytest.approx(0.42 if ".0." in name else 0.58, abs=0.01)


class TwoOfFour(Selection):
    def __call__(self, scores, mask):
        groups = scores.reshape(-1, 4)
        return mask & (groups.argsort(1).argsort(1) >= 2).view(mask.shape)


@pytest.mark.parametrize("name", BACKENDS)
def test_every_backend_follows_any_selection(name):
    torch.manual_seed(0)
    backend, weight = backend_class(name)(), torch.randn(12, 260)
    factors = factors_for(backend, torch.randn(400, 260), torch.randn(400, 12))
    pruned, mask = backend.prune(weight, torch.ones(12, 260, dtype=torch.bool), TwoOfFour(), *factors)
    assert (mask.view(-1, 4).sum(1) == 2).all()
    assert torch.equal(pruned != 0, mask)
