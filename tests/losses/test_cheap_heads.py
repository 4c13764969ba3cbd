import pytest
import torch

from hf_ladder.losses import cheap_heads
from hf_ladder.losses.cheap_heads import VocabularySampler
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import LinearHead, ModelHead, find_head
from hf_ladder.losses.objective import Objective
from tests.support.tiny import make_ids, make_model


@pytest.mark.parametrize(("criterion", "cap"), [("kl", None), ("perplexity", None), ("kl", 8)])
def test_a_sampled_vocabulary_estimates_the_whole_one(criterion, cap):
    torch.manual_seed(0)
    head = LinearHead(torch.randn(4000, 8) * 0.4, -torch.arange(1.0, 4001).log(), cap=cap)
    dense, ids = Predictions(head, torch.randn(8, 30, 8)), make_ids(8, 30)
    batches = [(torch.arange(8), dense.hidden + 0.5 * torch.randn(8, 30, 8))]
    objective = Objective(head, ids, dense if criterion == "kl" else None)
    samples = [VocabularySampler(objective, dense, 600, seed=0).sample(key) for key in range(20)]
    assert all(sample.head.vocabulary_size < 700 for sample in samples)
    assert sum(sample.mean(batches) for sample in samples) / 20 == pytest.approx(objective.mean(batches), rel=0.03)


def test_a_bfloat16_head_survives_a_large_common_offset():
    torch.manual_seed(0)
    head, hidden = LinearHead(torch.randn(50, 16) * 0.3 + 2, torch.randn(50)), torch.randn(20, 16) + 30
    narrowed = head.in_bfloat16(hidden.mean(0))
    torch.testing.assert_close(
        narrowed.logits(hidden).log_softmax(-1), head.logits(hidden).log_softmax(-1), atol=0.05, rtol=0
    )


def test_a_head_that_is_inexact_on_one_unusual_row_is_not_narrowed(monkeypatch):
    monkeypatch.setattr(cheap_heads, "has_fast_bfloat16", lambda device: True)
    torch.manual_seed(0)
    weight, hidden, ids = torch.randn(67, 16), torch.randn(40, 256, 16), make_ids(40, 256)
    weight[:, 0] = torch.arange(67) % 2
    assert cheap_heads.head_survives_bfloat16(Predictions(LinearHead(weight, None), hidden), ids)
    hidden[30, :, 0] += 300
    assert not cheap_heads.head_survives_bfloat16(Predictions(LinearHead(weight, None), hidden), ids)


def test_a_capped_head_has_the_models_logits_and_their_gradients():
    model = make_model("gemma2").cpu()
    hidden, upstream = torch.randn(5, 16) * 3, torch.randn(5, model.config.vocab_size)
    head, inside = find_head(model), ModelHead(model, model.config.vocab_size)
    assert head.cap == 2
    with torch.no_grad():
        (logits, pull_back), (wanted, theirs) = head.differentiate(hidden), inside.differentiate(hidden)
        torch.testing.assert_close(logits, wanted)
        torch.testing.assert_close(pull_back(upstream), theirs(upstream))
        torch.testing.assert_close(head.in_bfloat16(hidden.mean(0)).logits(hidden), wanted, atol=0.05, rtol=0)
    assert isinstance(find_head(make_model("granite")), ModelHead)
