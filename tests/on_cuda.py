"""What needs CUDA devices, real or simulated. `.ci/run` names this file; plain `pytest` does not collect it."""

import gc
import sys

import pytest
import torch
import transformers
from accelerate import dispatch_model

from hf_ladder import LadderDistiller, LadderPruner, LadderPruningConfig, apply_ladder, evaluate_ladder, load_ladder
from hf_ladder.cli import main
from hf_ladder.models.memory import LIBRARY_BYTES
from tests.support.distilling import arguments, distil
from tests.support.operands import LargestOperands
from tests.support.quantizing import wide_model
from tests.support.sequences import chat_tokenizer, exchanges
from tests.support.tiny import QUICK, make_ids, make_model, prune, same_rungs

assert torch.cuda.is_available()

BLOCKS = {"model.layers.0": 0, "model.layers.1": 1, "model.norm": 1, "model.rotary_emb": 0}
MAPS = {
    "two GPUs": BLOCKS | {"model.embed_tokens": 0, "lm_head": 1},
    "offloaded ends": BLOCKS | {"model.embed_tokens": "cpu", "lm_head": "cpu"},
}


def spread(model, name):
    if torch.cuda.device_count() < 2:
        if name == "two GPUs":
            pytest.skip("there is only one GPU")
        return dispatch_model(model.cpu(), MAPS[name] | dict.fromkeys(BLOCKS, 0), main_device=0)
    return dispatch_model(model.cpu(), MAPS[name], main_device=0)


def untied(architecture):
    return make_model(architecture, tie_word_embeddings=False)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("operation", [torch.add, torch.mm, lambda *both: torch.cat(both)], ids=["add", "mm", "cat"])
def test_operands_on_two_devices_are_an_error(operation, other):
    """The other tests rely on this, so simulated devices must be as strict as real ones."""
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    with pytest.raises(RuntimeError, match="same device"):
        operation(torch.ones(2, 2, device="cuda:0"), torch.ones(2, 2, device=other))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_commands_from_a_checkpoint_to_an_export(dtype, workspace, capsys):
    for command in (
        f"prune base --output family --sparsities 0.3 0.6 --num-samples 6 --dtype {dtype}",
        "prune family --output further --sparsities 0.8 --calibration text.txt --seq-len 16",
        "distill further --output distilled --max-steps 6 --num-samples 16 --bf16",
        "distill further --output lean --max-steps 6 --num-samples 16 --memory lean --activation-checkpointing",
        "eval distilled --data text.txt --seq-len 16 --max-windows 2 --generate --save",
        "bench distilled --sparsities 0.8 --new-tokens 2 --repeats 1",
        "export distilled --sparsity 0.8 --output plain",
    ):
        assert main(command.split()) == 0, capsys.readouterr().err
    report = load_ladder("distilled").ladder.report
    assert [run["device"] for run in report["runs"]] == [torch.cuda.get_device_name()] * 2
    assert all(row["kl"] > 0 for row in report["evaluation"]["losses"][1:])


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_a_teacher_with_a_device_map_teaches_the_same(name, architecture, tmp_path):
    students = [prune(untied(architecture), **QUICK) for _ in range(2)]
    for student, teacher in zip(students, [untied(architecture), spread(untied(architecture), name)], strict=True):
        distil(student, teacher, None, tmp_path, max_steps=4, num_samples=16)
    assert same_rungs(*students)


@pytest.mark.parametrize("name", MAPS)
def test_a_model_with_a_device_map_is_pruned_and_scored_the_same(name):
    config, found = LadderPruningConfig(sparsities=[0.5], num_samples=6), []
    for place in (lambda model: model, lambda model: spread(model, name)):
        model = apply_ladder(place(make_model()), config, tokenizer=chat_tokenizer())
        results = evaluate_ladder(model, exchanges(3), dense_model=place(make_model()), generate=True)
        found.append((model.ladder.report["rungs"], results.to_dict()))
    assert found[0] == found[1]


@pytest.mark.parametrize("architecture", ["llama", "mixtral", "gemma2"])
def test_offloading_runs_the_blocks_again_for_the_same_family(architecture):
    # The last rung is damaged enough for every one of these models to be repaired.
    config = LadderPruningConfig(sparsities=[0.5, 0.9], batch_size=4)
    offloaded = LadderPruner(config, offload="cpu").prune(make_model(architecture), make_ids())
    assert offloaded.ladder.report["runs"][0]["repairs"]
    assert same_rungs(offloaded, LadderPruner(config).prune(make_model(architecture), make_ids()))


def test_offloading_fetches_the_state_for_a_batch_and_not_for_each_row():
    simulated = sys.modules.get("fake_cuda") or pytest.skip("only the simulated GPU counts its traffic")

    def bytes_moved(rows):
        model = make_model(hidden_size=128, intermediate_size=256)
        config = LadderPruningConfig(sparsities=[0.3], seeded_rows=0, repair_passes=0)
        simulated.counts()
        LadderPruner(config, offload="cpu").prune(model, make_ids()[:1, :4].repeat(rows, 1))
        return sum(size for name, (_, size) in simulated.counts().items() if name.startswith(("H2D", "D2H")))

    # The rows are so short that their own activations are small beside the state.
    assert 0 < bytes_moved(16) < 1.2 * bytes_moved(2)


def test_no_logits_are_kept_for_a_backward_pass_that_never_comes(tmp_path):
    student, saved = prune(make_model("granite"), **QUICK), []
    distiller = LadderDistiller(student, make_model("granite"), arguments(tmp_path), make_ids(16))
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda packed: packed):
        distiller.evaluate()
    assert not saved


@pytest.fixture
def kernels(monkeypatch):
    """Stands in for the Hub's kernels: a norm that runs on CUDA alone, and has no backward pass."""

    def cuda_only(module, hidden):
        assert hidden.is_cuda
        return type(module).forward(module, hidden).detach()

    def kernelize(model, mode=None, kernel_config=None, **options):
        for module in model.modules():
            if "RMSNorm" in type(module).__name__:
                vars(module).pop("forward", None)
                if kernel_config is None and model.device.type == "cuda":
                    module.forward = cuda_only.__get__(module)
        model._use_kernels = kernel_config is None

    monkeypatch.setattr(transformers.modeling_utils, "kernelize", kernelize)
    monkeypatch.setattr(transformers.modeling_utils, "_kernels_enabled", lambda: True)
    monkeypatch.setattr(transformers.integrations.hub_kernels, "register_kernel_mapping_transformers", lambda: None)


def has_kernels(model):
    return "forward" in vars(model.model.norm)


def test_a_kernel_without_a_backward_pass_leaves_no_matrix_dense(kernels, workspace):
    model = transformers.AutoModelForCausalLM.from_pretrained("base", device_map="cuda")
    assert has_kernels(model)
    assert len(prune(model).ladder.masks()) == 14
    assert has_kernels(model)


def test_our_own_loaders_fetch_no_kernels_and_a_distilled_model_runs_where_it_was(kernels, workspace):
    assert main("prune base --output family --sparsities 0.5 --num-samples 4".split()) == 0
    assert not has_kernels(load_ladder("family", device_map="cuda"))
    for model in (load_ladder("family"), load_ladder("family", use_kernels=True)):
        distil(model, None, make_ids(16), workspace / "out", max_steps=2)
        assert model(make_ids()).logits.is_cpu


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sizes_patterns_and_quantizing(dtype, workspace, capsys):
    for command in (
        f"prune base --output sized --sizes 9bpw --num-samples 4 --dtype {dtype}",
        f"prune base --output patterned --sparsities 2:4 --num-samples 4 --dtype {dtype}",
        "quantize patterned --output quantized --num-samples 4",
        "bench quantized --new-tokens 2 --repeats 1",
    ):
        assert main(command.split()) == 0, capsys.readouterr().err
    assert load_ladder("sized").ladder.report["runs"][0]["device"] != "cpu"
    held, plain = (load_ladder("quantized", runtime=each, device_map="cuda") for each in ("sparse", "dense"))
    torch.testing.assert_close(held(make_ids().cuda()).logits, plain(make_ids().cuda()).logits)


def test_quantized_embeddings_are_packed_and_counted_a_piece_at_a_time(monkeypatch):
    model = wide_model(vocab_size=4096)
    at_once = model.get_input_embeddings().weight.numel() // 4
    with LargestOperands(monkeypatch, at_once) as seen:
        prune(model, sparsities=(), sizes="5bpw", seeded_rows=0, repair_passes=0)
    assert max(seen.indices[name] for name in ("masked_select", "count_nonzero")) <= at_once


def test_a_device_map_leaves_room_for_the_run(workspace, monkeypatch, capsys):
    limits, load = [], transformers.AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda *args, **options: limits.append(options["max_memory"]) or load(*args, **options),
    )
    command = "prune base --output family --sparsities 0.5 --num-samples 4 --device auto --max-memory"
    assert main(f"{command} 100MB".split()) != 0
    assert "No device map leaves room" in capsys.readouterr().err
    assert main(f"{command} 1GB".split()) == 0, capsys.readouterr().err
    assert 0 < limits[0][0] == limits[0][torch.cuda.device_count() - 1] < 0.4e9


@pytest.mark.parametrize(("from_family", "room"), [(False, 8_000_000), (True, 10_000_000)])
def test_a_run_stays_within_max_memory_or_is_refused_before_loading(from_family, room, workspace, monkeypatch, capsys):
    simulated = sys.modules.get("fake_cuda") or pytest.skip("a real GPU's libraries take more than this model")
    monkeypatch.setenv("FAKE_CUDA_COUNT", "1")
    make_model(hidden_size=96, intermediate_size=384, num_hidden_layers=8).save_pretrained("base")
    rows = "--num-samples 2 --seq-len 16 --seeded-rows 0"
    if from_family:  # whose dense model must fit too
        assert main(f"prune base --output start --sparsities 0.3 --allocation uniform {rows}".split()) == 0
    command = f"prune {'start' if from_family else 'base'} --output out --sparsities 0.4 {rows} --device auto"
    gc.collect()
    before = simulated.lib.live_bytes()
    limit = LIBRARY_BYTES["cuda"] + before + room
    assert main(f"{command} --max-memory {limit}".split()) == 1
    assert "It would fit with LadderPruner(offload='cpu')" in capsys.readouterr().err
    simulated.lib.peak_bytes()
    assert main(f"{command} --max-memory {limit} --offload cpu".split()) == 0, capsys.readouterr().err
    assert 1e6 < simulated.lib.peak_bytes() - before < 1.15 * room
