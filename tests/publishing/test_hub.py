"""The real huggingface_hub client, against a stand-in server."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard, constants

from hf_ladder import LadderDistiller, LadderError, LadderPruningConfig, apply_ladder, load_ladder
from hf_ladder.cli import main
from tests.support.distilling import arguments
from tests.support.stand_in_hub import TOKEN
from tests.support.tiny import (
    DEVICE,
    QUICK,
    log_loss,
    make_ids,
    make_model,
    prune,
    run,
    run_snippet,
    same_bits,
    same_rungs,
    snapshot,
)


@pytest.fixture
def model(tokenizer):
    model = prune(backend="sparsegpt", allocation="uniform")
    model.ladder.tokenizer = tokenizer
    return model


@pytest.mark.plots
def test_a_push_is_one_commit_and_loads_bit_for_bit(hub, model, monkeypatch, capsys):
    commit = model.ladder.push_to_hub("family")
    assert len(hub.commits) == 2
    assert "ladder-plots/loss.png" in hub.commits[commit.oid]
    assert not any(TOKEN.encode() in content for content in hub.files("me/family").values())
    loaded = load_ladder("me/family", 0.6, device_map=model.device)
    assert torch.equal(loaded(make_ids().to(model.device)).logits, model(make_ids().to(model.device)).logits)
    assert not [name for name in hub.downloads if "rung-0.3" in name or name.endswith((".png", ".md"))]
    assert main(["inspect", "me/family"]) == 0
    assert "to load" in capsys.readouterr().out
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert same_bits(snapshot(load_ladder("me/family", 0.6)), snapshot(model))
    with pytest.raises(LadderError, match=r"rung-0\.3"):
        load_ladder("me/family", 0.3)


def test_a_second_push_leaves_only_its_own_files_and_earlier_readers_their_commit(hub, model):
    hub.create("me/family", files={"notes.md": b"mine"})
    model.ladder.push_to_hub("me/family")
    reader, other = load_ladder("me/family"), prune(make_model("gpt2"), sparsities=0.5)
    other.ladder.push_to_hub("me/family")
    assert not [name for name in hub.files("me/family") if "rung-0.3" in name or "tokenizer" in name]
    assert hub.files("me/family")["notes.md"] == b"mine"
    assert same_rungs(reader, model)
    assert same_rungs(load_ladder("me/family"), other)


def test_plain_rungs_load_in_stock_transformers(hub, model):
    for _ in range(2):
        model.ladder.push_to_hub("me/family", plain_rungs=[0.3])
    assert model.ladder.sparsity == 0.6
    files = hub.files("me/family", "sparsity-0.3")
    assert [name for name in files if name.endswith(".safetensors") or "ladder" in name] == ["model.safetensors"]
    model.ladder.select(0.3)
    assert same_bits(snapshot(run_snippet(files["README.md"].decode())), snapshot(model))
    card = hub.files("me/family")["README.md"].decode()
    assert 'revision="sparsity-0.3"' in card
    assert run_snippet(card).ladder.sparsities == (0.3, 0.6)


def test_privacy_tokens_and_revisions(hub, model, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    model.ladder.push_to_hub("me/secret", private=True, token=TOKEN, revision="trial")
    assert hub.repos["me/secret"]["private"]
    assert list(hub.files("me/secret")) == [".gitattributes"]
    with pytest.raises(LadderError, match="did not give"):
        load_ladder("me/secret", revision="trial", token=False)
    assert same_rungs(load_ladder("me/secret", revision="trial", token=TOKEN), model)


@pytest.mark.parametrize(
    ("repo", "options", "message"),
    [
        ("me/new", {"token": "hf_wrong"}, "Give a token"),
        ("me/open", {"private": True}, "exists and is public"),
        ("me/dense", {"revision": "trial"}, "holds a plain checkpoint"),
        ("me/open", {"plain_rungs": [0.5]}, "not a rung"),
        ("not a/repo/id", {}, "Repo id"),
    ],
)
def test_a_refused_push_uploads_nothing(hub, model, repo, options, message):
    hub.create("me/open")
    hub.create("me/dense", files={"model.safetensors": b""})
    with pytest.raises(LadderError, match=message) as error:
        model.ladder.push_to_hub(repo, **options)
    assert len(hub.commits) == 2
    assert list(hub.repos["me/dense"]["branches"]) == ["main"]
    assert not hub.blobs
    assert "hf_wrong" not in str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("cut_off", ["/upload/", "/commit/", "/preupload/"])
def test_a_dropped_connection_leaves_the_old_family(hub, model, cut_off):
    model.ladder.push_to_hub("me/family")
    other, hub.drops = prune(make_model(seed=1), sparsities=0.1), cut_off
    with pytest.raises(LadderError, match="The push to me/family failed"):
        other.ladder.push_to_hub("me/family")
    assert same_rungs(load_ladder("me/family"), model)
    hub.drops = None
    other.ladder.push_to_hub("me/family")
    assert same_rungs(load_ladder("me/family"), other)


def test_the_command_pushes_only_the_family(hub, model, tmp_path):
    model.ladder.save_pretrained(tmp_path / "family")
    (tmp_path / "family/secrets.txt").write_text("mine")
    assert main(["push", str(tmp_path / "family"), "me/family", "--private"]) == 0
    assert "secrets.txt" not in hub.files("me/family")
    assert hub.repos["me/family"]["private"]
    assert main(["push", str(tmp_path / "family"), "me/family", "--card", str(tmp_path / "family/secrets.txt")]) == 0
    assert hub.files("me/family")["README.md"] == b"mine"


@pytest.mark.slow
def test_a_hub_model_is_the_base_the_teacher_and_the_licence(hub, tmp_path):
    make_model().save_pretrained(tmp_path / "base")
    files = {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()}
    hub.create(
        "lab/base", files=files | {"README.md": b"---\nlicense: other\nlicense_name: lab\nlicense_link: LICENSE\n---"}
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("lab/base")
    apply_ladder(model, LadderPruningConfig(sparsities=0.5), make_ids())
    settings = arguments(
        tmp_path / "run", push_to_hub=True, hub_model_id="me/distilled", save_strategy="steps", save_steps=5
    )
    distiller = LadderDistiller(model, args=settings, train_dataset=make_ids(16))
    distiller.train()
    assert list(hub.files("me/distilled")) == [".gitattributes"]
    distiller.save_model()
    assert same_rungs(load_ladder("me/distilled"), model)
    assert not any("checkpoint" in n for n in hub.files("me/distilled"))
    data = ModelCard(hub.files("me/distilled")["README.md"].decode()).data
    assert (data.base_model, data.license, data.license_name) == ("lab/base", "other", "lab")
    assert data.license_link == "https://huggingface.co/lab/base/blob/main/LICENSE"


def test_a_push_leaves_a_hand_written_card(hub):
    hub.create("me/family", files={"README.md": b"# Mine"})
    prune(**QUICK).ladder.push_to_hub("me/family")
    assert hub.files("me/family")["README.md"] == b"# Mine"
    assert b"## Rungs" in hub.files("me/family")["README.generated.md"]


@pytest.mark.slow
@pytest.mark.parametrize("base", ["open", "private", "gated", "merged", "fine-tuned", "local"])
def test_a_new_repo_is_private_unless_all_in_it_is_public_already(base, hub, workspace):
    hub.create("lab/base", base == "private", {path.name: path.read_bytes() for path in Path("base").iterdir()})
    hub.repos["lab/base"]["gated"] = base == "gated" and "manual"
    model = transformers.AutoModelForCausalLM.from_pretrained("base" if base == "local" else "lab/base")
    if base == "merged":
        model.model.layers[0].self_attn.q_proj.weight.data *= 1.5
    prune(model, **QUICK)
    if base == "fine-tuned":
        model.ladder.adopt_weights()
    model.ladder.push_to_hub("me/family")
    assert hub.repos["me/family"]["private"] == (base != "open")
    model.ladder.push_to_hub("me/secret", private=True)
    assert run("push me/secret me/copy") == 0
    assert hub.repos["me/copy"]["private"]
    hub.create("me/open")
    if base in ("private", "gated"):
        with pytest.raises(LadderError, match="private or gated"):
            model.ladder.push_to_hub("me/open")
    model.ladder.push_to_hub("me/open", private=False)


def test_a_push_leaves_no_plain_branch_with_old_weights(hub):
    prune(**QUICK).ladder.push_to_hub("me/family", plain_rungs=[0.3, 0.6])
    files = hub.files("me/family", "sparsity-0.3")
    hub.commit("me/family", "sparsity-0.3", files | {"README.md": files["README.md"] + b"Mine.", "q4.gguf": b"mine"})
    hub.commit("me/family", "sparsity-0.6", hub.files("me/family", "sparsity-0.6") | {"README.md": b"All mine."})
    newer = prune(make_model(seed=1), sparsities=[0.3], **QUICK)
    newer.ladder.push_to_hub("me/family")
    plain = transformers.AutoModelForCausalLM.from_pretrained("me/family", revision="sparsity-0.3").to(DEVICE)
    assert log_loss(plain, make_ids()) == log_loss(newer, make_ids())
    assert "model.safetensors" not in hub.files("me/family", "sparsity-0.6")
    assert hub.files("me/family", "sparsity-0.6")["README.md"] == b"All mine."
    assert hub.files("me/family", "sparsity-0.3")["README.md"].endswith(b"Mine.")
    assert "q4.gguf" in hub.files("me/family", "sparsity-0.3")


def test_a_push_leaves_the_users_own_checkpoints_on_branches_named_like_ours(hub, model):
    hub.create("me/family")
    for branch in ("sparsity-0.3", "sparsity-0.45"):
        hub.commit("me/family", branch, {"model.safetensors": b"mine"})
    model.ladder.push_to_hub("me/family")
    assert 0.3 in model.ladder.sparsities
    for branch in ("sparsity-0.3", "sparsity-0.45"):
        assert hub.files("me/family", branch) == {"model.safetensors": b"mine"}
