import torch

from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import LinearHead
from hf_ladder.losses.objective import Objective
from tests.support.tiny import make_ids


def test_only_positions_over_the_cap_are_weighted_down():
    torch.manual_seed(0)
    weight, dense = torch.randn(67, 8), torch.randn(1, 12, 8)
    hidden = (dense + 0.1 * torch.randn_like(dense)).index_copy(1, torch.tensor([3]), -9 * dense[:, 3:4])
    wanted, found = (dense @ weight.T).log_softmax(-1), (hidden.requires_grad_() @ weight.T).log_softmax(-1)
    kl = (wanted.exp() * (wanted - found)).sum(-1)[0, :-1]
    assert (kl > 10).tolist() == [place == 3 for place in range(11)]
    (uncapped,) = torch.autograd.grad(kl.sum(), hidden, retain_graph=True)
    (kl * (10 / kl.detach()).clamp(max=1)).sum().backward()

    head = LinearHead(weight, None)
    objective, first = Objective(head, make_ids(1), Predictions(head, dense)), torch.tensor([0])
    torch.testing.assert_close(objective.kl_gradient(first, hidden), uncapped)
    got = objective.gradients(first, hidden, torch.rand(1, 11), kl_cap=10)
    torch.testing.assert_close(got.gradient, hidden.grad)
    torch.testing.assert_close(got.value.float(), kl.sum())
