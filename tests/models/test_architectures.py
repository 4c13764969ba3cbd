"""What is particular to experts, shared matrices, and blocks that differ from each other."""

import copy

import pytest
import torch

from benchmarks.tiny_models import tiny_model
from hf_ladder import LadderPruningConfig, apply_ladder
from hf_ladder.calibration.runner import Cursor, Runner
from hf_ladder.calibration.working_mode import working_mode
from hf_ladder.curvature.moments import input_moments
from hf_ladder.models.memory import cache_values
from hf_ladder.models.targets import find_targets
from tests.support.tiny import BACKENDS, divergence, make_ids, make_model, prune

EXPERTS = "model.layers.0.mlp.experts"


def test_the_cache_is_counted_by_each_blocks_own_settings():
    model = tiny_model("gemma4_text")
    assert len({block.self_attn.head_dim for block in model.model.layers}) > 1
    cache = model(make_ids(1, 4), use_cache=True).past_key_values
    assert 4 * cache_values(model) == sum(layer.keys.numel() + layer.values.numel() for layer in cache.layers)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_the_embeddings_of_each_block_are_quantized(model_type):
    model = apply_ladder(tiny_model(model_type), LadderPruningConfig(sizes=["6bpw"], seeded_rows=0), make_ids())
    assert "model.embed_tokens_per_layer.weight" in model.ladder.report["rungs"][0]["codes"]["widths"]


def test_routers_and_towers_are_not_targets():
    names = {
        kind: [target.name for target in find_targets(tiny_model(kind))] for kind in ("qwen2_moe", "phimoe", "gemma3")
    }
    assert f"{EXPERTS}.gate_up_proj" in names["qwen2_moe"]
    assert "model.layers.0.mlp.shared_expert.gate_proj.weight" in names["qwen2_moe"]
    assert not [name for name in names["qwen2_moe"] + names["phimoe"] if "gate." in name or "router" in name]
    assert names["gemma3"]
    assert all("language_model.layers" in name for name in names["gemma3"])
    assert [t.name for t in find_targets(make_model("mixtral"), ["0.mlp.experts"])] == [
        f"{EXPERTS}.gate_up_proj",
        f"{EXPERTS}.down_proj",
    ]


def moments(model, rows):
    targets = find_targets(model)
    with working_mode(model, targets):
        runner = Runner(model, targets, rows, 2)
        return {
            target.name: h for target, h in input_moments(Cursor(runner), runner.targets_by_block()[0], False).items()
        }


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss"])
def test_each_expert_has_the_statistics_of_its_own_tokens(architecture):
    model, rows, calls = make_model(architecture), make_ids(), []
    with model.get_submodule(EXPERTS).register_forward_pre_hook(lambda module, args: calls.append(args)):
        model(rows.to(model.device))
    (hidden, chosen, _), found = calls[0], moments(model, rows)[f"{EXPERTS}.gate_up_proj"]
    for expert, hessian in enumerate(found):
        own = hidden[(chosen == expert).any(1)]
        torch.testing.assert_close(hessian, 2 / len(rows) * own.T @ own, rtol=1e-4, atol=1e-4)


def test_a_shared_matrix_has_the_statistics_of_all_its_uses_and_counts_once():
    model, rows, inputs = make_model(), make_ids(), []
    shared = model.model.layers[1].mlp.up_proj = model.model.layers[0].mlp.up_proj
    with shared.register_forward_pre_hook(lambda module, args: inputs.append(args[0].flatten(0, 1))):
        model(rows.to(model.device))
    both = torch.cat(inputs)
    torch.testing.assert_close(
        moments(model, rows)["model.layers.0.mlp.up_proj.weight"], both.T @ both / 3, rtol=1e-4, atol=1e-4
    )
    assert len(prune(model).ladder.masks()) == 13


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *({"backend": backend} for backend in BACKENDS),
        {"search": "exact", "step_fraction": 0.5},
        {"allocation": "lsa"},
        {"allocation": "owl"},
    ],
)
def test_an_expert_that_sees_no_token_keeps_its_largest_weights(settings):
    model = make_model("gpt_oss", num_hidden_layers=1)
    model.model.layers[0].mlp.router.bias.data[2] = -1e4
    dense = copy.deepcopy(model)
    prune(model, sparsities=0.5, target_modules=["experts"], **settings)
    for name, mask in model.ladder.masks().items():
        counts, before, after = mask.sum((1, 2)), dense.get_parameter(name)[2].cpu(), model.get_parameter(name)[2].cpu()
        assert counts.max() - counts.min() <= 3
        torch.testing.assert_close(after, before * mask[2], rtol=0, atol=0.02)
        assert mask[2].all() or before[mask[2]].abs().mean() > 1.3 * before[~mask[2]].abs().mean()


@pytest.mark.slow
def test_experts_gain_from_their_statistics():
    dense, rows = make_model("mixtral"), make_ids(32, 24)
    ours, plain = (
        prune(copy.deepcopy(dense), rows, target_modules=["experts"], backend=name) for name in ("fisher", "magnitude")
    )
    assert divergence(dense, ours, rows) < 0.7 * divergence(dense, plain, rows)
    assert ours.config._experts_implementation == dense.config._experts_implementation


def test_matrices_that_text_never_reaches_stay_dense_and_uncounted(caplog):
    model = apply_ladder(tiny_model("bart"), LadderPruningConfig(sparsities=0.2, num_samples=2, seq_len=8))
    assert not any("encoder_attn" in name for name in model.ladder.masks())
    assert "encoder_attn" in caplog.text
