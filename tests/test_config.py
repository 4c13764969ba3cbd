import dataclasses
import pickle

import pytest
import torch

from hf_ladder import LadderDistillationArguments, LadderError, LadderPruningConfig
from hf_ladder.sparsity import masked_count


def test_sparsities_are_read_as_written():
    assert LadderPruningConfig(sparsities=[0.7, "50%", "0.7"]).sparsities == (0.5, 0.7)
    assert LadderPruningConfig(sparsities=0.5).sparsities == (0.5,)
    assert LadderPruningConfig(sparsities=torch.tensor([0.7, 0.9])).sparsities == (0.7, 0.9)
    assert masked_count(0.29, 100) == 29


def test_the_papers_settings():
    config = LadderPruningConfig.paper(step_fraction=0.1)
    assert (config.search, config.backend, config.criterion) == ("exact", "sparsegpt", "perplexity")
    assert (config.calibration, config.num_samples, config.seq_len) == ("c4", 128, 2048)
    assert config.sparsities == tuple(tenths / 10 for tenths in range(1, 10))
    assert (config.step_fraction, LadderPruningConfig.paper().step_fraction) == (0.1, 0.2)


def test_saving_and_loading(tmp_path):
    config = LadderPruningConfig.quick(target_modules=["up_proj"], exclude_modules=r".*\.0\..*", seed=3)
    config.save_pretrained(tmp_path)
    assert LadderPruningConfig.from_pretrained(tmp_path) == config
    assert LadderPruningConfig.from_pretrained(tmp_path / "ladder_config.json", seed=4).seed == 4


@pytest.mark.parametrize("make", [LadderPruningConfig, LadderPruningConfig.quick, LadderPruningConfig.paper])
def test_replace_gives_what_the_same_settings_would(make):
    sized, sparse = make(sizes=["3bpw"]), make(sparsities=["2:4"])
    for config in (make(), sized, sparse, pickle.loads(pickle.dumps(sparse))):
        assert dataclasses.replace(config, sizes=["4bpw"]) == make(sizes=["4bpw"])
        assert dataclasses.replace(config, sizes=sized.sizes) == sized
        assert dataclasses.replace(config, sparsities=sparse.sparsities) == sparse
        for field in dataclasses.fields(config):
            assert dataclasses.replace(config, **{field.name: getattr(config, field.name)}) == config
    assert dataclasses.replace(sized, sizes=None).sparsities == LadderPruningConfig().sparsities
    with pytest.raises(LadderError, match="not both"):
        dataclasses.replace(make(), sizes=["3bpw"], sparsities=[0.5])


def test_replace_drops_the_direction_of_the_old_criterion():
    def accuracy(model):
        return 1.0

    accuracy.greater_is_better = True
    config = LadderPruningConfig(search="exact", criterion=accuracy)
    assert dataclasses.replace(config, seed=1).greater_is_better
    assert dataclasses.replace(config, criterion="kl") == LadderPruningConfig(search="exact")


@pytest.mark.parametrize("before", [None, True, False])
def test_replace_keeps_or_changes_a_distillations_checkpointing(before, tmp_path):
    def state(args):
        return args.to_dict(), args.leaves_checkpointing_open

    def make(value, **others):
        return LadderDistillationArguments(str(tmp_path), activation_checkpointing=value, **others)

    copy = dataclasses.replace(make(before), seed=1)
    assert state(copy) == state(make(before, seed=1))
    for after in (True, False):
        assert state(dataclasses.replace(make(before), activation_checkpointing=after)) == state(make(after))


def test_a_saved_callable_must_be_given_again(tmp_path):
    LadderPruningConfig(search="exact", criterion=len).save_pretrained(tmp_path)
    with pytest.raises(LadderError, match="pass criterion="):
        LadderPruningConfig.from_pretrained(tmp_path)
    assert LadderPruningConfig.from_pretrained(tmp_path, criterion=len).criterion is len


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparsities": [1.0]}, r"\[0, 1\)"),
        ({"sparsities": [-0.1]}, r"\[0, 1\)"),
        ({"sparsities": [50]}, "write 0.5"),
        ({"sparsities": [float("nan")]}, "not a sparsity"),
        ({"sparsities": []}, "1 to 100"),
        ({"sparsity": 0.5}, "Did you mean 'sparsities'"),
        ({"backend": "gptq"}, "one of fisher"),
        ({"criterion": len}, "search='exact'"),
        ({"greater_is_better": True}, "callable"),
        ({"seeded_rows": 4, "criterion": "perplexity"}, "criterion='kl'"),
        ({"remixed_rows": 0}, "seeded_rows"),
        ({"step_fraction": 0}, r"\(0, 1\]"),
        ({"num_samples": 2.5}, "whole number"),
        ({"seq_len": 1}, "at least 2"),
        ({"target_modules": "("}, "regular expression"),
        ({"read_as": {"reply": "answr"}}, "one of prompt"),
        ({"read_as": ["reply"]}, "NAME=PART"),
        ({"calibration": ["text"]}, "calibration_data"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(LadderError, match=message):
        LadderPruningConfig(**settings)


def test_settings_from_a_newer_version_say_to_upgrade(tmp_path):
    (tmp_path / "ladder_config.json").write_text('{"new_idea": 1}')
    with pytest.raises(LadderError, match=r"'new_idea'.*upgrade"):
        LadderPruningConfig.from_pretrained(tmp_path)
