"""A model in the sparse runtime can be treated as any other."""

import copy
import inspect
import multiprocessing
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers.models.llama import modeling_llama

from benchmarks.tiny_models import tiny_model
from hf_ladder import LadderError, evaluate_ladder, load_ladder, quantize_ladder
from hf_ladder.family.family import Family
from hf_ladder.runtime.products import Products
from hf_ladder.runtime.step import Step
from tests.support.tiny import ARCHITECTURES, QUICK, make_ids, make_model, prune

pytestmark = pytest.mark.slow  # the kernels take long to compile


def family_of(architecture, folder, quantized=False, **settings):
    """The norms and the biases are random too, so that a kernel cannot leave one out."""
    model = make_model(architecture, **ARCHITECTURES["llama"][1] | settings)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.add_(torch.randn_like(parameter) / 3)
    dense = copy.deepcopy(model)
    prune(model, sparsities=(0.02, 0.6), allocation="uniform", backend="wanda")
    if quantized:
        quantize_ladder(model, 4, make_ids(), dense_model=dense)
    model.ladder.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return family_of("llama", tmp_path_factory.mktemp("family"), quantized=True)


@pytest.fixture
def model(folder):
    return load_ladder(folder, runtime="sparse")


@pytest.fixture
def steps(monkeypatch):
    """Has an entry for each time that the kernels stood in for a block."""
    calls, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *arguments: calls.append(1) or call(*arguments))
    return calls


def logits_of(model, batch=1, **options):
    """Of some tokens that are fed one at a time, after a prompt that is padded unless it is alone."""
    rows = make_ids(batch, 12)
    mask = (torch.arange(12) >= torch.arange(batch)[:, None]).long()
    outputs = model.generate(
        rows[:, :4],
        attention_mask=mask[:, :4],
        max_new_tokens=8,
        prefix_allowed_tokens_fn=lambda row, ids: [int(rows[row, len(ids)])],
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(outputs.logits).float()


def assert_alike(model, other, tolerance=2e-3, **options):
    got, wanted = logits_of(model, **options), logits_of(other, **options)
    assert (got - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "quantized": True}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 10}),
    ],
)
def test_fused_blocks_give_the_dense_rungs_logits(architecture, settings, steps, tmp_path):
    family_of(architecture, tmp_path, **settings)
    for attention in ("sdpa", "eager"):
        pair = [load_ladder(tmp_path, runtime=each, attn_implementation=attention) for each in ("sparse", "dense")]
        for rung, batch in ((0.6, 1), (0.6, 3), (0.02, 1)):
            for each in pair:
                each.ladder.select(rung)
            steps.clear()
            assert_alike(*pair, batch=batch)
            assert len(steps) == 2 * 7


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_fused_blocks_follow_a_change_of_dtype(dtype, tolerance, model, folder, steps):
    logits_of(model)
    assert_alike(model.to(dtype), load_ladder(folder), tolerance)
    assert len(steps) == 2 * 2 * 7


def add_a_hook(block):
    block.mlp.down_proj.register_forward_hook(lambda module, inputs, outputs: outputs + 1)


def replace_a_norms_memory(block):
    block.input_layernorm.weight.data = block.input_layernorm.weight.data * 3


def replace_a_module(block):
    block.mlp.act_fn = torch.nn.Tanh()


def patch_a_forward(block):
    block.mlp.forward = torch.cos


def change_a_setting(block):
    block.self_attn.scaling *= 4


def replace_a_weight(block):
    block.mlp.up_proj.weight = torch.nn.Parameter(block.mlp.up_proj.weight * 3)


@pytest.mark.parametrize(
    "change",
    [add_a_hook, replace_a_norms_memory, replace_a_module, patch_a_forward, change_a_setting, replace_a_weight],
)
def test_a_change_to_a_block_that_has_run_takes_effect(change, model, folder):
    before, dense = logits_of(model), load_ladder(folder)
    for each in (model, dense):
        change(each.model.layers[0])
    assert_alike(model, dense)
    assert (logits_of(model) - before).norm() > 0.02 * before.norm()


@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("LlamaMLP.forward", lambda self, inputs: inputs),
        ("apply_rotary_pos_emb", lambda queries, keys, *_: (queries, keys)),
    ],
)
def test_a_patch_to_transformers_takes_effect(name, patch, model, folder, monkeypatch):
    logits_of(model)
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", patch)
    assert_alike(model, load_ladder(folder))


def test_replaced_buffers_are_followed_and_another_rungs_state_is_refused(model, folder):
    wanted = logits_of(model)
    clones = {name: buffer.clone() for name, buffer in model.named_buffers()}
    torch.func.functional_call(model, clones, make_ids(1, 1))
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    for clone in clones.values():
        clone.zero_()
    with pytest.raises(LadderError, match="cannot be loaded over"):
        model.load_state_dict(load_ladder(folder, 0.02, runtime="sparse").state_dict())
    assert torch.equal(logits_of(model), wanted)


def test_autocast_tying_and_torch_save(tmp_path, monkeypatch):
    model = load_ladder(family_of("qwen3", tmp_path / "family", True, tie_word_embeddings=True), runtime="sparse")
    wanted = logits_of(model)
    model.tie_weights()
    torch.save(model, tmp_path / "model.pt")
    assert torch.equal(logits_of(torch.load(tmp_path / "model.pt", weights_only=False)), wanted)
    monkeypatch.delattr(Products, "decompress")
    with torch.autocast("cpu"):
        assert (logits_of(model) - wanted).norm() < 0.05 * wanted.norm()


def test_a_static_cache_and_attention_weights(folder):
    pair = [load_ladder(folder, runtime=each, attn_implementation="eager") for each in ("sparse", "dense")]
    assert_alike(*pair, cache_implementation="static")
    options = {"max_new_tokens": 2, "output_attentions": True, "return_dict_in_generate": True}
    got, wanted = (each.generate(make_ids(1, 4), **options).attentions for each in pair)
    torch.testing.assert_close(got, wanted, rtol=1e-2, atol=1e-3)


def test_a_weight_is_a_tensor_that_describes_itself_without_decompressing(model, folder, monkeypatch):
    weight, dense = (each.model.layers[0].mlp.up_proj.weight for each in (model, load_ladder(folder)))
    assert torch.equal(weight[3:5], dense[3:5])
    assert torch.equal(torch.cat([weight, weight.T.T]), dense.repeat(2, 1))
    monkeypatch.delattr(Products, "decompress")
    assert isinstance(weight, torch.Tensor)
    assert (weight.ndim, weight.shape, weight.size(1), len(weight)) == (2, dense.shape, dense.size(1), len(dense))
    assert (weight.T.shape, weight.numel(), weight.requires_grad) == (dense.T.shape, dense.numel(), False)
    model.half()
    assert (weight.dtype, weight.data.dtype, weight.device.type) == (torch.float16, torch.float16, "cpu")
    for change in (
        lambda: weight.zero_(),
        lambda: weight.data.mul_(2),
        lambda: weight.__setitem__(0, 1),
        lambda: torch.nn.init.normal_(weight),
        lambda: torch.mul(dense, 0, out=weight),
    ):
        with pytest.raises(LadderError, match="cannot be changed"):
            change()


def test_a_write_through_any_view_of_a_weight_is_refused(model, folder):
    weight, dense = (each.model.layers[0].mlp.up_proj.weight for each in (model, load_ladder(folder)))
    for change in (
        lambda: weight[3:5].zero_(),
        lambda: weight.data[3].mul_(2),
        lambda: weight[3].__setitem__(0, 1),
        lambda: weight.view(-1)[4:][:2].copy_(torch.ones(2)),
        lambda: weight.chunk(2)[1].add_(1),
        lambda: next(iter(weight)).fill_(0),
        lambda: weight.float().contiguous().zero_(),
        lambda: torch.nn.init.normal_(weight[:, 0]),
        lambda: torch.mul(dense[0], 0, out=weight[0]),
        lambda: torch.nn.functional.relu(weight, inplace=True),
    ):
        with pytest.raises(LadderError, match="cannot be changed"), torch.inference_mode():
            change()
    with pytest.raises(ValueError, match="read-only"):
        weight[0].numpy()[0] = 1
    for own in (weight[3:5].clone(), weight[3:5] * 1, weight[[3, 4]], copy.deepcopy(weight[3:5])):
        assert torch.equal(own.add_(1), dense[3:5] + 1)


def in_a_newer_transformers(monkeypatch, name, old, new):
    """Edit a function's source, as a release of transformers might."""
    owner, _, attribute = name.rpartition(".")
    holder = getattr(modeling_llama, owner) if owner else modeling_llama
    source, made = textwrap.dedent(inspect.getsource(inspect.unwrap(getattr(holder, attribute)))), {}
    assert old in source
    exec(source[source.index("def ") :].replace(old, new), vars(modeling_llama), made)
    monkeypatch.setattr(holder, attribute, made[attribute])


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("LlamaMLP.forward", "return down_proj", "return 0.9 * down_proj"),
        ("LlamaRMSNorm.forward", "return self.weight *", "return (1 + self.weight) *"),
        ("LlamaAttention.forward", "scaling=self.scaling", "scaling=2 * self.scaling"),
    ],
)
@pytest.mark.parametrize("prompt", [1, 4])
def test_a_block_whose_own_code_has_changed_is_not_fused(name, old, new, prompt, model, folder, monkeypatch, caplog):
    in_a_newer_transformers(monkeypatch, name, old, new)
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    got, wanted = (torch.stack(m.generate(make_ids(1, prompt), **options).logits) for m in (model, load_ladder(folder)))
    assert (got - wanted).norm() < 2e-3 * wanted.norm()
    assert "does not compute what its fused kernels do" in caplog.text


def test_a_rung_may_be_selected_at_any_moment_of_another_threads_token(model, folder):
    """A trace function stands in for the other thread: it selects between any two lines of the fused block's code."""
    seen = set()

    def interrupt(frame, event, argument):
        if not frame.f_code.co_filename.endswith(("fused.py", "watch.py", "compressed.py")):
            return None
        if event == "line" and (frame.f_code, frame.f_lineno) not in seen:
            seen.add((frame.f_code, frame.f_lineno))
            model.ladder.select(0.02 if model.ladder.sparsity == 0.6 else 0.6)
        return interrupt

    sys.settrace(interrupt)
    try:
        logits_of(model)
    finally:
        sys.settrace(None)
    assert len(seen) > 20
    assert_alike(model, load_ladder(folder, model.ladder.sparsity))


def test_a_head_of_its_own_beside_a_config_that_says_tied(tmp_path):
    model = make_model("qwen3")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    quantize_ladder(prune(model, sparsities=0.5, **QUICK), 4, make_ids(), dense_model=False)
    model.ladder.save_pretrained(tmp_path)
    sparse = load_ladder(tmp_path, runtime="sparse")
    sparse.tie_weights()
    assert_alike(sparse, model.cpu())


def test_a_model_with_no_parameter_left_knows_its_device_and_dtype(tmp_path):
    model = prune(tiny_model("nanochat"), sparsities=0.5, **QUICK)
    quantize_ladder(model, 4, make_ids(), dense_model=False).ladder.save_pretrained(tmp_path)
    sparse = load_ladder(tmp_path, runtime="sparse")
    assert_alike(sparse, model)
    assert (sparse.device.type, sparse.half().dtype, sparse.model.dtype) == ("cpu", torch.float16, torch.float16)


def test_a_token_outside_the_embeddings_is_refused(model):
    for token in (-1, model.config.vocab_size):
        with pytest.raises(IndexError):
            model(torch.tensor([[token]]))


def test_a_copy_has_its_own_memory(model):
    wanted = logits_of(model)
    twin, block = copy.deepcopy(model), pickle.loads(pickle.dumps(model.model.layers[0]))
    for buffer in model.buffers():
        buffer.zero_()
    assert torch.equal(logits_of(twin), wanted)
    twin.model.layers[0] = block
    assert torch.equal(logits_of(twin), wanted)


def test_memory_that_torch_moves_is_followed(model):
    wanted = logits_of(model)
    for tensor in model.state_dict().values():
        tensor.share_memory_()
    litter = [torch.full_like(tensor, 77) for tensor in model.state_dict().values()]  # where the old memory was
    assert litter
    assert torch.equal(logits_of(model), wanted)


_inherited = []


def in_a_child(_):
    return logits_of(_inherited[-1]).tolist()


def test_forked_children_and_threads_can_generate(model, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    _inherited.append(model)
    wanted = logits_of(model)
    with multiprocessing.get_context("fork").Pool(2) as children, ThreadPoolExecutor(2) as threads:
        results = [*children.map_async(in_a_child, range(2)).get(60), *threads.map(in_a_child, range(4))]
    for got in results:
        torch.testing.assert_close(torch.tensor(got), wanted, rtol=1e-3, atol=1e-3)


def test_a_fork_may_come_before_the_first_product(folder, request):
    script = f"""
import multiprocessing, torch
from hf_ladder import load_ladder
torch.set_num_threads(2)
model = load_ladder({str(folder)!r}, runtime="sparse")
torch.ones(1 << 22).exp()  # starts torch's threads, as loading a larger model does
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(eval, ["float(__import__('torch').ones(1 << 22).sum())"]).get(20) == 1 << 22
"""
    subprocess.run([sys.executable, "-c", script], cwd=request.config.rootpath, check=True)


def test_torch_compile(model):
    wanted, rows = logits_of(model), make_ids(1, 4)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend="aot_eager")(rows).logits, model(rows).logits)
    model.forward = torch.compile(model.forward, backend="aot_eager")
    torch.testing.assert_close(logits_of(model), wanted, rtol=1e-2, atol=1e-2)


def test_a_rung_is_built_without_making_its_matrices_dense(folder, monkeypatch):
    monkeypatch.delattr(Family, "tensor")
    monkeypatch.delattr(Family, "codes")
    load_ladder(folder, runtime="sparse").ladder.select(0.02)


@pytest.mark.parametrize("runtime", ["dense", "sparse"])
def test_selecting_the_current_rung_decodes_nothing(runtime, folder, monkeypatch):
    model = load_ladder(folder, runtime=runtime)
    monkeypatch.delattr(Family, "packed_mask")
    model.ladder.select(0.6)
    assert model.ladder.sparsity == 0.6


def test_a_rung_with_a_quantized_head_is_scored_alike(model, folder):
    ours, theirs = (evaluate_ladder(each, make_ids(), dense_model=False) for each in (model, load_ladder(folder)))
    assert [row["loss"] for row in ours.losses] == pytest.approx([row["loss"] for row in theirs.losses], rel=1e-3)
