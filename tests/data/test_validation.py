"""The sequences that are trained on, and that none of them is made from one that validates."""

import datasets
import pytest
import torch

from hf_ladder import LadderPruningConfig, apply_ladder
from hf_ladder.calibration.runner import Runner
from hf_ladder.repair import Repairer
from tests.support.distilling import family, prepared, sharp_model
from tests.support.sequences import ASSISTANT, END, TEXTS, USER, chat_tokenizer, exchanges
from tests.support.tiny import log_probabilities, make_ids, make_model, make_texts


def most_shared(sequences, others):
    """The largest share of places at which one of the sequences equals one of the others."""
    return (sequences[:, None] == others).float().mean(-1).max().item()


def test_a_repair_trains_on_no_copy_or_continuation_of_its_validation_sequences(monkeypatch):
    trained, judged, repair = [], [], Repairer.repair

    def watched_repair(*args):
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "hidden", note_sequences)
            repair(*args)

    def note_sequences(runner, ids, taps=None, hidden=Runner.hidden):
        (trained if torch.is_grad_enabled() else judged).append(ids.cpu())
        return hidden(runner, ids, taps)

    monkeypatch.setattr(Repairer, "repair", watched_repair)
    config = LadderPruningConfig(sparsities=[0.9], seeded_rows=160)
    apply_ladder(make_model(vocab_size=512), config, make_ids(8, 32, vocabulary=512))
    validation, training = torch.cat(judged), torch.cat(trained).unique(dim=0)
    assert len(training) > 100
    assert most_shared(validation, training) < 0.3
    assert most_shared(validation.unfold(1, 5, 1).flatten(0, 1), training.unfold(1, 5, 1).flatten(0, 1)) < 1


@pytest.mark.parametrize("seed", [0, 1])
def test_distillation_trains_on_no_copy_of_what_validates(seed, tmp_path):
    teacher = make_model(vocab_size=512)
    trained, judged = prepared(None, tmp_path, teacher=teacher, num_samples=112, seq_len=32, seed=seed)
    assert [len(trained), len(judged)] == [112, 16]
    assert most_shared(judged, trained) < 0.3


@pytest.mark.parametrize("chats", [0, 60])
def test_chats_and_prompts_both_validate_with_sequences_of_their_own(chats, tmp_path):
    data = [*exchanges(chats), *({"prompt": f"w66 w{10 + number}"} for number in range(16))]
    trained, judged = prepared(data, tmp_path, chat_tokenizer())
    prompts = [set(ids[ids[:, 1] == 66, 2].tolist()) for ids in (judged, trained)]
    assert [len(prompts[0]), len(prompts[1]), len(prompts[0] | prompts[1])] == [2, 14, 16]
    assert (judged[:, 1] != 66).any() == bool(chats)
    assert most_shared(judged, trained) < 1


def test_c4_holds_out_whole_documents(tokenizer, tmp_path, monkeypatch):
    table = datasets.Dataset.from_dict({"text": make_texts(100, 14)})
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: {"train": table.to_iterable_dataset()})
    trained, judged = (ids.unfold(1, 5, 1).flatten(0, 1) for ids in prepared("c4", tmp_path, tokenizer, seq_len=10))
    assert most_shared(judged, trained) < 1


@pytest.mark.slow
def test_distillation_takes_every_source(tokenizer, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(TEXTS))
    stream = datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset()
    for source in (None, "self", TEXTS, stream, tmp_path / "text.txt"):
        trained, judged = prepared(source, tmp_path, tokenizer, seq_len=10)
        assert trained.shape[1] == 10
        assert len(judged) >= 4


def test_token_ids_of_one_length_are_trained_on_as_they_are(tokenizer, tmp_path):
    encoded = tokenizer(make_texts(200, 9))
    table = datasets.Dataset.from_dict(dict(encoded))
    for data in (encoded, table, datasets.DatasetDict(train=table)):
        trained, judged = prepared(data, tmp_path, validation=make_ids(3, 5))
        assert trained.tolist() == encoded["input_ids"]
        assert judged.shape == (3, 5)


def test_the_teachers_text_has_whole_chats_and_may_be_one_sequence(tmp_path):
    many, one = (prepared(None, tmp_path, chat_tokenizer(), num_samples=n, keep_best=False)[0] for n in (64, 1))
    assert sum(ids[0] == USER and ids.count(END) >= 2 for ids in many.tolist()) >= 32
    assert len(one) == 1


def test_prompts_are_answered_by_the_teacher(tmp_path):
    teacher, prompts = sharp_model(), [{"prompt": f"w{10 + number} w9"} for number in range(12)]
    trained = prepared(prompts, tmp_path, chat_tokenizer(), teacher, keep_best=False)[0]
    assert {tuple(ids[:5]) for ids in trained.tolist()} == {(USER, 10 + n, 9, END, ASSISTANT) for n in range(12)}
    assert (trained[:, 5:] == END).any(1).all()
    first_words = trained[:, 5, None].to(teacher.device)
    own, other = (log_probabilities(each, trained)[:, 4].gather(1, first_words) for each in (teacher, family("shared")))
    assert own.mean() > other.mean()
