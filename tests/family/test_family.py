"""`model.ladder`, and the family on disk."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hf_ladder import Ladder, LadderError, LadderPruningConfig, apply_ladder, load_ladder
from hf_ladder.attachment import Attachment, attached
from hf_ladder.family import shards as files
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.utils.bits import pack, unpack
from hf_ladder.utils.tensor_store import Store
from tests.support.tiny import block_matrices, make_model, make_texts, prune, same_bits, snapshot


@pytest.fixture(scope="module")
def original():
    return prune()


@pytest.fixture
def folder(original, tmp_path):
    original.ladder.save_pretrained(tmp_path / "family")
    return tmp_path / "family"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def zero_some(path):
    content = path.read_bytes()
    path.write_bytes(content[:-600] + bytes(500) + content[-100:])


def edit_manifest(folder, **changes):
    path = folder / "ladder.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("size", [0, 1, 8, 13, 1000])
def test_bits(size):
    mask = torch.rand(size, generator=torch.Generator().manual_seed(size)) < 0.5
    assert int.from_bytes(bytes(pack(mask).tolist()), "little") == sum(bit << i for i, bit in enumerate(mask.tolist()))
    assert torch.equal(unpack(pack(mask), (size,)), mask)


@pytest.mark.parametrize("version", [1, 2])
def test_a_family_of_a_released_format_opens_whole(version):
    """The stored family must never be made again: it stands for those that users have saved."""
    stored = Path(__file__).parent / f"format-{version}"
    expected = load_file(stored / "expected.safetensors")
    for sparsity in (0.3, 0.6):
        for kind in ("shared", "own"):
            weights = block_matrices(load_ladder(stored / kind, sparsity))
            assert weights
            assert all(torch.equal(w, expected[f"{kind} {sparsity} {n}"]) for n, w in weights.items())


def test_sizes_on_disk(tmp_path):
    model = make_model(dtype=torch.bfloat16, hidden_size=256, intermediate_size=1024, num_hidden_layers=1)
    dense_bytes = sum(weight.nbytes for weight in block_matrices(model).values())
    prune(model, sparsities=[tenths / 10 for tenths in range(1, 10)], backend="magnitude", allocation="uniform")
    model.ladder.save_pretrained(tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("rung-*")) < 1.3 * dense_bytes
    assert sum(path.stat().st_size for path in tmp_path.rglob("rung-0.9-*")) < 0.2 * dense_bytes


def test_shards(original, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SHARD_BYTES", 1000)
    original.ladder.save_pretrained(tmp_path)
    assert len(list(tmp_path.rglob("rung-0.6-values-*"))) > 3
    assert same_bits(snapshot(load_ladder(tmp_path)), snapshot(original))


def test_a_rung_can_override_another_tensor(original, tmp_path):
    model, cpu = make_model(), torch.device("cpu")
    builder = FamilyBuilder(attached(original).family.shapes, {0.3: 0.3, 0.6: 0.6}, lambda: Store(cpu, cpu))
    for sparsity in (0.3, 0.6):
        builder.add(sparsity, "model.norm.weight", torch.full((16,), sparsity), None)
        for name, mask in original.ladder.masks(sparsity).items():
            builder.add(sparsity, name, model.get_parameter(name).data.cpu(), mask)
    ladder = Ladder(Attachment(model, builder.build(cpu), 0.6, original.ladder.report, None))
    ladder.select(0.6, discard_changes=True)
    ladder.save_pretrained(tmp_path)
    loaded = prune(load_ladder(tmp_path), sparsities=(0.7,))
    for sparsity, value in ((0.3, 0.3), (0.7, 0.6)):
        loaded.ladder.select(sparsity)
        assert (loaded.model.norm.weight == value).all()


def test_an_unknown_rung_lists_the_rungs(original, folder):
    for ask in (original.ladder.select, original.ladder.masks, lambda sparsity: load_ladder(folder, sparsity)):
        with pytest.raises(LadderError, match=r"\[0.3, 0.6\]"):
            ask(0.5)


def test_masks_apply_to_other_weights(original):
    other = make_model(seed=1)
    original.ladder.apply_masks(other, 0.3)
    for name, mask in original.ladder.masks(0.3).items():
        assert torch.equal(other.get_parameter(name).cpu(), make_model(seed=1).get_parameter(name).cpu() * mask)
    with pytest.raises(LadderError, match="shape"):
        original.ladder.apply_masks(make_model(intermediate_size=32))


def test_trained_weights_are_not_lost_in_silence(folder, tmp_path):
    model = load_ladder(folder, 0.3)
    rung = snapshot(model)
    model.model.layers[1].mlp.up_proj.weight.data *= 1.01
    for action in (lambda: model.ladder.select(0.6), lambda: model.ladder.save_pretrained(tmp_path / "new")):
        with pytest.raises(LadderError, match=r"up_proj\.weight was changed"):
            action()
    model.ladder.select(0.3, discard_changes=True)
    assert same_bits(snapshot(model), rung)


def test_from_pretrained_keywords(folder):
    model = load_ladder(folder, 0.3, dtype=torch.bfloat16, attn_implementation="eager", use_cache=False)
    model.ladder.select(0.6)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert same_bits(snapshot(model), snapshot(load_ladder(folder).bfloat16()))


def test_stock_transformers_refuses_a_family(folder):
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_no_path_or_text_is_saved(tokenizer, tmp_path):
    private = tmp_path / "private-folder"
    make_model().save_pretrained(private / "base")
    tokenizer.save_pretrained(private / "base")
    (private / "notes.txt").write_text("\n".join(make_texts()))
    model = transformers.AutoModelForCausalLM.from_pretrained(private / "base")
    apply_ladder(model, LadderPruningConfig(sparsities=0.2, calibration=private / "notes.txt"))
    model.ladder.save_pretrained(tmp_path / "family")
    for path, content in contents(tmp_path / "family").items():
        assert path.suffix in (".json", ".safetensors", ".jinja", ".md") or not content
        assert b"private-folder" not in content
        assert make_texts()[0].encode() not in content
    assert load_ladder(tmp_path / "family").ladder.tokenizer.chat_template == tokenizer.chat_template


def test_only_a_family_is_replaced_and_only_when_asked(original, folder, tmp_path):
    other, loaded = prune(make_model("gpt2")), load_ladder(folder, 0.3)
    with pytest.raises(LadderError, match="already holds a family"):
        other.ladder.save_pretrained(folder)
    with pytest.raises(LadderError, match="neither an empty folder nor a family"):
        other.ladder.save_pretrained(tmp_path, overwrite=True)
    (folder / "notes.md").write_text("mine")
    other.ladder.save_pretrained(folder, overwrite=True)
    assert same_bits(snapshot(load_ladder(folder)), snapshot(other))
    assert (folder / "notes.md").read_text() == "mine"
    assert len(list(folder.glob("weights-*"))) == 1
    loaded.ladder.select(0.6)
    assert same_bits(snapshot(loaded), snapshot(original))


@pytest.mark.slow
@pytest.mark.parametrize("failing_move", range(6))
def test_a_failed_save_leaves_the_old_family(folder, failing_move, monkeypatch):
    before, other, replace, moves = contents(folder), prune(make_model("gpt2"), sparsities=0.1), Path.replace, []

    def fail_once(path, target):
        moves.append(path)
        if len(moves) > failing_move:
            raise OSError("No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", fail_once)
    for destination in (folder, folder.with_name("new")):
        moves.clear()
        with pytest.raises(OSError, match="No space"):
            other.ladder.save_pretrained(destination, overwrite=True)
    assert contents(folder) == before
    assert not folder.with_name("new").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_manifest(folder, format_version=4), "format version 4.*upgrade"),
        (lambda folder: edit_manifest(folder, format_version="2"), "damaged"),
        (lambda folder: edit_manifest(folder, new_idea=1), "'new_idea'.*upgrade"),
        (lambda folder: zero_some(next(folder.rglob("rung-0.3-values*"))), "checksum"),
        (lambda folder: zero_some(next(folder.rglob("base*"))), "checksum"),
        (lambda folder: edit_manifest(folder, base=["../x.safetensors"]), "outside the family"),
        (lambda folder: edit_manifest(folder, base=[]), "lacks"),
        (lambda folder: edit_manifest(folder, shared_values=True), "do not fit"),
        (lambda folder: edit_manifest(folder, shapes={"lm_head.weight": [10**9, 10**9]}), "does not fit"),
        (lambda folder: (folder / "ladder.json").write_text("{"), "damaged"),
        (lambda folder: next(folder.rglob("rung-0.3-values*")).write_bytes(b"cut"), "damaged"),
        (lambda folder: next(folder.rglob("base*")).unlink(), "has no weights-1/base"),
    ],
)
def test_a_damaged_family_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(LadderError, match=message):
        load_ladder(folder, 0.3)


def test_a_repo_is_read_lazily_and_at_one_commit(original, folder, tmp_path):
    """The Hub client's own cache, filled by hand, stands in for the Hub."""
    repo, first, second = tmp_path / "cache/models--me--family", "a" * 40, "b" * 40
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text(first)
    shutil.copytree(folder, repo / "snapshots" / first, ignore=shutil.ignore_patterns("rung-0.3-*"))
    model = load_ladder("me/family", 0.6, cache_dir=tmp_path / "cache", local_files_only=True)
    with pytest.raises(LadderError, match=r"rung-0\.3"):
        model.ladder.select(0.3)
    assert same_bits(snapshot(model), snapshot(original))

    shutil.copytree(folder, repo / "snapshots" / first, dirs_exist_ok=True)
    prune(make_model(seed=1)).ladder.save_pretrained(repo / "snapshots" / second)
    (repo / "refs/main").write_text(second)
    model.ladder.select(0.3)
    assert same_bits(snapshot(model), snapshot(load_ladder(folder, 0.3)))
