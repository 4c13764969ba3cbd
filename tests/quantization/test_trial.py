import copy

import pytest
import torch

from hf_ladder.quantization.widths import rounding_damages
from tests.support.searching import calibrated
from tests.support.tiny import divergence, make_ids, make_model

ROWS = make_ids(96, 24)


def damages(model):
    """With the errors that they are of."""
    model.set_experts_implementation("eager")
    calibration, generator = calibrated(model, ROWS), torch.Generator().manual_seed(0)
    errors = {target: 1e-2 * torch.randn(target.matrix.shape, generator=generator) for target in calibration.targets}
    with torch.no_grad():
        return list(rounding_damages(calibration, errors.get).values()), errors


def test_a_trials_damage_is_the_kl_that_the_error_adds():
    dense = make_model()
    estimates, errors = damages(copy.deepcopy(dense))
    measured = []
    for target, error in errors.items():
        changed = copy.deepcopy(dense)
        changed.get_parameter(target.name).data += error
        measured.append(divergence(dense, changed, ROWS))
    assert (torch.tensor(estimates) - torch.tensor(measured)).norm() < 0.3 * torch.tensor(measured).norm()


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
@pytest.mark.parametrize("position", [0, 20])
def test_one_token_with_a_huge_gradient_decides_no_width(architecture, position):
    """Attention hands it on to the earlier tokens of its row, in every batch. Sixteen times the damage is two bits."""

    def steepen(gradient):
        gradient = gradient.clone()
        gradient[0, position] *= 1e4
        return gradient

    def watch(block, args, output):
        if output.requires_grad:
            output.register_hook(steepen)

    steep = make_model(architecture)
    steep.model.layers[0].register_forward_hook(watch)
    usual, steepened = damages(make_model(architecture))[0], damages(steep)[0]
    assert steepened != usual
    assert all(0 < after < 16 * before for after, before in zip(steepened, usual, strict=True))
