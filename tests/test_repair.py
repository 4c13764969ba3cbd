import pytest
import torch

from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends.fisher import Fisher
from tests.support.tiny import divergence, log_loss, make_ids, make_model, prune, same_bits, snapshot


class Uphill(Fisher):
    def inverse_curvatures(self, inputs, outputs):
        by_output, by_input = super().inverse_curvatures(inputs, outputs)
        return -1e6 * by_output, by_input


def test_a_repair_that_hurts_is_undone():
    model = prune(backend=Uphill)
    repairs = model.ladder.report["runs"][0]["repairs"]
    assert repairs
    assert not any(entry["kept"] for entry in repairs)
    assert same_bits(snapshot(model), snapshot(prune(repair_passes=0)))


def test_changes_finer_than_bfloat16_are_not_lost():
    parameter = torch.nn.Parameter(torch.full((200, 200), 1.5, dtype=torch.bfloat16))
    parameter.data[0] = 0
    target, generator = (
        Target("weight", parameter, False, 0, torch.bfloat16, parameter.device),
        torch.Generator().manual_seed(0),
    )
    for _ in range(20):
        target.add(1e-3 * (parameter != 0), generator)
    assert parameter[1:].float().mean().item() == pytest.approx(1.52, abs=1e-3)
    assert not parameter[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("method", [{"allocation": "uniform"}, {"allocation": "lsa"}, {"search": "exact"}])
def test_any_allocation_is_repaired_but_only_on_request(method):
    rows, unseen = make_ids(64, 24), make_ids(64, 24, seed=1)
    settings = {"sparsities": (0.8, 0.9), "step_fraction": 0.5, "target_modules": ["up_proj", "down_proj"]} | method
    plain, repaired = (prune(rows=rows, repair_passes=passes, **settings) for passes in (None, 2))
    assert not plain.ladder.report["runs"][0]["repairs"]
    assert divergence(make_model(), repaired, unseen) < divergence(make_model(), plain, unseen)
    assert repaired.ladder.report["rungs"][-1]["calibration_loss"] == pytest.approx(log_loss(repaired, rows), abs=0.01)
