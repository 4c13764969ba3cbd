"""What becomes of a family's files after it has been loaded does not reach the model."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from hf_ladder import LadderError, LadderPruner, LadderPruningConfig, load_ladder
from tests.support.tiny import make_ids, make_model, prune, same_bits, same_rungs, snapshot

SETTINGS = {"allocation": "uniform", "backend": "sparsegpt"}


def saved(folder, seed):
    model = prune(make_model(seed=seed).cpu(), **SETTINGS)
    model.ladder.save_pretrained(folder)
    return model


def copy_over(source, folder):
    """As `cp` does: the files stay the same ones, and get other contents."""
    shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


def as_format_1(folder):
    manifest = json.loads((folder / "ladder.json").read_text())
    del manifest["checksums"], manifest["original"], manifest["quantized"]
    (folder / "ladder.json").write_text(json.dumps(manifest | {"format_version": 1}))


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("runtime", ["dense", "sparse"])
def test_a_copy_over_a_loaded_family_changes_no_weight(runtime, has_checksums, tmp_path):
    saved(tmp_path / "family", 0)
    saved(tmp_path / "other", 1)
    if not has_checksums:
        as_format_1(tmp_path / "family")
    model = load_ladder(tmp_path / "family", 0.3, runtime=runtime)
    before = snapshot(model)
    copy_over(tmp_path / "other", tmp_path / "family")
    assert same_bits(snapshot(model), before)
    with pytest.raises(LadderError, match="written over after it was loaded"):
        model.ladder.select(0.6)
    assert same_bits(snapshot(model), before)


def test_the_same_contents_may_be_copied_over_it_and_its_files_deleted(tmp_path):
    original = saved(tmp_path / "family", 0)
    shutil.copytree(tmp_path / "family", tmp_path / "twin")
    model = load_ladder(tmp_path / "family")
    copy_over(tmp_path / "twin", tmp_path / "family")
    shutil.rmtree(tmp_path / "family")
    assert same_rungs(model, original)


def test_no_file_that_is_to_be_deleted_is_mapped(tmp_path):
    """Windows would refuse to delete it."""
    config = LadderPruningConfig(sparsities=[0.3, 0.6], **SETTINGS)
    mapped = []

    def look(progress=None):
        mapped.extend(each.path for each in psutil.Process().memory_maps() if str(tmp_path) in each.path)

    pruner = LadderPruner(config, offload=tmp_path / "offload", callbacks=[look])
    pruner.prune(make_model(), make_ids()).ladder.save_pretrained(tmp_path / "family")
    model = load_ladder(tmp_path / "family")
    model.ladder.select(0.3)
    look()
    assert not mapped


def test_a_save_is_whole_even_if_the_old_files_cannot_be_moved(tmp_path, monkeypatch):
    saved(tmp_path, 0)
    rename = Path.rename

    def as_on_windows(path, target):
        if path.name == "weights-1":
            raise PermissionError(13, "The process cannot access the file")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", as_on_windows)
    newer = prune(make_model(seed=1).cpu(), **SETTINGS)
    newer.ladder.save_pretrained(tmp_path, overwrite=True)
    assert same_rungs(load_ladder(tmp_path), newer)
