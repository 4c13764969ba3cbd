"""Which matrices are pruned, and which models are refused."""

import pytest
import torch
import transformers

from hf_ladder import LadderError, LadderPruningConfig, apply_ladder
from tests.support.tiny import make_model, make_texts, prune


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ({"target_modules": ["up_proj"]}, ["0.mlp.up_proj", "1.mlp.up_proj"]),
        ({"target_modules": r".*\.1\..*[qk]_proj"}, ["1.self_attn.q_proj", "1.self_attn.k_proj"]),
        ({"target_modules": ["up_proj"], "exclude_modules": ["0.mlp.up_proj"]}, ["1.mlp.up_proj"]),
    ],
)
def test_patterns(patterns, expected):
    assert list(prune(**patterns).ladder.masks()) == [f"model.layers.{name}.weight" for name in expected]


@pytest.mark.parametrize(
    "patterns",
    [
        {"target_modules": ["up_proj", "proj"]},
        {"target_modules": ["lm_head"]},
        {"exclude_modules": "up_proj"},
        {"exclude_modules": ".*"},
    ],
)
def test_a_pattern_that_matches_nothing(patterns):
    with pytest.raises(LadderError, match=r"[Nn]o matrix"):
        prune(**patterns)


def changed(change):
    model = make_model()
    change(model)
    return model


def multiply_in_another_way(model):
    layer = model.model.layers[1].mlp.up_proj
    layer.forward = lambda inputs: torch.einsum("bti,oi->bto", inputs, layer.weight)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "not a causal"),
        (lambda: make_model().model, "not a causal"),
        (lambda: transformers.LlamaForSequenceClassification(make_model().config), "not a causal"),
        (lambda: make_model("bert", intermediate_size=24), "sees later tokens"),
        (lambda: changed(lambda m: setattr(m.config, "quantization_config", {"bits": 4})), "quantized"),
        (lambda: make_model().to("meta"), "is on meta"),
        (lambda: changed(lambda m: m.model.norm.weight.data.fill_(torch.nan)), "model.norm.weight holds NaN"),
        (lambda: changed(multiply_in_another_way), "not used in a plain matrix product"),
        (lambda: changed(lambda m: m.model.layers[0].add_module("experts", torch.nn.ModuleList())), "each expert in"),
        (lambda: make_model("mpt", max_seq_len=8), "exceed the model's context"),
        (lambda: make_model("rwkv", intermediate_size=24, attention_hidden_size=16), "rescales"),
        (lambda: torch.inference_mode()(make_model)(), "inference mode"),
    ],
)
def test_refused_models(build, message):
    with pytest.raises(LadderError, match=message):
        prune(build())


def test_the_tokenizer_is_found_by_the_models_name(tokenizer, tmp_path):
    make_model("gpt2").save_pretrained(tmp_path)
    config = LadderPruningConfig(sparsities=(0.2,), num_samples=4)
    with pytest.raises(LadderError, match="needs a tokenizer"):
        apply_ladder(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), config, make_texts())
    tokenizer.save_pretrained(tmp_path)
    model = apply_ladder(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), config, make_texts())
    assert model.ladder.tokenizer("w9")["input_ids"] == [1, 9]
