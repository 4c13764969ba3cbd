"""Chats in distillation and in evaluation."""

import copy
import json

import datasets
import pytest
import torch

from hf_ladder import LadderDistiller, LadderError, LadderPruningConfig, apply_ladder, evaluate_ladder
from hf_ladder.cli import main
from hf_ladder.evaluation.generation import loops
from tests.support.distilling import PLAIN, FirstGradient, arguments, assert_gradients_match, sharp_model
from tests.support.rows import ASSISTANT, END, USER, chat_tokenizer, exchanges
from tests.support.tiny import log_probabilities, make_rows, make_texts

TOKENIZER = chat_tokenizer()


@pytest.fixture(scope="module")
def dense():
    return sharp_model()


@pytest.fixture
def model(dense):
    config = LadderPruningConfig(sparsities=[0.6], allocation="uniform", backend="magnitude")
    return apply_ladder(copy.deepcopy(dense), config, make_rows(), TOKENIZER)


def training_rows(model, dense, data, folder, **settings):
    distiller = LadderDistiller(model, dense, arguments(folder, **settings), data)
    return torch.stack([distiller.train_dataset[index]["input_ids"] for index in range(len(distiller.train_dataset))])


def is_answer(ids):
    """From the first exchange on: after the assistant's mark, up to and with the end token."""
    marks, inside = [], False
    for token in ids:
        marks.append(inside)
        inside = token == ASSISTANT or (inside and token != END)
    return torch.tensor(marks)


def test_the_default_data_has_whole_chats(model, dense, tmp_path):
    rows = training_rows(model, dense, None, tmp_path, num_samples=64, keep_best=False)
    chats = [row for row in rows.tolist() if row[0] == USER and row.count(END) >= 2]
    assert len(chats) >= 32


def test_a_file_of_prompts_is_answered_by_the_dense_model(model, dense, tmp_path):
    prompts = [f"w{10 + number} w9" for number in range(12)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    rows = training_rows(model, dense, tmp_path / "prompts.jsonl", tmp_path, keep_best=False)
    assert {tuple(row[:5]) for row in rows.tolist()} == {(USER, 10 + n, 9, END, ASSISTANT) for n in range(12)}
    assert (rows[:, 5:] == END).any(1).all()
    first_words = rows[:, 5, None].to(dense.device)
    likelihoods = [log_probabilities(each, rows)[:, 4].gather(1, first_words).mean() for each in (dense, model)]
    assert likelihoods[0] > likelihoods[1]


def test_without_prompts_the_gradient_is_that_of_the_answers_alone(model, dense, tmp_path):
    chats, found = exchanges(12), FirstGradient()
    settings = PLAIN | {"train_on_prompts": False, "max_steps": 1, "num_samples": 4, "precision": "full"}
    rows = training_rows(model, dense, chats, tmp_path, **settings).to(dense.device)
    student = copy.deepcopy(model).requires_grad_()
    wanted, got = dense(rows).logits.detach().log_softmax(-1), student(rows).logits.log_softmax(-1)
    counted = torch.stack([is_answer(row.tolist()) for row in rows])[:, 1:].to(dense.device)
    (wanted.exp() * (wanted - got)).sum(-1)[:, :-1][counted].mean().backward()
    masks = model.ladder.masks()
    expected = {n: p.grad * masks[n].to(p.device) if n in masks else p.grad for n, p in student.named_parameters()}
    LadderDistiller(model, dense, arguments(tmp_path, **settings), chats, callbacks=[found]).train()
    assert_gradients_match(found.gradients, expected, masks)


@pytest.mark.parametrize("kind", ["DatasetDict", "tokenizer's output"])
def test_every_tokenised_row_is_trained_on(kind, model, dense, tmp_path):
    encoded = TOKENIZER(make_texts(200, 9))
    data = encoded if kind != "DatasetDict" else datasets.DatasetDict(train=datasets.Dataset.from_dict(dict(encoded)))
    assert training_rows(model, dense, data, tmp_path, keep_best=False).tolist() == encoded["input_ids"]


@pytest.mark.parametrize("batch_size", [1, 4])
def test_eval_scores_the_answers_of_whole_conversations(batch_size, model, dense):
    chats = exchanges(9)
    losses, divergences, same = [], [], []
    for chat in chats:
        ids = TOKENIZER.apply_chat_template(chat, return_tensors="pt", return_dict=True)["input_ids"]
        counted = is_answer(ids[0].tolist())[1:]
        wanted, got = (log_probabilities(each, ids)[0].cpu()[counted] for each in (dense, model))
        losses += (-got.gather(1, ids[0, 1:][counted, None])).flatten().tolist()
        divergences += (wanted.exp() * (wanted - got)).sum(-1).tolist()
        same += (wanted.argmax(-1) == got.argmax(-1)).tolist()
    first, row = evaluate_ladder(model, chats, dense_model=dense, batch_size=batch_size).losses
    assert [first["kl"], first["same_top_token"], row["tokens"]] == [0, 1, len(losses)]
    means = [sum(values) / len(values) for values in (losses, divergences, same)]
    assert [row["loss"], row["kl"], row["same_top_token"]] == pytest.approx(means, rel=1e-4)
    assert row["worst_kl"] == pytest.approx(max(divergences), rel=1e-4)
    assert "kl" not in evaluate_ladder(model, chats, dense_model=False).losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("context", [32, 512])
def test_generate_counts_the_answers_that_end_and_loop(context):
    model, chats = sharp_model(max_position_embeddings=context), exchanges(8)
    answers = []
    for chat in chats:
        prompt = TOKENIZER.apply_chat_template(
            chat[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        length = prompt["input_ids"].shape[1]
        written = model.generate(**prompt.to(model.device), max_new_tokens=min(256, context - length))
        answers.append(written[0, length:].tolist())
    model.generation_config.repetition_penalty = 9.0
    (row,) = evaluate_ladder(model, chats, tokenizer=TOKENIZER, generate=True).generations
    assert row["ended"] == sum(answer[-1] == END for answer in answers) / 8
    assert row["looped"] == sum(map(loops, answers)) / 8
    assert [sample["answer"] for sample in row["samples"]] == [TOKENIZER.decode(answer) for answer in answers[:3]]


def test_what_counts_as_a_loop():
    assert loops([1, 2, 3] * 6)
    assert loops(list(range(20)) * 3)
    assert not loops(list(range(20)) * 2)
    assert not loops([1])


def test_the_command_shows_samples_but_saves_none(model, dense, tmp_path, capsys):
    family, prompts = str(tmp_path / "family"), tmp_path / "prompts.jsonl"
    model.ladder.save_pretrained(family)
    prompts.write_text(json.dumps({"prompt": "w61 w62 w63"}))
    assert main(["eval", family, "--data", str(prompts), "--generate", "--no-dense", "--save"]) == 0
    assert "w61 w62 w63" in capsys.readouterr().out
    saved = [(tmp_path / "family" / name).read_text() for name in ("README.md", "ladder_report.json")]
    assert "% loop" in saved[0]
    assert "w61 w62" not in "".join(saved)
    with pytest.raises(LadderError, match="--generate"):
        evaluate_ladder(model, prompts, dense_model=False)


def test_the_judged_rows_have_prompts_of_their_own(model, dense, tmp_path):
    distiller = LadderDistiller(model, dense, arguments(tmp_path), [{"prompt": f"w{10 + n}"} for n in range(16)])
    judged, trained = (set(rows.ids[:, 1].tolist()) for rows in (distiller.eval_dataset, distiller.train_dataset))
    assert [len(judged), len(trained), len(judged | trained)] == [2, 14, 16]


def test_one_row_of_the_teachers_text_is_enough(model, dense, tmp_path):
    assert len(training_rows(model, dense, None, tmp_path, num_samples=1, keep_best=False)) == 1
