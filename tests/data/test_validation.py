"""No row that is trained on is made from one that validates."""

import pytest
import torch

from hf_ladder import LadderDistiller, LadderPruningConfig, apply_ladder
from hf_ladder import repair
from tests.support.distilling import arguments
from tests.support.rows import chat_tokenizer, exchanges
from tests.support.tiny import QUICK, make_model, make_rows, prune


def most_shared(rows, others):
    """The largest share of places at which one of the rows equals one of the others."""
    return (rows[:, None] == others).float().mean(-1).max().item()


def test_a_repair_trains_on_no_copy_or_continuation_of_its_validation_rows(monkeypatch):
    states, own_steps = [], repair._own_steps
    monkeypatch.setattr(repair, "_own_steps", lambda state, passes: states.append(state) or own_steps(state, passes))
    config = LadderPruningConfig(sparsities=[0.7], seeded_rows=160)
    apply_ladder(make_model(vocab_size=512), config, make_rows(8, 32, vocabulary=512))
    rows, numbers = states[0].runner.rows.cpu(), states[0].validation_rows
    validation, training = rows[numbers], rows[~torch.isin(torch.arange(len(rows)), numbers)]
    assert most_shared(validation, training) < 0.3
    assert most_shared(validation.unfold(1, 5, 1).flatten(0, 1), training.unfold(1, 5, 1).flatten(0, 1)) < 1


@pytest.mark.parametrize("seed", [0, 1])
def test_distillation_trains_on_no_copy_of_its_validation_rows(seed, tmp_path):
    settings = arguments(tmp_path, num_samples=112, seq_len=32, seed=seed)
    distiller = LadderDistiller(prune(make_model(vocab_size=512), **QUICK), make_model(vocab_size=512), settings)
    assert [len(distiller.train_dataset), len(distiller.eval_dataset)] == [112, 16]
    assert most_shared(distiller.eval_dataset.ids, distiller.train_dataset.ids) < 0.3


def test_chats_and_prompts_both_validate_with_rows_of_their_own(tmp_path):
    data = [*exchanges(60), *({"prompt": f"w66 w{10 + number}"} for number in range(16))]
    distiller = LadderDistiller(prune(**QUICK), make_model(), arguments(tmp_path), data, None, chat_tokenizer())
    judged, trained = distiller.eval_dataset.ids, distiller.train_dataset.ids
    prompts = [set(rows[rows[:, 1] == 66, 2].tolist()) for rows in (judged, trained)]
    assert [len(prompts[0]), len(prompts[1]), len(prompts[0] | prompts[1])] == [2, 14, 16]
    assert (judged[:, 1] != 66).any()
    assert most_shared(judged, trained) < 1
