"""A thinking model's own chats never end a turn inside a thought."""

import pytest
import torch

from tests.support.rows import ASSISTANT, END, TEMPLATE, chat_tokenizer, run_rows
from tests.support.spelling import PLAIN, spelling_tokenizer
from tests.support.tiny import VOCABULARY, make_model

OPEN, CLOSE = VOCABULARY, VOCABULARY + 1
SWITCH = "{{ '<think> </think>' if enable_thinking is false }}"
TEMPLATES = {
    "the template": TEMPLATE.replace("w5 {% endif", "w5 <think> {{ '</think>' if enable_thinking is false }}{% endif"),
    "the model": TEMPLATE.replace("w5 {% endif", f"w5 {SWITCH}{{% endif"),
}


def thinker(template, never_closes=False):
    """A model that opens a thought whenever its turn begins, and would gladly end the turn there."""

    def lean(module, inputs, options, output):
        output.logits[:, -1, OPEN] += torch.where(options["input_ids"][:, -1] == ASSISTANT, 50, -50)
        output.logits[:, -1, END] += 2
        output.logits[:, -1, CLOSE] -= 100 if never_closes else 2

    tokenizer, model = chat_tokenizer(template), make_model(vocab_size=VOCABULARY + 2)
    tokenizer.add_tokens(["<think>", "</think>"])
    model.register_forward_hook(lean, with_kwargs=True)
    return tokenizer, model


def finished_thoughts(tokenizer, rows, opening="<think>", closing="</think>"):
    """For each finished turn that opened a thought, whether it closed it."""
    turns = [turn for text in tokenizer.batch_decode(rows.ids) for turn in text.split("</s>")[:-1]]
    return [closing in turn.rpartition(opening)[2] for turn in turns if opening in turn]


@pytest.mark.parametrize("opener", TEMPLATES)
@pytest.mark.parametrize("data", [None, [{"prompt": f"w{10 + number}"} for number in range(8)]], ids=["own", "prompts"])
def test_a_thought_is_closed_before_the_turn_ends(opener, data):
    tokenizer, model = thinker(TEMPLATES[opener])
    rows = run_rows(data, tokenizer, model, num_samples=20, seeded_rows=0)
    closed = finished_thoughts(tokenizer, rows.main["answered" if data else "chat"])
    assert len(closed) >= 6
    assert all(closed)


def test_a_thought_that_never_closes_is_cut_by_the_rows_end():
    tokenizer, model = thinker(TEMPLATES["the template"], never_closes=True)
    rows = run_rows([{"prompt": "w9"}], tokenizer, model, seeded_rows=0).fitted
    assert (rows[:, 4] == OPEN).all()
    assert END not in rows[:, 4:]


def test_a_mark_in_the_users_words_opens_no_thought():
    tokenizer, model = thinker(TEMPLATES["the model"].replace("w5 {{", "w6 {{"), never_closes=True)
    rows = run_rows([{"prompt": "w9 <think>"}], tokenizer, model, seeded_rows=0).fitted
    assert (rows[:, 5:] == END).any()


def test_marks_of_several_tokens_are_known_too():
    tokenizer = spelling_tokenizer(PLAIN.replace("[assistant]", "[assistant]<think>"))
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=64)
    rows = run_rows([{"prompt": "Why?"}], tokenizer, model, seeded_rows=0).main["answered"]
    assert all(text.count("</s>") == 1 for text in tokenizer.batch_decode(rows.ids))


@pytest.mark.parametrize("opener", TEMPLATES)
def test_some_chats_have_thinking_off(opener):
    tokenizer, model = thinker(TEMPLATES[opener])
    chats = run_rows(None, tokenizer, model, num_samples=20, seeded_rows=0).main["chat"]
    assert int((chats.is_prompt & (chats.ids == CLOSE) & (chats.ids.roll(1, 1) == OPEN)).any(1).sum()) == len(chats) / 2
