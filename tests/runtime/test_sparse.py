import copy
import json

import pytest
import torch
import transformers

from hf_ladder import LadderError, evaluate_ladder, load_ladder
from hf_ladder.attachment import attached
from hf_ladder.cli import main
from tests.support.distilling import distil
from tests.support.matrices import DTYPES, held_values
from tests.support.tasks import write_task
from tests.support.tiny import DEVICE, make_ids, make_model, prune


@pytest.mark.parametrize(("sparsity", "limit"), [(0.5, 0.65), (0.8, 0.28), (0.9, 0.16)])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_bytes_and_slices(sparsity, limit, dtype):
    torch.manual_seed(0)
    matrix = (torch.randn(256, 2048) * (torch.rand(256, 2048) > sparsity)).to(dtype).to(DEVICE)
    products = held_values(matrix).products
    assert sum(part.nbytes for part in products.parts.values()) < limit * matrix.nbytes
    assert torch.equal(products.decompress(range(100, 133)), matrix[100:133])


def saved(folder, architecture="llama", dtype=torch.float32, tokenizer=None):
    wide = {"hidden_size": 96} | ({"word_embed_proj_dim": 96} if architecture == "opt" else {})
    model = prune(
        make_model(architecture, dtype, **wide), sparsities=(0.1, 0.5, 0.95), allocation="uniform", backend="wanda"
    )
    model.ladder.tokenizer = tokenizer
    model.ladder.save_pretrained(folder)
    return model, load_ladder(folder, runtime="sparse", device_map=DEVICE)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt", "gemma2", "mixtral", "gpt_oss"])
def test_logits_and_generation_are_the_dense_rungs(architecture, tmp_path):
    dense, sparse = saved(tmp_path, architecture)
    rows = make_ids(2, 8).to(DEVICE)
    assert type(sparse) is type(dense)
    assert not dense.ladder.masks().keys() & dict(sparse.named_parameters()).keys()
    for rung in (0.95, 0.1, 0.5):
        for model in (dense, sparse):
            model.ladder.select(rung)
        torch.testing.assert_close(sparse(rows).logits, dense(rows).logits, rtol=1e-4, atol=1e-4)
        options = {"attention_mask": torch.ones_like(rows), "max_new_tokens": 6}
        assert torch.equal(sparse.generate(rows, **options), dense.generate(rows, **options))


def test_dtypes_and_copies(tmp_path):
    dense, sparse = saved(tmp_path, dtype=torch.bfloat16)
    rows = make_ids(1, 4).to(DEVICE)
    torch.testing.assert_close(sparse(rows).logits, dense(rows).logits, rtol=0.05, atol=0.1)
    for wide in (
        copy.deepcopy(sparse).float(),
        copy.deepcopy(sparse).type(torch.float32),
        load_ladder(tmp_path, runtime="sparse", dtype="float32", device_map=DEVICE),
    ):
        torch.testing.assert_close(wide(rows).logits, dense.float()(rows).logits, rtol=1e-2, atol=1e-2)
    assert sparse.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16


def test_the_dense_matrices_are_never_held_together(tmp_path, monkeypatch):
    saved(tmp_path)
    held = []
    original = transformers.LlamaForCausalLM.from_pretrained.__func__

    def load(cls, *args, **kwargs):
        model, loading = original(cls, *args, **kwargs)
        held.extend(p.untyped_storage().nbytes() for name, p in model.named_parameters() if "_proj" in name)
        return model, loading

    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", classmethod(load))
    load_ladder(tmp_path, runtime="sparse")
    assert held == [4] * 14


@pytest.mark.slow
def test_pipeline_lm_eval_and_overrides(tokenizer, tmp_path):
    dense = saved(tmp_path / "family", tokenizer=tokenizer)[0]
    distil(dense, make_model(hidden_size=96), make_ids(8), tmp_path, keep_best=False)
    dense.ladder.save_pretrained(tmp_path / "family", overwrite=True)
    models = [dense, load_ladder(tmp_path / "family", runtime="sparse", device_map=DEVICE)]
    texts = [
        transformers.pipeline("text-generation", m, tokenizer=tokenizer)("w5 w6", max_new_tokens=5, do_sample=False)
        for m in models
    ]
    assert texts[0] == texts[1]
    assert attached(dense).family.overrides
    options = {"tasks": str(write_task(tmp_path)), "dense_model": False, "batch_size": 32}
    ours, theirs = (evaluate_ladder(model, make_ids(), **options) for model in models)
    assert ours.tasks == theirs.tasks
    assert all(a["loss"] == pytest.approx(b["loss"], rel=1e-5) for a, b in zip(ours.losses, theirs.losses, strict=True))


def test_training_and_saving_are_refused(tmp_path):
    model, rows = saved(tmp_path / "family")[1], make_ids().to(DEVICE)
    for action in (
        lambda: model(rows, labels=rows).loss.backward(),
        lambda: model.save_pretrained(tmp_path / "out"),
        lambda: model.model.save_pretrained(tmp_path / "out"),
        lambda: model.ladder.save_pretrained(tmp_path / "out"),
        lambda: model.ladder.export(tmp_path / "out"),
        lambda: prune(model, sparsities=0.97),
        lambda: distil(model, make_model(), rows, tmp_path / "out"),
    ):
        with pytest.raises(LadderError, match="is for inference"):
            action()
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_bench(tmp_path, capsys):
    saved(tmp_path / "family")
    assert (
        main(f"bench {tmp_path}/family --new-tokens 3 --repeats 1 --save --output {tmp_path}/speed.json".split()) == 0
    )
    rows = json.loads((tmp_path / "speed.json").read_text())["speed"]
    assert [row["sparsity"] for row in rows] == [None, 0.1, 0.5, 0.95]
    assert "tokens a second" in capsys.readouterr().out
    assert rows[0]["target_bytes"] > 1.3 * rows[2]["target_bytes"] > 2 * rows[3]["target_bytes"] > 0
    assert f"| {rows[3]['tokens_per_second']:.1f} |" in (tmp_path / "family/README.md").read_text()
