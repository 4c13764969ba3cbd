"""Seeded property tests of the format: any family survives a save, and any damage is refused or harmless."""

import copy
import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_ladder import LadderError, load_ladder
from hf_ladder.cli import main
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.manifest import Manifest, OriginalFiles
from hf_ladder.family.shards import ShardWriter, open_family, write_rungs
from hf_ladder.utils.tensor_store import Workspace
from tests.support.tiny import make_model, prune, same_bits, same_rungs

ODD_VALUES = (None, -1, 0, 10**12, 10**30, 0.5, math.nan, "", "../x", "/etc/x", [], [[]], {}, True)


@pytest.fixture(scope="module")
def original(tokenizer):
    model = prune(make_model().cpu(), allocation="uniform", backend="sparsegpt")
    model.ladder.tokenizer = tokenizer
    return model


@pytest.fixture
def folder(original, tmp_path):
    original.ladder.save_pretrained(tmp_path / "family")
    return tmp_path / "family"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("seed", range(25))
def test_any_nested_masks_and_values_survive_the_files(seed, tmp_path):
    draws = random.Random(seed)
    torch.manual_seed(seed)
    shapes = {f"m{n}": tuple(draws.randint(1, 9) for _ in range(draws.randint(2, 3))) for n in range(3)}
    sizes, dtype = [math.prod(shape) for shape in shapes.values()], draws.choice([torch.float32, torch.bfloat16])
    ranks = dict(zip(shapes, torch.randperm(sum(sizes)).split(sizes), strict=True))
    percents = sorted(draws.choices([0, 0, *range(1, 100, 9)], k=draws.randint(1, 5)))
    named = {f"{9 - place}bpw": percent / 100 for place, percent in enumerate(percents)}
    is_shared, expected, builder = draws.random() < 0.5, {}, FamilyBuilder(shapes, named, Workspace().host_store)
    values = {name: (torch.randn(shape) * torch.randint(-1, 2, shape)).to(dtype) for name, shape in shapes.items()}
    for rung, percent in zip(named, percents, strict=True):
        for name, shape in shapes.items():
            mask = (ranks[name] >= percent * sum(sizes) // 100).view(shape)
            weight = (values[name] if is_shared else torch.randn(shape).to(dtype)).masked_fill(~mask, 0)
            expected[rung, name] = {"mask": mask, "weight": weight}
            builder.add(rung, name, weight, mask)
    built = builder.build(torch.device("cpu"))
    rungs = write_rungs(built, write := ShardWriter(tmp_path, "w"), values)
    manifest = Manifest(shapes, [], [], built.shared_values, [], rungs, [], False, write.checksums, OriginalFiles())
    family = open_family(manifest, named, tmp_path.joinpath, eagerly=False)
    for (rung, name), wanted in expected.items():
        assert same_bits({"mask": family.mask(rung, name), "weight": family.tensor(rung, name)}, wanted)


def places(value, path=()):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places(inner, (*path, key))


def refused_or_unharmed(folder, original):
    main(["inspect", str(folder), "--matrices"])  # any error but its own would be raised
    try:
        loaded = load_ladder(folder)
        assert same_rungs(loaded, original)
    except LadderError:
        return True
    shutil.rmtree(folder.with_name("again"), ignore_errors=True)
    loaded.ladder.save_pretrained(folder.with_name("again"))
    return False


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ladder.json", "ladder_report.json"])
def test_any_odd_value_in_our_json(name, folder, original):
    draws, content, refusals = random.Random(0), json.loads((folder / name).read_text()), 0
    for *parents, last in draws.sample([path for path in places(content) if path and "steps" not in path], 60):
        changed = inner = copy.deepcopy(content)
        for key in parents:
            inner = inner[key]
        inner[last] = draws.choice(ODD_VALUES)
        (folder / name).write_text(json.dumps(changed))
        refusals += refused_or_unharmed(folder, original)
    assert refusals > 15


def test_any_file_cut_short_or_missing(folder, original):
    draws = random.Random(0)
    for path in [path for path in folder.rglob("*") if path.suffix in (".json", ".safetensors")]:
        content = path.read_bytes()
        path.write_bytes(content[: draws.randrange(len(content) - 2)])
        assert refused_or_unharmed(folder, original) or path.name == "ladder_config.json"
        path.unlink()
        assert refused_or_unharmed(folder, original)
        path.write_bytes(content)


@pytest.mark.parametrize("seed", range(5))
def test_any_flipped_mask_bit(seed, folder, original):
    draws = random.Random(seed)
    path = draws.choice(sorted(folder.rglob("*positions*")))
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    bitmap = tensors[draws.choice(sorted(tensors))]
    bitmap[draws.randrange(len(bitmap))] ^= 1 << draws.randrange(8)
    save_file(tensors, path)
    assert refused_or_unharmed(folder, original)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("config.json", {"num_hidden_layers": 10**9}, "absurd num_hidden_layers"),
        ("config.json", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("config.json", {"vocab_size": 10**9}, "does not fit"),
        ("config.json", {"hidden_size": "wide"}, "config cannot be loaded"),
        ("config.json", {"_attn_implementation_internal": "someone/kernel"}, "could run code"),
        ("config.json", {"quantization_config": {"quant_method": "x"}}, "could run code"),
        ("tokenizer_config.json", {"vocab_file": "../outside.json"}, "outside the family"),
    ],
)
def test_settings_that_transformers_would_obey(name, changes, message, folder):
    edit(folder / name, **changes)
    with pytest.raises(LadderError, match=message):
        load_ladder(folder)


def test_a_link_to_a_file_outside(folder, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.jinja").symlink_to(tmp_path / "secret")
    with pytest.raises(LadderError, match="link to a file outside"):
        load_ladder(folder)


def test_code_in_a_family_does_not_run_unasked(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    with pytest.raises(LadderError, match="trust_remote_code"):
        load_ladder(folder)
    assert main(["eval", str(folder), "--data", "none.txt"]) == 1
    assert not (tmp_path / "ran").exists()


def test_a_full_disk_leaves_the_old_family(folder, original, monkeypatch):
    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("hf_ladder.family.shards.save_file", full)
    with pytest.raises(OSError, match="No space"):
        prune(make_model("gpt2")).ladder.save_pretrained(folder, overwrite=True)
    assert same_rungs(load_ladder(folder), original)
    assert not list(folder.glob(".hf-ladder*/"))


def test_harmless_leftovers_of_old_checkpoints_load(folder, original):
    edit(folder / "config.json", _attn_implementation_autoset=True, attn_implementation="eager")
    edit(folder / "tokenizer_config.json", added_tokens_file="/somewhere/added_tokens.json")
    assert same_rungs(load_ladder(folder), original)


def test_a_kill_at_any_moment_of_a_save_leaves_the_old_family(folder, original, tmp_path, monkeypatch):
    other, replace, moments = prune(make_model("gpt2"), sparsities=0.5), Path.replace, []

    def copy_first(path, target):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_first)
        other.ladder.save_pretrained(folder, overwrite=True)
    assert len(moments) > 5
    assert all(same_rungs(load_ladder(moment), original) for moment in moments)
    other.ladder.save_pretrained(moments[-1], overwrite=True)
    assert same_rungs(load_ladder(moments[-1]), other)
