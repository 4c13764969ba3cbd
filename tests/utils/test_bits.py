import pytest
import torch

from hf_ladder import load_ladder
from hf_ladder.utils import bits
from hf_ladder.utils.bits import deposit, pack, picked, spread
from tests.support.operands import LargestOperands
from tests.support.quantizing import wide_model
from tests.support.tiny import prune, rung_snapshots, same_bits


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("at_once", [3, 16, 40, 70])
def test_pieces_of_any_size_give_what_torch_does_in_any_layout(dtype, share, at_once, monkeypatch):
    monkeypatch.setattr(bits, "ELEMENTS_AT_ONCE", at_once)
    torch.manual_seed(0)
    tensor, places = torch.randint(3, (2, 7, 5)).to(dtype).mT, torch.rand(2, 5, 7) < share
    values = tensor.masked_select(places)
    assert torch.equal(picked(tensor, places).view(torch.uint8), values.view(torch.uint8))
    assert torch.equal(spread(values, places), tensor * places)
    assert torch.equal(deposit(pack(values != 0), pack(places)), pack((tensor != 0) & places))
    assert bits.count_nonzero(tensor) == (tensor != 0).sum()
    bits.put(flat := torch.ones(70, dtype=dtype), places.flatten(), values)
    assert torch.equal(flat, tensor.masked_fill(~places, 1).flatten())


@pytest.mark.parametrize(
    "settings", [{"allocation": "uniform", "backend": "magnitude"}, {"sparsities": (), "sizes": "2.6bpw"}]
)
def test_no_whole_matrix_is_selected_from_counted_or_summed_at_once(settings, tmp_path, monkeypatch):
    model = prune(wide_model(), seeded_rows=0, repair_passes=0, **settings)
    expected = rung_snapshots(model)
    with LargestOperands(monkeypatch, at_once=1024) as seen:
        model.ladder.save_pretrained(tmp_path)
        found = rung_snapshots(load_ladder(tmp_path))
        load_ladder(tmp_path, runtime="sparse")
    assert all(same_bits(found[rung], expected[rung]) for rung in expected)
    assert 0 < max(seen.indices.values()) <= 1024, seen.indices
