"""A few runs on a trained model, which is downloaded."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ladder import LadderPruningConfig, apply_ladder, load_ladder, quantize_ladder
from tests.support.tiny import DEVICE, log_loss, same_bits, snapshot

pytestmark = pytest.mark.network

NAME = "EleutherAI/pythia-70m"
TEXT = (
    "The ferry leaves the harbour at seven, and by then most of the shops along the quay have opened. People who "
    "work on the mainland buy their coffee, find a seat by the window and read until the engines slow down. In "
    "winter the crossing takes longer, because the captain has to steer around the sandbanks in the dark."
)


def pruned(**settings):
    config = LadderPruningConfig.quick(sparsities=(0.5,), num_samples=12, seq_len=128, **settings)
    return apply_ladder(AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE), config)


@pytest.fixture(scope="module")
def model():
    return pruned()


def test_the_checkpoints_dtype_survives_a_round_trip(model, tmp_path):
    model.ladder.save_pretrained(tmp_path)
    loaded = load_ladder(tmp_path)
    assert loaded.dtype == torch.float16
    assert same_bits(snapshot(loaded), snapshot(model))
    assert sum(int((~mask).sum()) for mask in loaded.ladder.masks().values()) == 18_874_368 // 2


def test_the_default_beats_sparsegpt_on_unseen_text(model):
    rows = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    baseline = pruned(allocation="uniform", backend="sparsegpt")
    assert log_loss(model, rows) < log_loss(baseline, rows) - 0.2


def test_a_quantized_rung_beats_plain_rounding_with_a_scale_for_every_row(model):
    def rounded(weight):
        step = weight.float().abs().amax(1, keepdim=True) / 3.5
        return ((weight / step - 0.5).round() + 0.5) * step * (weight != 0)

    ids, plain = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids, copy.deepcopy(model)
    for name in plain.ladder.masks():
        plain.get_parameter(name).data.copy_(rounded(plain.get_parameter(name)))
    config = LadderPruningConfig(num_samples=8, seq_len=128, seeded_rows=0)
    quantized = quantize_ladder(copy.deepcopy(model), 3, config=config, dense_model=False)
    before = log_loss(model, ids)
    assert log_loss(quantized, ids) - before < (log_loss(plain, ids) - before) / 2
