import pytest
import torch

from hf_ladder.pruning.allocation.baselines import dsa, lsa, owl
from hf_ladder.pruning.allocation.baselines.fixed import exact_counts
from hf_ladder.pruning.allocation.baselines.scores import centred_spread
from hf_ladder.pruning.backends.selection import Lowest
from hf_ladder.pruning.backends.sparsegpt import SparseGpt
from tests.support.check_values import INPUTS, WEIGHT
from tests.support.tiny import block_matrices, make_ids, make_model, prune

HESSIAN = 2 * INPUTS.T @ INPUTS


def test_scores_match_the_check_values():
    assert lsa.half_removal_error(WEIGHT, HESSIAN, group_size=8) == pytest.approx(337.747, abs=2e-3)
    variance = dsa.log_variance([(WEIGHT, HESSIAN.diagonal())])
    assert variance == pytest.approx(0.681072, abs=1e-5)
    assert dsa.importances([variance]).item() == pytest.approx(0.640891, abs=1e-5)


def test_mappings_match_the_check_values(caplog):
    def sparsities(offsets):
        return pytest.approx((0.7 + offsets).tolist(), abs=1e-5)

    assert sparsities(owl.block_offsets([1, 2, 5])) == [0.76667, 0.72667, 0.60667]
    assert sparsities(centred_spread(dsa.importances([1.0, 1.4, 2.0]))) == [0.72344, 0.76828, 0.60828]
    assert "1 of 3 blocks" in caplog.text
    assert sparsities(lsa.matrix_offsets([1, 2, 5], [1, 4, 4])) == [0.50, 0.68, 0.77]


def test_lsa_takes_half_of_a_narrow_last_group():
    assert lsa.half_removal_error(torch.ones(1, 11), torch.eye(11), group_size=8) == 5


@pytest.mark.parametrize("seed", range(30))
def test_budgets_are_met_whatever_the_profile(seed):
    torch.manual_seed(seed)
    sizes = torch.randint(1, 10 ** (seed % 9 + 1), (12,))
    masked = (sizes * torch.rand(12, dtype=torch.float64) * (seed % 2)).long()
    for budget in (int(masked.sum()), int(torch.randint(masked.sum(), sizes.sum(), ())), int(sizes.sum()) - 1):
        counts = exact_counts(torch.randn(12, dtype=torch.float64), sizes, masked, budget)
        assert counts.sum() == budget
        assert (masked <= counts).all()
        assert (counts <= sizes).all()


def test_a_profile_in_range_is_only_rounded():
    sparsities, sizes = torch.tensor([0.5, 0.68, 0.77], dtype=torch.float64), torch.tensor([100, 400, 400])
    assert exact_counts(sparsities, sizes, torch.zeros(3, dtype=torch.long), 630).tolist() == [50, 272, 308]


@torch.no_grad()
def inputs_of(model, rows):
    seen = {}
    hooks = [
        model.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(
            lambda module, args, name=name: seen.update({name: args[0].flatten(0, 1)})
        )
        for name in block_matrices(model)
    ]
    model(rows.to(model.device))
    for hook in hooks:
        hook.remove()
    return seen


def test_owl_prunes_a_model_as_its_formula_says():
    model, rows = make_model(num_hidden_layers=3), make_ids()
    for index, block in enumerate(model.model.layers):
        block.mlp.up_proj.weight.data[: index**2, :8] *= 40
    inputs, weights = inputs_of(model, rows), block_matrices(model)
    shares = []
    for index in range(3):
        names = [name for name in weights if f".{index}." in name]
        scores = torch.cat([(weights[name].abs() * inputs[name].norm(dim=0)).flatten() for name in names])
        shares.append((scores > 10 * scores.mean()).float().mean().item())
    scaled = [(share - min(shares)) / (max(shares) - min(shares)) for share in shares]
    report = prune(model, rows, allocation="owl", backend="wanda", sparsities=(0.7,)).ladder.report
    for name, sparsity in report["rungs"][0]["matrices"].items():
        expected = 0.7 - 0.16 * (scaled[int(name.split(".")[2])] - sum(scaled) / 3)
        assert sparsity == pytest.approx(expected, abs=1 / weights[name].numel())


def test_each_block_is_calibrated_on_the_pruned_blocks_before_it():
    expected, rows = make_model(num_hidden_layers=3), make_ids()
    for index in range(3):
        inputs = inputs_of(expected, rows)
        for name, weight in block_matrices(expected).items():
            if f".{index}." in name:
                factors = SparseGpt().factor_inputs(inputs[name].T @ inputs[name] * 2 / len(rows))
                everything = torch.ones_like(weight, dtype=torch.bool)
                weight.data = SparseGpt().prune(weight.data, everything, Lowest(weight.numel() // 2), factors, {})[0]
    model = prune(make_model(num_hidden_layers=3), rows, allocation="uniform", backend="sparsegpt", sparsities=(0.5,))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-3, rtol=0)


def test_flat_scores_give_uniform_and_a_warning(caplog):
    model = prune(make_model(num_hidden_layers=1), allocation="owl", sparsities=(0.5,))
    assert set(model.ladder.report["rungs"][0]["matrices"].values()) == {0.5}
    assert "allocation is uniform" in caplog.text
