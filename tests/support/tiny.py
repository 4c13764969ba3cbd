"""Tiny random models, and plain-torch measurements that owe nothing to hf_ladder."""

import os
import random
import re

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from hf_ladder import LadderPruningConfig, apply_ladder
from hf_ladder.cli import main

DEVICE = os.environ.get("HF_LADDER_TEST_DEVICE", "cpu")
VOCABULARY = 67
BACKENDS = ("magnitude", "wanda", "sparsegpt", "admm", "fisher")
#: The quickest way to a family.
QUICK = {"allocation": "uniform", "backend": "magnitude"}

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    # Large enough for the blocks to shape the predictions.
    "initializer_range": 0.25,
}
_GATED = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "llama": ("llama", _GATED),
    "qwen3": ("qwen3", _GATED | {"tie_word_embeddings": True}),
    "opt": ("opt", {"ffn_dim": 24, "word_embed_proj_dim": 16, "init_std": 0.25}),
    "opt-350m": ("opt", {"ffn_dim": 24, "word_embed_proj_dim": 8, "do_layer_norm_before": False, "init_std": 0.25}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 24}),
    "gpt2": ("gpt2", {"n_inner": 24}),
    "mixtral": ("mixtral", _GATED | {"num_local_experts": 4}),
    # Experts that are stored as (inputs, outputs).
    "gpt_oss": ("gpt_oss", _GATED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    # Scaled logits, for which the head has to run inside the model.
    "granite": ("granite", _GATED | {"logits_scaling": 2.0}),
    # Capped logits, and blocks that get different attention masks.
    "gemma2": ("gemma2", _GATED | {"final_logit_softcapping": 2.0, "sliding_window": 4}),
}


def make_model(architecture="llama", dtype=torch.float32, seed=0, **overrides):
    kind, settings = ARCHITECTURES.get(architecture, (architecture, {}))
    config = transformers.AutoConfig.for_model(kind, **_COMMON | settings | overrides)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(DEVICE).eval()


def make_ids(count=6, length=12, seed=0, vocabulary=VOCABULARY):
    return torch.randint(3, vocabulary, (count, length), generator=torch.Generator().manual_seed(seed))


def make_tokenizer():
    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{index}" for index in range(4, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = "{% for message in messages %}<s> {{ message.content }} </s> {% endfor %}"
    return tokenizer


def make_texts(count=20, words=15, seed=0):
    draws = random.Random(seed)
    return [" ".join(f"w{draws.randrange(4, VOCABULARY)}" for _ in range(words)) for _ in range(count)]


def prune(model=None, rows=None, **settings):
    config = LadderPruningConfig(**{"sparsities": (0.3, 0.6)} | settings)
    return apply_ladder(make_model() if model is None else model, config, make_ids() if rows is None else rows)


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def same_bits(first, second):
    def raw(tensor):
        return tensor.cpu().contiguous().flatten().view(torch.uint8)

    return first.keys() == second.keys() and all(
        first[name].dtype == second[name].dtype and torch.equal(raw(first[name]), raw(second[name])) for name in first
    )


def block_matrices(model):
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.ndim >= 2 and re.search(r"\.(layers|h)\.", name) and not re.search(r"\.(gate|router)\.|bias", name)
    }


@torch.no_grad()
def log_probabilities(model, rows):
    return model(rows.to(model.device)).logits[:, :-1].double().log_softmax(-1)


def log_loss(model, rows):
    return -log_probabilities(model, rows).gather(2, rows[:, 1:, None].to(model.device)).mean().item()


def divergence(dense, model, rows):
    wanted, got = log_probabilities(dense, rows), log_probabilities(model, rows)
    return (wanted.exp() * (wanted - got)).sum(-1).mean().item()


def rung_snapshots(model):
    found = {}
    for rung in model.ladder.rungs:
        with model.ladder.visiting(rung):
            found[rung] = snapshot(model)
    return found


def same_rungs(first, second):
    ours, theirs = rung_snapshots(first), rung_snapshots(second)
    return ours.keys() == theirs.keys() and all(same_bits(ours[rung], theirs[rung]) for rung in ours)


def run_snippet(card):
    """The model that a card's Python loads."""
    names = {}
    exec(card.split("```python\n")[1].split("\n```")[0], names)
    return names["model"]


def run(command):
    """The exit status of an `hf-ladder` command."""
    return main(command.split())
