"""Chats in the tiny tokenizer's words, and the rows that a run makes of some data."""

import random
from types import SimpleNamespace

import torch

from hf_ladder import LadderPruningConfig
from hf_ladder.calibration.text import read_given, write_text
from hf_ladder.data.self_written import writer
from tests.support.tiny import make_model, make_texts, make_tokenizer

USER, ASSISTANT, END = 4, 5, 2

TEMPLATE = (
    "{% for m in messages %}{{ 'w4' if m.role == 'user' else 'w5' }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}w5 {% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def exchanges(count=30, seed=0):
    draws = random.Random(seed)

    def words():
        return " ".join(f"w{draws.randrange(6, 60)}" for _ in range(draws.randint(1, 6)))

    return [[{"role": "user", "content": words()}, {"role": "assistant", "content": words()}] for _ in range(count)]


TEXTS = make_texts()


def calibrate(data, tokenizer=None, model=None, **settings):
    """The calibration set alone, as a baseline gets it."""
    config = LadderPruningConfig(**{"num_samples": 4, "seq_len": 10, "allocation": "uniform"} | settings)
    model = model or make_model()
    if given := read_given(model, config, data, tokenizer):
        return SimpleNamespace(sequences=given.sequences.ids, provenance=given.origin)
    return SimpleNamespace(sequences=write_text(model, config, None, tokenizer).calibration.ids)


def run_text(data=None, tokenizer=None, model=None, **settings):
    """All the rows of a run of the default method."""
    config, model = LadderPruningConfig(**settings), model or make_model()
    with torch.no_grad():
        return write_text(model, config, read_given(model, config, data, tokenizer), tokenizer)


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def write_other_rows(monkeypatch):
    """As another kind of GPU would."""
    uniforms = writer.keyed_uniforms
    monkeypatch.setattr(writer, "keyed_uniforms", lambda *key, **shape: uniforms("other", *key, **shape))
