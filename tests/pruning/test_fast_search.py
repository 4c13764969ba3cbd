import copy

import pytest
import torch

from hf_ladder.calibration.runner import Runner
from hf_ladder.curvature.damage import estimate_damage
from hf_ladder.pruning.allocation.fast import as_candidate, change_of
from tests.support.searching import calibrated
from tests.support.tiny import divergence, log_loss, make_ids, make_model, prune, same_bits, snapshot


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize(("criterion", "size", "tolerance"), [("perplexity", 1e-4, 0.03), ("kl", 1e-2, 0.3)])
def test_estimated_damage_is_the_measured_damage(architecture, criterion, size, tolerance):
    """At the dense model, the loss has only a first-order term to speak of, and the KL only a second-order one."""
    dense, rows = make_model(architecture), make_ids(96, 24)
    calibration = calibrated(copy.deepcopy(dense), rows, criterion=criterion)
    changes = {target: size * torch.randn_like(target.read()) for target in calibration.targets}
    with torch.no_grad():
        estimates = estimate_damage(calibration, torch.arange(len(rows)), changes.get)[1]
    measure = {"perplexity": lambda m: log_loss(m, rows), "kl": lambda m: divergence(dense, m, rows)}[criterion]
    measured = []
    for target, change in changes.items():
        changed = copy.deepcopy(dense)
        changed.get_parameter(target.name).data += target.stored(change)
        measured.append(measure(changed) - measure(dense))
    errors = torch.tensor([estimates[target] for target in changes]) - torch.tensor(measured)
    assert errors.norm() < tolerance * torch.tensor(measured).norm()


def test_a_matrix_that_does_not_matter_goes_first():
    model = make_model(num_hidden_layers=3)
    model.model.layers[1].mlp.down_proj.weight.data *= 1e-3
    matrices = prune(model, make_ids(16), sparsities=(0.3,)).ladder.report["rungs"][0]["matrices"]
    assert all(name.startswith("model.layers.1.mlp") for name in sorted(matrices, key=matrices.get)[-3:])


@pytest.mark.slow
def test_each_part_of_the_default_helps_on_unseen_rows():
    def damage(**settings):
        return divergence(make_model(), prune(rows=make_ids(64, 24), **settings), make_ids(64, 24, seed=1))

    assert damage() < damage(repair_passes=0) < damage(allocation="uniform", backend="sparsegpt")


@pytest.mark.slow
def test_block_runs_grow_linearly_with_depth():
    def block_runs(depth):
        model, runs = make_model(num_hidden_layers=depth), []
        for block in model.model.layers:
            block.mlp.register_forward_hook(lambda *args: runs.append(1))
        prune(model)
        return len(runs)

    assert block_runs(12) <= 5 * block_runs(3)


def test_blocks_that_cannot_be_skipped_give_the_same_family(monkeypatch):
    expected = snapshot(prune(num_samples=4))
    monkeypatch.setattr(Runner, "_skipping_is_exact", lambda self, probe: False)
    assert same_bits(snapshot(prune(num_samples=4)), expected)


def test_a_candidate_in_bytes_keeps_small_columns_as_exact_as_large_ones():
    torch.manual_seed(0)
    change = torch.randn(2, 50, 60) * torch.logspace(-6, 3, 60)
    change[:, 7], change[..., 9] = 0, 0
    candidate = as_candidate(change.clone(), change != 0, in_bytes=True)
    assert candidate["change"].element_size() == 1
    assert ((change_of(candidate, torch.float32) - change).norm(dim=1) <= 0.01 * change.norm(dim=1)).all()
