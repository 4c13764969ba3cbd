"""An export is the base checkpoint with other values."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.tiny_models import tiny_model
from hf_ladder import LadderError, LadderPruningConfig, apply_ladder, load_ladder
from hf_ladder.cli import main
from tests.support.tiny import make_ids, make_model, make_tokenizer, same_bits, snapshot

CONFIG = LadderPruningConfig(sparsities=[0.3, 0.6], allocation="uniform", backend="magnitude")
CARRIED = {
    "LICENSE": "terms",
    "USE_POLICY.md": "policy",
    "LICENSE-APACHE-2.0": "more terms",
    "preprocessor_config.json": '{"size": 3}',
    "chat_template.json": json.dumps({"chat_template": make_tokenizer().chat_template}),
    "tokenizer.model": "pieces",
}


def edit(path, change):
    settings = json.loads(path.read_text())
    change(settings)
    path.write_text(json.dumps(settings, indent=4))


def in_the_old_dialect(settings):
    settings["rope_theta"] = settings.pop("rope_parameters")["rope_theta"]
    settings["torch_dtype"] = settings.pop("dtype")


@pytest.fixture
def base(tmp_path):
    folder = tmp_path / "base"
    make_model(rope_parameters={"rope_type": "default", "rope_theta": 1e5}).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    edit(folder / "config.json", in_the_old_dialect)
    for name, text in (CARRIED | {"license_key.txt": "secret", "notes.json": "secret", ".env": "secret"}).items():
        (folder / name).write_text(text)
    return folder


def pruned(base, tokenizer=None, **options):
    return apply_ladder(
        transformers.AutoModelForCausalLM.from_pretrained(base, **options), CONFIG, make_ids(), tokenizer
    )


def exported(model, base):
    """By way of a saved family, with the base gone."""
    family, folder = base.with_name("family"), base.with_name("export")
    model.ladder.save_pretrained(family)
    kept = base.rename(base.with_name("moved away"))
    assert main(["export", str(family), "--sparsity", "0.6", "--output", str(folder)]) == 0
    kept.rename(base)
    return folder


def assert_same_but_for_the_zeros(folder, base, model):
    ours, theirs = (load_file(each / "model.safetensors") for each in (folder, base))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(tensor, theirs[name] * (tensor != 0)) for name, tensor in ours.items())
    assert same_bits(snapshot(transformers.AutoModelForCausalLM.from_pretrained(folder)), snapshot(model))
    assert (folder / "config.json").read_bytes() == (base / "config.json").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt_neox", "mixtral", "qwen3", "gpt_oss"])
def test_the_tensors_have_the_bases_names(architecture, tmp_path):
    make_model(architecture).save_pretrained(tmp_path / "base")
    model = pruned(tmp_path / "base")
    assert_same_but_for_the_zeros(exported(model, tmp_path / "base"), tmp_path / "base", model)
    load_ladder(tmp_path / "family").save_pretrained(tmp_path / "stock")
    names = [load_file(tmp_path / name / "model.safetensors").keys() for name in ("stock", "base")]
    assert names[0] == names[1]


def test_names_without_a_prefix_and_tensors_that_are_never_loaded(tmp_path):
    make_model("gpt2").save_pretrained(tmp_path / "base")
    path = tmp_path / "base/model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {"mtp.layers.0.eh_proj.weight": torch.rand(4, 4) + 1}, path, {"format": "pt"})
    model = pruned(tmp_path / "base")
    assert_same_but_for_the_zeros(exported(model, tmp_path / "base"), tmp_path / "base", model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "llama4"])
def test_a_vision_tower_is_kept(kind, tmp_path):
    text = tiny_model(kind if kind == "gemma3" else f"{kind}_text").config.get_text_config()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1, "num_attention_heads": 2}
    vision = sizes | {"num_heads": 2, "image_size": 28, "out_hidden_size": 16, "vision_output_dim": 16}
    vision |= {"projector_input_dim": 16, "projector_output_dim": 16}
    config = transformers.AutoConfig.for_model(kind, text_config=text.to_dict(), vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    model = pruned(tmp_path / "base")
    folder = exported(model, tmp_path / "base")
    assert_same_but_for_the_zeros(folder, tmp_path / "base", model)
    assert any("vis" in name for name in load_file(folder / "model.safetensors"))


def test_the_bases_files_are_as_they_were_and_nothing_private_is_copied(base):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer(["w5 w6 w7", "w8"], truncation=True, max_length=2, padding=True)
    folder = exported(pruned(base, tokenizer), base)
    for path in base.iterdir():
        if path.read_bytes() != b"secret" and path.suffix != ".safetensors":
            assert (folder / path.name).read_bytes() == path.read_bytes(), path.name
    family = base.with_name("family")
    assert not [path for path in (*folder.iterdir(), *family.rglob("*.*")) if b"secret" in path.read_bytes()]
    assert (family / "LICENSE").read_text() == "terms"
    assert json.loads((family / "tokenizer.json").read_text())["truncation"] is None
    assert "no smaller and no faster" in (folder / "README.md").read_text().partition("## Loading")[0]


def test_a_local_path_in_the_bases_config_is_not_published(base):
    edit(
        base / "config.json",
        lambda settings: settings.update(_name_or_path="/home/someone/a", output_dir="/home/someone/b"),
    )
    folder = exported(pruned(base), base)
    assert not [path for path in folder.parent.glob("[fe]*/**/*.json") if b"someone" in path.read_bytes()]


def test_what_the_user_changed_is_changed_and_nothing_else(base):
    model = pruned(base, dtype=torch.bfloat16, max_position_embeddings=64)
    model.generation_config.max_new_tokens = 7
    tokenizer = model.ladder.tokenizer
    tokenizer.pad_token, tokenizer.chat_template = "</s>", "{{ messages[0].content }}"
    tokenizer.add_tokens(["<tool>"])
    folder = exported(model, base)
    changed = {"torch_dtype": "bfloat16", "max_position_embeddings": 64}
    assert json.loads((folder / "config.json").read_text()) == json.loads((base / "config.json").read_text()) | changed
    assert transformers.GenerationConfig.from_pretrained(folder).max_new_tokens == 7
    found = transformers.AutoTokenizer.from_pretrained(folder)
    assert [found.pad_token, found.chat_template] == [tokenizer.pad_token, tokenizer.chat_template]
    assert found("w5 <tool>") == tokenizer("w5 <tool>")
    assert json.loads((folder / "chat_template.json").read_text())["chat_template"] == tokenizer.chat_template


def test_a_family_keeps_its_base_through_further_pruning_and_the_hub(base, hub, tmp_path):
    model = pruned(base)
    model.ladder.save_pretrained(tmp_path / "first")
    shutil.rmtree(base)
    model = apply_ladder(load_ladder(tmp_path / "first"), LadderPruningConfig(sparsities=[0.7]), make_ids())
    model.ladder.push_to_hub("me/family", plain_rungs=[0.7])
    assert CARRIED.keys() <= hub.files("me/family", "sparsity-0.7").keys()
    loaded = load_ladder("me/family")
    assert not [name for name in hub.downloads if name.startswith("original/")]
    loaded.ladder.export(tmp_path / "export")
    assert "rope_theta" in json.loads((tmp_path / "export/config.json").read_text())


def test_a_family_of_format_1_exports_with_its_bases_files_if_they_are_there(base, tmp_path, caplog):
    pruned(base).ladder.save_pretrained(tmp_path / "family")

    def to_format_1(manifest):
        del manifest["checksums"], manifest["original"], manifest["quantized"]
        manifest.update(format_version=1)

    edit(tmp_path / "family/ladder.json", to_format_1)
    load_ladder(tmp_path / "family").ladder.export(tmp_path / "with")
    assert (tmp_path / "with/config.json").read_bytes() == (base / "config.json").read_bytes()
    make_model(seed=1).save_pretrained(base)
    load_ladder(tmp_path / "family").ladder.export(tmp_path / "without")
    assert not (tmp_path / "without/LICENSE").exists()
    assert "written anew" in caplog.text


@pytest.mark.slow
def test_the_bases_revision_is_recorded_and_used(base, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {path.name: path.read_bytes() for path in base.iterdir()}
    make_model(seed=1).save_pretrained("newer")
    hub.create("lab/base", files=files | {"model.safetensors": Path("newer/model.safetensors").read_bytes()})
    commit = hub.commit("lab/base", "old", files)
    assert main("prune lab/base --revision old --sparsities 0.5 --num-samples 4 --output family".split()) == 0
    assert load_ladder("family").ladder.report["model"]["origin"]["revision"] == commit
    assert Path("family/LICENSE").read_text() == "terms"
    assert main("distill family --output distilled --max-steps 1 --num-samples 8".split()) == 0


@pytest.mark.parametrize(("method", "advice"), [("fp8", "FineGrainedFP8Config"), ("mxfp4", "Mxfp4Config")])
def test_a_quantised_source_says_how_to_dequantise_it(method, advice, base, tmp_path, capsys):
    edit(base / "config.json", lambda settings: settings.update(quantization_config={"quant_method": method}))
    assert main(["prune", str(base), "--output", str(tmp_path / "family")]) == 1
    assert f"{advice}(dequantize=True)" in capsys.readouterr().err
    assert getattr(transformers, advice)(dequantize=True).dequantize


def test_an_export_is_never_less_sparse_than_its_rung(base, tmp_path):
    model = pruned(base)
    model.model.layers[0].mlp.up_proj.weight.data += 0.01
    with pytest.raises(LadderError, match="lost the zeros"):
        model.ladder.export(tmp_path / "export")
    model.ladder.apply_masks(model)
    model.ladder.export(tmp_path / "export")
    assert same_bits(snapshot(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")), snapshot(model))


def test_the_revision_of_a_model_that_the_user_loaded_is_told_by_its_weights(hub, tmp_path):
    hub.create("lab/base")
    commits = []
    for seed, branch in enumerate(["main", "old"]):
        make_model(seed=seed).save_pretrained(tmp_path / branch)
        commits.append(hub.commit("lab/base", branch, {p.name: p.read_bytes() for p in (tmp_path / branch).iterdir()}))
    models = [pruned("lab/base", revision=branch) for branch in ("main", "old", "main")]
    assert [model.ladder.report["model"]["origin"]["revision"] for model in models] == [*commits, commits[0]]


def test_a_dequantised_base_is_exported_wide_with_its_unloaded_tensors(tmp_path):
    make_model(dtype=torch.bfloat16, intermediate_size=32).save_pretrained(tmp_path / "base")
    path = tmp_path / "base/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | {
        "mtp.up_proj.weight": torch.ones(16, 16)
    }
    names = set(tensors)
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([size // 8 for size in tensors[name].shape], 2.0)
    save_file(tensors, path, {"format": "pt"})
    quantization = {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "dynamic"}
    edit(tmp_path / "base/config.json", lambda settings: settings.update(quantization_config=quantization))
    model = pruned(tmp_path / "base", quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    folder = exported(model, tmp_path / "base")
    found = load_file(folder / "model.safetensors")
    assert found.keys() == names
    assert (found["mtp.up_proj.weight"] == 2).all()
    assert same_bits(snapshot(transformers.AutoModelForCausalLM.from_pretrained(folder)), snapshot(model))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mamba2", "deepseek_v4", "dory"])
def test_a_config_with_infinities_or_derived_settings_stays_as_it_was(kind, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "base")
    edit(tmp_path / "base/config.json", lambda settings: None)
    pruned(tmp_path / "base").ladder.export(tmp_path / "export")
    assert (tmp_path / "export/config.json").read_bytes() == (tmp_path / "base/config.json").read_bytes()


def test_a_changed_rope_is_written_where_older_versions_look_too(base):
    rope = {"rope_type": "linear", "factor": 2.0}
    folder = exported(pruned(base, rope_parameters=rope | {"rope_theta": 5e5}), base)
    settings = json.loads((folder / "config.json").read_text())
    assert [settings["rope_theta"], settings["rope_scaling"]] == [5e5, rope]
