"""Exact search against Algorithm 1 written out by brute force: whole forward passes, and nothing reused."""

import copy
import math
from fractions import Fraction

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from hf_ladder import LadderError
from hf_ladder.pruning.backends.selection import Lowest
from tests.support.check_values import backend_named
from tests.support.tiny import block_matrices, divergence, log_loss, make_ids, make_model, prune


@torch.no_grad()
def brute_force(model, rows, sparsities, backend, measure, gamma="0.2", min_step=1):
    modules = {name: model.get_submodule(name.removesuffix(".weight")) for name in block_matrices(model)}
    weights = {name: m.weight.T if isinstance(m, Conv1D) else m.weight for name, m in modules.items()}
    masks = {name: torch.ones(weight.shape, dtype=torch.bool, device=model.device) for name, weight in weights.items()}
    total = sum(mask.numel() for mask in masks.values())
    rungs, history = {}, []
    for sparsity in sparsities:
        while remaining := int(Fraction(str(sparsity)) * total) - sum(int((~m).sum()) for m in masks.values()):
            inputs = {}
            hooks = [
                module.register_forward_pre_hook(lambda m, args, seen=inputs: seen.update({m: args[0].flatten(0, -2)}))
                for module in modules.values()
            ]
            model(rows.to(model.device))
            for hook in hooks:
                hook.remove()
            base, options = measure(model), []
            for position, (name, weight) in enumerate(weights.items()):
                step = min(
                    remaining, int(masks[name].sum()), max(min_step, math.ceil(Fraction(gamma) * weight.numel()))
                )
                if step == 0:
                    continue
                hessian = inputs[modules[name]].T @ inputs[modules[name]] * (2 / len(rows))
                hessian = hessian.diagonal() if backend.input_statistic == "diagonal" else hessian
                factors = {} if backend.input_statistic == "none" else backend.factor_inputs(hessian)
                committed = weight.clone()
                values, mask = backend.prune(committed.contiguous(), masks[name], Lowest(step), factors, {})
                weight.copy_(values)
                damage = measure(model) - base
                weight.copy_(committed)
                options.append(((damage / step, damage, -step, position), name, step, values, mask))
            _, name, step, values, masks[name] = min(options)
            weights[name].copy_(values)
            history.append((name, step))
        rungs[sparsity] = {name: (m.T if isinstance(modules[name], Conv1D) else m).cpu() for name, m in masks.items()}
    return rungs, history


def assert_same(model, rungs, history):
    assert [(step["matrix"], step["removed"]) for step in model.ladder.report["runs"][0]["steps"]] == history
    for sparsity, masks in rungs.items():
        for name, mask in model.ladder.masks(sparsity).items():
            assert torch.equal(mask, masks[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "backend", "criterion"),
    [
        ("llama", "sparsegpt", "perplexity"),
        ("llama", "magnitude", "kl"),
        ("qwen3", "wanda", "kl"),
        ("gpt2", "sparsegpt", "kl"),
        ("gpt_neox", "admm", "perplexity"),
        ("opt-350m", "wanda", "perplexity"),
        ("gemma2", "sparsegpt", "kl"),
    ],
)
def test_same_steps_and_masks_as_brute_force(architecture, backend, criterion):
    dense, rows = make_model(architecture), make_ids(8)
    measure = {
        "perplexity": lambda model: math.exp(log_loss(model, rows)),
        "kl": lambda model: divergence(dense, model, rows),
    }[criterion]
    expected = brute_force(copy.deepcopy(dense), rows, (0.15, 0.4), backend_named(backend)(), measure)
    settings = {"search": "exact", "backend": backend, "criterion": criterion, "batch_size": 3}
    assert_same(prune(copy.deepcopy(dense), rows, sparsities=(0.15, 0.4), **settings), *expected)


@pytest.mark.slow
@pytest.mark.parametrize("greater_is_better", [False, True])
def test_callable_criterion_in_either_direction(greater_is_better):
    rows, other = make_ids(), make_ids(seed=5)
    sign = -1 if greater_is_better else 1
    expected = brute_force(
        make_model(), rows, (0.3,), backend_named("wanda")(), lambda m: log_loss(m, other), "0.3", 100
    )
    model = prune(
        sparsities=(0.3,),
        search="exact",
        backend="wanda",
        step_fraction=0.3,
        min_step=100,
        criterion=lambda m: sign * log_loss(m, other),
        greater_is_better=greater_is_better,
    )
    assert_same(model, *expected)


@pytest.mark.slow
@pytest.mark.parametrize("slope", [0, 1, -1])
def test_tie_breaks(slope):
    """Damage in proportion to the step ties every Δ/z, which leaves Δ, then the step, then the order."""

    def measure(model):
        return slope * sum(int((weight == 0).sum()) for weight in block_matrices(model).values())

    expected = brute_force(make_model(), make_ids(), (0.5,), backend_named("magnitude")(), measure)
    assert_same(prune(sparsities=(0.5,), search="exact", backend="magnitude", criterion=measure), *expected)
    assert expected[1][0][0] == "model.layers.0." + (
        "self_attn.k_proj.weight" if slope == 1 else "mlp.gate_proj.weight"
    )


def test_candidates_that_a_commit_cannot_change_are_reused(monkeypatch):
    backend, built = backend_named("wanda"), []
    original = backend.prune
    monkeypatch.setattr(backend, "prune", lambda *args: built.append(1) or original(*args))
    rounds = len(prune(search="exact", backend="wanda", sparsities=(0.4,)).ladder.report["runs"][0]["steps"])
    assert len(built) < 0.7 * 14 * rounds


@pytest.mark.parametrize(("result", "message"), [(float("nan"), "NaN"), ({"accuracy": 1}, "one number")])
def test_a_criterion_that_cannot_be_ranked(result, message):
    with pytest.raises(LadderError, match=message):
        prune(search="exact", backend="magnitude", criterion=lambda model: result)
