import pytest
import torch

from hf_ladder.curvature.moments import output_moments


def gradients():
    return torch.randn(200, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("with_a_gradient", [200, 5, 0])
def test_usual_gradients_count_in_full_however_many_tokens_have_none(with_a_gradient):
    gradient = gradients()
    gradient[with_a_gradient:] = 0
    torch.testing.assert_close(output_moments(gradient)[0], gradient.T @ gradient)


def test_an_expert_with_no_tokens_adds_nothing():
    assert not output_moments(gradients()[:0]).any()


@pytest.mark.parametrize("tokens", [2, 5, 10])
def test_a_huge_gradient_is_capped_among_an_experts_few_tokens(tokens):
    gradient = gradients()[:tokens]
    longest = gradient[1:].square().sum(1).max()
    gradient[0] *= 1e4
    assert output_moments(gradient)[0].trace() < (101 + tokens) * longest


def test_one_huge_gradient_does_not_outweigh_the_rest():
    usual, steep = gradients(), gradients()
    steep[0] *= 1e4
    given = steep.clone()
    assert 1.3 < output_moments(steep)[0].trace() / usual.square().sum() < 2
    assert torch.equal(steep, given)
