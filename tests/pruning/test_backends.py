import pytest
import torch

from hf_ladder import LadderError
from hf_ladder.pruning.backends import selection
from hf_ladder.pruning.backends.admm import Admm, Schedule
from hf_ladder.pruning.backends.cholesky import cholesky, invert_upper
from hf_ladder.pruning.backends.fisher import Fisher
from hf_ladder.pruning.backends.magnitude import Magnitude
from hf_ladder.pruning.backends.selection import Lowest, drop_lowest
from hf_ladder.pruning.backends.sparsegpt import SparseGpt
from hf_ladder.pruning.backends.wanda import Wanda
from hf_ladder.utils.linalg import Gram, apportion, square_blocks
from tests.support.check_values import INPUTS, WEIGHT, backend_named, factors_for
from tests.support.tiny import BACKENDS, block_matrices, make_model, prune


@pytest.mark.parametrize(
    ("backend", "zeros", "error"),
    [
        # The references for magnitude and SparseGPT remove one weight too many from each group.
        (Magnitude(), 49, 203.784),
        (Wanda(), 48, 197.708),
        (SparseGpt(group_size=8), 50, 177.664),
        (Admm(0.1, Schedule(20, 15, ramp=False)), 48, 122.495),
    ],
)
def test_check_values_of_the_reference_programs(backend, zeros, error):
    weight, mask = backend.prune(
        WEIGHT, torch.ones(6, 16, dtype=torch.bool), Lowest(zeros), *factors_for(backend, INPUTS)
    )
    assert (weight == 0).sum() == (~mask).sum() == zeros
    assert ((weight - WEIGHT) @ INPUTS.T).square().sum() == pytest.approx(error, abs=2e-3)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("seed", range(12))
def test_counts_are_exact_and_nothing_revives(name, seed):
    torch.manual_seed(seed)
    rows, columns, tokens = (int(torch.randint(1, top, ())) for top in (40, 300, 80))
    weight = torch.randn(rows, columns).round(decimals=seed % 3)  # many ties, and survivors that are zero
    inputs = torch.randn(tokens, columns) * (torch.rand(columns) > 0.1) * (torch.rand(columns) * 6).exp()
    backend = backend_named(name)()
    factors = factors_for(backend, inputs, torch.randn(tokens, rows))
    mask = torch.ones(rows, columns, dtype=torch.bool)
    while survivors := int(mask.sum()):
        count = int(torch.randint(survivors // 3, survivors + 1, ()))
        before = weight.clone(), mask.clone()
        new_weight, new_mask = backend.prune(weight, mask, Lowest(count), *factors)
        assert torch.equal(weight, before[0])
        assert torch.equal(mask, before[1])
        assert new_mask.sum() == survivors - count
        assert not (new_mask & ~mask).any()
        assert not new_weight[~new_mask].any()
        assert new_weight.isfinite().all()
        if name in ("magnitude", "wanda"):
            assert torch.equal(new_weight[new_mask], weight[new_mask])
        weight, mask = new_weight, new_mask


def test_sparsegpt_equals_the_column_by_column_algorithm():
    torch.manual_seed(0)
    inputs, weight = torch.randn(400, 300) @ torch.randn(300, 300) / 17, torch.randn(10, 300)
    hessian = 2 * inputs.double().T @ inputs.double()
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(300)
    upper = torch.linalg.cholesky(hessian.inverse(), upper=True)
    expected, kept = weight.double(), torch.ones(10, 300, dtype=torch.bool)
    for column in range(300):
        if column % 128 == 0:
            group = slice(column, column + 128)
            scores = (expected[:, group] / upper.diagonal()[group]) ** 2
            kept[:, group] = scores > scores.median()
        error = expected[:, column] * ~kept[:, column] / upper[column, column]
        expected -= torch.outer(error, upper[column])

    got, mask = SparseGpt().prune(weight, torch.ones_like(kept), Lowest(1500), *factors_for(SparseGpt(), inputs))
    assert torch.equal(mask, kept)
    torch.testing.assert_close(got.double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fisher_does_less_two_sided_damage_than_admm(dtype):
    torch.manual_seed(0)
    weight, mask = torch.randn(200, 120), torch.ones(200, 120, dtype=torch.bool)
    inputs = torch.randn(500, 120) @ torch.randn(120, 120)
    gradients = torch.randn(500, 40) @ torch.randn(40, 200) + torch.randn(500, 200)

    def damage(backend):
        change = backend.prune(weight, mask, Lowest(12000), *factors_for(backend, inputs, gradients))[0] - weight
        return (gradients @ change @ inputs.T).square().sum()

    assert damage(Fisher(matmul_dtype=dtype)) < 0.5 * damage(Admm())


@pytest.mark.parametrize("outputs_per_block", [12, 4])
def test_fisher_finds_the_least_damage_that_its_mask_allows(outputs_per_block):
    """With G ⊗ H written out, the best survivors are the solution of one linear system."""
    torch.manual_seed(0)
    weight, inputs, gradients = torch.randn(12, 10), *(torch.randn(300, n) @ torch.randn(n, n) for n in (10, 12))
    hessian, blocks = inputs.T @ inputs, torch.stack([each.T @ each for each in gradients.split(outputs_per_block, 1)])

    def floored(moments, usual):
        return moments.double() + 0.01 * usual * torch.eye(len(moments))

    right = floored(hessian, hessian.diagonal().quantile(0.5))
    left = floored(torch.block_diag(*blocks), blocks.diagonal(0, 1, 2).mean())
    curvature = torch.kron(0.7 * left + 0.3 * left.diagonal().diag(), right + 0.05 * right.diagonal().diag())

    def solve(backend):
        factors = backend.factor_inputs(hessian), backend.factor_outputs(blocks)
        found, mask = backend.prune(weight, torch.ones(12, 10, dtype=torch.bool), Lowest(60), *factors)
        kept, start = mask.flatten(), weight.double().flatten()
        best = torch.zeros_like(start)
        best[kept] = torch.linalg.solve(curvature[kept][:, kept], (curvature @ start)[kept])
        changes = (found.double().flatten() - start, best - start)
        return found.flatten().double(), best, [change @ curvature @ change for change in changes]

    found, best, _ = solve(Fisher(schedule=Schedule(iterations=400, mask_iterations=4)))
    torch.testing.assert_close(found, best, atol=2e-3, rtol=0)
    damage, least = solve(Fisher())[2]
    assert least <= damage < 1.25 * least


def test_ties_go_to_the_lower_index():
    mask = torch.tensor([[True, False, True, True, True]])
    assert drop_lowest(torch.tensor([[1.0, 0, 2, 1, 1]]), mask, 2).tolist() == [[False, False, True, False, True]]


def test_shares_are_proportional_and_add_up():
    assert apportion(7, torch.tensor([10, 0, 20, 5])).tolist() == [2, 0, 4, 1]


def test_cholesky_adds_damping_and_says_so():
    assert cholesky(torch.eye(3))[1] == 0
    lower, extra = cholesky(torch.tensor([[1.0, 1.05], [1.05, 1.0]]))
    torch.testing.assert_close(lower @ lower.T, torch.tensor([[1.1, 1.05], [1.05, 1.1]]))
    assert extra == pytest.approx(0.1)
    with pytest.raises(LadderError, match="cannot be factorised"):
        cholesky(-torch.eye(3))


def test_triangular_inverse():
    torch.manual_seed(0)
    upper = torch.eye(601) + torch.randn(601, 601).triu(1) / 100
    torch.testing.assert_close(invert_upper(upper) @ upper, torch.eye(601))


def test_sparsegpt_leaves_no_extra_zeros_where_inputs_are_dead():
    model = make_model()
    model.model.layers[0].post_attention_layernorm.weight.data.zero_()
    matrices = block_matrices(prune(model, sparsities=0.5, allocation="uniform", backend="sparsegpt")).values()
    assert 2 * sum(int((matrix == 0).sum()) for matrix in matrices) == sum(matrix.numel() for matrix in matrices)


def test_wide_inputs_are_factorised_in_blocks_as_if_h_were_zero_outside_them():
    torch.manual_seed(0)
    # Products of whole numbers add up exactly, in whichever order a library takes them.
    weight, inputs = torch.randn(6, 22), (torch.randn(90, 22) @ torch.randn(22, 22)).round()
    gram = Gram((22,), inputs.device, largest_block=8)
    gram.add(inputs)
    blocks, whole = gram.total(), torch.block_diag(*(each.T @ each for each in inputs.split(8, 1)))
    assert blocks.shape == (22, 8)
    assert torch.equal(torch.block_diag(*square_blocks(blocks)), whole)
    outputs = factors_for(Fisher(), inputs, torch.randn(90, 6))[1]

    def pruned(hessian):
        factors = Fisher().factor_inputs(hessian)
        return Fisher().prune(weight, torch.ones(6, 22, dtype=torch.bool), Lowest(60), factors, outputs)

    torch.testing.assert_close(pruned(blocks), pruned(whole), atol=1e-4, rtol=1e-3)


def test_an_update_keeps_the_basis_and_measures_the_variance_along_it():
    torch.manual_seed(0)
    first, second = (torch.randn(90, 12) @ torch.randn(12, 12) for _ in range(2))
    earlier = Fisher().factor_inputs(first.T @ first)
    torch.testing.assert_close(Fisher().update_inputs(first.T @ first, earlier), earlier, atol=1e-4, rtol=1e-4)
    basis, updated = earlier["basis"].clone(), Fisher().update_inputs(second.T @ second, earlier)
    assert torch.equal(updated["basis"], basis)
    variances = (second / second.norm(dim=0) @ basis).square().sum(0)
    torch.testing.assert_close(updated["spectrum"], variances + Fisher.input_damping, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("margin", [1, 256])
@pytest.mark.parametrize("decimals", [0, 5])
def test_the_lowest_of_many_scores_are_those_of_a_full_sort(decimals, margin, monkeypatch):
    monkeypatch.setattr(selection, "_SAMPLE_MARGIN", margin)
    torch.manual_seed(0)
    scores, mask = torch.randn(400, 500).abs().round(decimals=decimals), torch.rand(400, 500) < 0.6
    order = scores.masked_fill(~mask, torch.inf).flatten().argsort(stable=True)
    for count in (1, 777, 60_000, int(mask.sum()) - 1, int(mask.sum())):
        assert torch.equal(drop_lowest(scores, mask, count).flatten(), mask.flatten().index_fill(0, order[:count], 0))
