"""`sizes=`, and loading by size."""

import re

import pytest
import torch
import transformers

from hf_ladder import LadderError, LadderPruner, LadderPruningConfig, estimate_pruning, load_ladder
from hf_ladder.utils.sizes import parse_size, show_bytes
from tests.support.quantizing import held_bytes, wide_model
from tests.support.tiny import QUICK, block_matrices, make_ids, make_model, prune, run, same_rungs

WEIGHTS = 73_728


def fitted(sizes, model=None, **settings):
    return prune(model or wide_model(), sparsities=(), sizes=sizes, **{"seeded_rows": 0} | settings)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, QUICK, {"backend": "admm"}])
def test_each_rung_fills_its_size_and_never_exceeds_it(settings, tmp_path):
    model = fitted(["2.2bpw", "45KB", "3bpw"], **settings)
    assert sum(matrix.numel() for matrix in block_matrices(model).values()) == WEIGHTS
    model.ladder.save_pretrained(tmp_path)
    large, middle, small = (load_ladder(tmp_path, rung, runtime="sparse") for rung in model.ladder.sparsities)
    assert 0.97 * 45_000 < held_bytes(large) <= 45_000
    assert 0.97 * 3 < 8 * held_bytes(middle, "_proj") / WEIGHTS <= 3
    assert 0.97 * 2.2 < 8 * held_bytes(small, "_proj") / WEIGHTS <= 2.2
    assert [rung["codes"]["fits"] for rung in model.ladder.report["rungs"]] == ["45KB", "3bpw", "2.2bpw"]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
@pytest.mark.parametrize("size", ["0.5bpw", "1KB"])
def test_too_small_a_size_is_refused_with_one_that_can_be_met(architecture, size, tmp_path):
    with pytest.raises(LadderError, match="least that can be met") as refusal:
        fitted(size, make_model(architecture))
    least = re.search(r"is (\S+)\.$", str(refusal.value))[1]
    fitted(least, make_model(architecture), **QUICK).ladder.save_pretrained(tmp_path)
    sparse = load_ladder(tmp_path, max_size=least, runtime="sparse")
    assert "bpw" in least or held_bytes(sparse) <= parse_size(least).amount


def test_sizes_that_want_one_sparsity_get_a_rung_each():
    estimate = estimate_pruning(wide_model(), LadderPruningConfig(sizes=["6bpw", "5bpw", "5.0bpw"]))
    assert re.findall(r"rung (\S+) +(\d+)%", str(estimate)) == [("6bpw", "0"), ("5bpw", "0")]


@pytest.mark.slow
def test_only_the_rung_that_fits_is_downloaded(hub):
    model = fitted(["5bpw", "3bpw", "2.2bpw"])
    model.ladder.push_to_hub("me/family")
    large, middle, _ = model.ladder.rungs
    assert load_ladder("me/family", max_size=model.ladder.size(large) - 1).ladder.rung == middle
    assert [name for name in hub.downloads if "values" in name] == [f"weights-1/rung-{middle}-values-00001.safetensors"]
    assert load_ladder("me/family", max_size="3bpw").ladder.rung == middle
    with pytest.raises(LadderError, match="the smallest takes"):
        load_ladder("me/family", max_size="1KB")


def test_an_unquantized_family_is_chosen_from_in_the_dtype_that_it_loads_in(saved_family):
    size = load_ladder(saved_family).ladder.size(0.6)
    assert held_bytes(load_ladder(saved_family, max_size=size, runtime="sparse")) <= size
    with pytest.raises(LadderError, match="No rung fits"):
        load_ladder(saved_family, max_size=size, dtype="float32")


@pytest.mark.slow
def test_a_run_resumes_after_a_quantized_rung(tmp_path):
    def stop(progress):
        if progress.event == "rung":
            raise KeyboardInterrupt

    config, model = LadderPruningConfig(sizes=["3bpw", "2.2bpw"], seeded_rows=0), wide_model()
    with pytest.raises(KeyboardInterrupt):
        LadderPruner(config, callbacks=[stop], checkpoint_dir=tmp_path).prune(model, make_ids())
    LadderPruner(config, checkpoint_dir=tmp_path).prune(model, make_ids())
    assert same_rungs(model, fitted(config.sizes))


@pytest.mark.slow
def test_the_command_shows_the_sizes_and_saves_them(workspace, capsys):
    assert run("prune base --sizes 9bpw 5KB --dry-run") == 0
    assert re.search(r"rung 9bpw +\d+% sparse, about [\d,]+ B", shown := capsys.readouterr().out)
    assert re.search(r"rung 5KB +\d+% sparse, at most 5,000 B", shown)
    assert run("prune base --sizes 9bpw --output family --num-samples 4 --seeded-rows 0") == 0
    assert LadderPruningConfig.from_pretrained("family").sizes == ("9bpw",)
    assert LadderPruningConfig.from_pretrained("family", sparsities=0.5).sizes is None
    assert run("prune family --sizes 8bpw --output more") == 1


@pytest.mark.parametrize(
    ("text", "amount"),
    [("40MB", 40e6), ("1.5 GiB", 1.5 * 2**30), (1234, 1234), ("1234", 1234), (3e4, 3e4), ("2.5BPW", 2.5)],
)
def test_sizes_are_read(text, amount):
    assert parse_size(text).amount == amount


@pytest.mark.parametrize("sizes", ["3", 2.6, "0MB", "-1GB", "2,6bpw", True, []])
def test_what_is_not_a_size_is_refused(sizes):
    with pytest.raises(LadderError, match=r"not a size|needs 1 to"):
        LadderPruningConfig(sizes=sizes)


def test_sizes_and_sparsities_exclude_each_other():
    with pytest.raises(LadderError, match="not both"):
        LadderPruningConfig(sizes="3bpw", sparsities=[0.3, 0.5, 0.7, 0.9])
    assert LadderPruningConfig.paper(sizes="3bpw").sparsities == ()


@pytest.mark.parametrize("count", [100_001, 124_549_999, 1_204_000_000])
def test_a_size_as_it_is_shown_holds_its_bytes(count):
    assert count <= parse_size(show_bytes(count)).amount < count + max(1e5, count / 100)


def test_wider_embeddings_do_not_starve_the_targets():
    """With pythia-70m's shapes, one more bit in the ends takes 2.7 from every target weight."""
    shapes = {"hidden_size": 512, "num_hidden_layers": 6, "num_attention_heads": 8, "intermediate_size": 2048}
    with torch.device("meta"):
        model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(vocab_size=50304, **shapes)).half()
    for size in range(29, 45):
        estimate = estimate_pruning(model, LadderPruningConfig(sizes=f"{size}MB"), device="cpu")
        assert int(re.search(r"(\d+)% sparse", str(estimate))[1]) < 50
