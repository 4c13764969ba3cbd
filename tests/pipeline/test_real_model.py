"""A few runs on a trained model, which is downloaded."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ladder import LadderPruningConfig, apply_ladder, load_ladder, quantize_ladder
from tests.support.tiny import DEVICE, divergence, log_loss, same_bits, snapshot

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


def test_a_quantized_rung_beats_plain_rounding_with_a_scale_for_every_row():
    """Only the commonest tokens and one matrix of each block are taken, or this would run for minutes."""

    def rounded(weight):
        step = weight.abs().amax(1, keepdim=True) / 3.5
        return ((weight / step - 0.5).round() + 0.5) * step * (weight != 0)

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    model.resize_token_embeddings(2048)
    config = LadderPruningConfig(num_samples=16, seq_len=128, seeded_rows=0, target_modules=["attention.dense"])
    apply_ladder(model, replace(config, sparsities=0.2, allocation="uniform", backend="magnitude"))
    quantized = quantize_ladder(copy.deepcopy(model), 3, config=config, dense_model=False)
    plain = copy.deepcopy(quantized)
    for name, parameter in model.named_parameters():  # the three then differ only in the targets
        if name in model.ladder.masks():
            plain.get_parameter(name).data.copy_(rounded(parameter))
        else:
            parameter.data.copy_(quantized.get_parameter(name))
    ids = AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    ids = ids[ids < 2048][None]
    assert divergence(model, quantized, ids) < divergence(model, plain, ids) / 2
