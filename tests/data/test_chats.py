"""Chats in distillation and in evaluation."""

import copy
import json

import pytest
import torch

from hf_ladder import LadderError, LadderPruningConfig, apply_ladder, evaluate_ladder
from hf_ladder.cli import main
from hf_ladder.evaluation.generation import loops
from tests.support.distilling import PLAIN, FirstGradient, assert_gradients_match, distil, prepared, sharp_model
from tests.support.sequences import ASSISTANT, END, chat_tokenizer, exchanges
from tests.support.tiny import log_probabilities, make_ids

TOKENIZER = chat_tokenizer()


@pytest.fixture(scope="module")
def dense():
    return sharp_model()


@pytest.fixture
def model(dense):
    config = LadderPruningConfig(sparsities=[0.6], allocation="uniform", backend="magnitude")
    return apply_ladder(copy.deepcopy(dense), config, make_ids(), TOKENIZER)


def is_answer(ids):
    """From the first exchange on: after the assistant's mark, up to and with the end token."""
    marks, inside = [], False
    for token in ids:
        marks.append(inside)
        inside = token == ASSISTANT or (inside and token != END)
    return torch.tensor(marks)


def test_without_prompts_the_gradient_is_that_of_the_answers_alone(model, dense, tmp_path):
    chats, found = exchanges(12), FirstGradient()
    settings = PLAIN | {"train_on_prompts": False, "max_steps": 1, "num_samples": 4, "precision": "full"}
    sequences = prepared(chats, tmp_path, TOKENIZER, **settings)[0].to(dense.device)
    student = copy.deepcopy(model).requires_grad_()
    wanted, got = dense(sequences).logits.detach().log_softmax(-1), student(sequences).logits.log_softmax(-1)
    counted = torch.stack([is_answer(sequence.tolist()) for sequence in sequences])[:, 1:].to(dense.device)
    (wanted.exp() * (wanted - got)).sum(-1)[:, :-1][counted].mean().backward()
    masks = model.ladder.masks()
    expected = {n: p.grad * masks[n].to(p.device) if n in masks else p.grad for n, p in student.named_parameters()}
    distil(model, dense, chats, tmp_path, [found], **settings)
    assert_gradients_match(found.gradients, expected, masks)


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
    first, sequence = evaluate_ladder(model, chats, dense_model=dense, batch_size=batch_size).losses
    assert [first["kl"], first["same_top_token"], sequence["tokens"]] == [0, 1, len(losses)]
    means = [sum(values) / len(values) for values in (losses, divergences, same)]
    assert [sequence["loss"], sequence["kl"], sequence["same_top_token"]] == pytest.approx(means, rel=1e-4)
    assert sequence["worst_kl"] == pytest.approx(max(divergences), rel=1e-4)
    assert "kl" not in evaluate_ladder(model, chats, dense_model=False).losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("context", [32, 512])
def test_generate_counts_the_answers_that_end_and_loop(context):
    model, chats = sharp_model(max_position_embeddings=context), exchanges(8)
    answers = []
    for chat in chats:
        prompt = TOKENIZER.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
        length = prompt["input_ids"].shape[1]
        written = model.generate(**prompt.to(model.device), max_new_tokens=min(256, context - length))
        answers.append(written[0, length:].tolist())
    model.generation_config.repetition_penalty = 9.0
    (sequence,) = evaluate_ladder(model, chats, tokenizer=TOKENIZER, generate=True).generations
    assert sequence["ended"] == sum(answer[-1] == END for answer in answers) / 8
    assert sequence["looped"] == sum(map(loops, answers)) / 8
    assert [sample["answer"] for sample in sequence["samples"]] == [TOKENIZER.decode(answer) for answer in answers[:3]]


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
