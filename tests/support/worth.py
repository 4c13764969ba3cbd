"""An oracle for the held-out KL that a report states."""

import pytest
import torch

from hf_ladder.data.self_written.author import held_out_sequences
from tests.support.tiny import log_probabilities


def kl_by_kind(dense, model, tokenizer=None):
    with torch.no_grad():
        kinds = held_out_sequences(dense, tokenizer)
    found = {}
    for kind, sequences in kinds.items():
        wanted, got = log_probabilities(dense, sequences.ids), log_probabilities(model, sequences.ids)
        found[kind] = (wanted.exp() * (wanted - got)).sum(-1).cpu()[~sequences.is_prompt[:, 1:]].mean().item()
    return found


def assert_reported_kl_is_true(dense, model, tokenizer=None):
    for rung in model.ladder.report["rungs"]:
        with model.ladder.visiting(rung["rung"]):
            assert rung["held_out_kl"] == pytest.approx(kl_by_kind(dense, model, tokenizer), rel=0.03, abs=2e-3)
