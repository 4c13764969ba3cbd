"""Checkpoints of a distillation, and going on from them."""

import copy
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_ladder import LadderDistiller, LadderError
from hf_ladder.distillation.checkpoints import find_checkpoint
from tests.support.distilling import FirstGradient, distil, family, own_text, sharp_model
from tests.support.tiny import QUICK, make_ids, make_model, prune, run, same_rungs

SAVES = {"save_strategy": "steps", "save_steps": 2, "max_steps": 6}


def distilled(start, folder, *callbacks, **settings):
    """A distilled copy of the family, and the updates that were made."""

    class Count(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            updates.append(state.global_step)

    model, updates = copy.deepcopy(start), []
    distil(model, make_model(), make_ids(16), folder, [Count(), *callbacks], **SAVES | settings)
    return model, updates


@pytest.mark.parametrize("room", [0, 1000])
def test_a_checkpoint_that_cannot_be_written_does_not_end_a_distillation(room, tmp_path, monkeypatch, caplog):
    def save_with_little_room(*args):
        limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            save(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    save = torch.save
    monkeypatch.setattr(torch, "save", save_with_little_room)
    assert distilled(prune(**QUICK), tmp_path)[0].ladder.report["distillations"][0]["updates"] == 6
    assert "the run goes on" in caplog.text
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("error", [RuntimeError("CUDA error: an illegal memory access"), torch.OutOfMemoryError()])
def test_another_error_in_a_checkpoint_is_not_taken_for_a_full_disk(error, tmp_path, monkeypatch):
    def fail(*args):
        raise error

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(type(error)):
        distilled(prune(**QUICK), tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A family, the same distilled, and that run's folder, which has the checkpoints 4 and 6."""
    start, folder = prune(sparsities=0.5, **QUICK), tmp_path_factory.mktemp("unbroken")
    return start, distilled(start, folder)[0], folder


def files_in(checkpoint):
    return sorted(path for path in checkpoint.rglob("*") if path.is_file())


def test_a_checkpoint_with_any_file_missing_or_cut_short_is_passed_over(unbroken, tmp_path):
    for number, original in enumerate(files_in(unbroken[2] / "checkpoint-6")):
        for size in (None, 0, original.stat().st_size - 1):
            folder = shutil.copytree(unbroken[2], tmp_path / f"{number}-{size}")
            file = folder / original.relative_to(unbroken[2])
            file.unlink() if size is None else os.truncate(file, size)
            assert find_checkpoint(True, folder) == str(folder / "checkpoint-4"), file
    with pytest.raises(LadderError, match="not a whole one"):
        find_checkpoint(folder / "checkpoint-6", folder)


@pytest.mark.parametrize(
    ("broken", "gone", "cut", "updates"),
    [
        ("checkpoint-4", ["ladder"], None, []),
        ("checkpoint-6", [], "trainer_state.json", [5, 6]),
        ("checkpoint-6", ["ladder", "optimizer.pt"], None, [5, 6]),
        ("checkpoint-6", ["../checkpoint-4"], "trainer_state.json", [1, 2, 3, 4, 5, 6]),
    ],
)
def test_a_run_goes_on_from_its_newest_whole_checkpoint(broken, gone, cut, updates, unbroken, tmp_path):
    start, expected, saved = unbroken
    folder = shutil.copytree(saved, tmp_path / "out")
    for path in (folder / broken / name for name in gone):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if cut:
        os.truncate(folder / broken / cut, 100)
    model, made = distilled(start, folder, resume=True)
    assert made == updates
    assert same_rungs(model, expected)


@pytest.mark.slow
def test_a_whole_checkpoint_is_there_at_every_moment_after_the_first(unbroken, tmp_path, monkeypatch):
    """A copy of the folder is what a kill at that moment would leave. The last update also ends an epoch."""
    start, folder, copies = unbroken[0], tmp_path / "out", []

    def copying_after(function):
        def call(*args, **options):
            result = function(*args, **options)
            if has_one:
                copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return result

        return call

    class Watch(TrainerCallback):
        def on_save(self, *args, **kwargs):
            has_one.append(True)

    has_one, settings = [], {"save_total_limit": 1, "save_strategy": "epoch", "max_steps": 4}
    with monkeypatch.context() as patch:
        for owner, name in ((os, "unlink"), (os, "rename"), (os, "rmdir"), (torch, "save"), (Path, "write_text")):
            patch.setattr(owner, name, copying_after(getattr(owner, name)))
        expected = distilled(start, folder, Watch(), **settings)[0]
    assert len(copies) > 10
    assert {Path(find_checkpoint(True, each)).name for each in copies} == {"checkpoint-2", "checkpoint-4"}
    for each in copies[::4]:
        assert same_rungs(distilled(start, each, resume=True, **settings)[0], expected)


def test_another_trainers_checkpoint_under_a_name_that_was_ours_is_refused(unbroken, tmp_path):
    folder = shutil.copytree(unbroken[2], tmp_path / "out")
    settings = TrainingArguments(folder, max_steps=2, save_steps=2, use_cpu=True, disable_tqdm=True)
    Trainer(make_model().cpu(), settings, None, [{"input_ids": ids, "labels": ids} for ids in make_ids()]).train()
    theirs = files_in(folder / "checkpoint-2")
    with pytest.raises(LadderError, match="checkpoint-2 is not from a distillation"):
        distilled(unbroken[0], folder, resume=True)
    distilled(unbroken[0], folder, save_strategy="no")
    assert files_in(folder / "checkpoint-2") == theirs


def test_only_our_own_old_checkpoints_are_deleted(unbroken, tmp_path):
    (theirs := tmp_path / "checkpoint-best/notes.txt").parent.mkdir()
    theirs.touch()
    os.utime(theirs.parent, (0, 0))
    distilled(unbroken[0], tmp_path)
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-4", "checkpoint-6", "checkpoint-best"}


def test_a_run_that_resumes_has_the_teacher_write_nothing(tmp_path):
    teacher, settings = sharp_model(), {"save_strategy": "steps", "save_steps": 6, "num_samples": 24}
    whole, resumed = family(), family()
    distil(whole, teacher, None, tmp_path, **settings)
    teacher.generate = lambda *args, **kwargs: pytest.fail("The teacher writes again.")
    distil(resumed, teacher, None, tmp_path, resume=str(tmp_path / "checkpoint-6"), **settings)
    assert same_rungs(resumed, whole)
    assert resumed.ladder.report["rungs"] == whole.ladder.report["rungs"]


def test_resuming_from_the_last_update_trains_no_further(tmp_path):
    teacher, settings = sharp_model(), {"save_strategy": "steps", "max_steps": 3, "save_steps": 3, "keep_best": False}
    whole, resumed = family(), family()
    distil(whole, teacher, make_ids(16), tmp_path, **settings)
    distil(resumed, teacher, make_ids(16), tmp_path, resume=True, **settings)
    assert resumed.ladder.report["distillations"][0]["updates"] == 3
    assert same_rungs(resumed, whole)


def test_another_distillations_checkpoints_are_left_alone(unbroken, tmp_path):
    with pytest.raises(LadderError, match="from a run with a different family"):
        distilled(prune(**QUICK), shutil.copytree(unbroken[2], tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "architecture"), [("shared", "llama"), ("per_rung", "mixtral")])
def test_resuming_gives_the_unbroken_result(kind, architecture, tmp_path):
    """Mixtral's checkpoints usually have other names than its parameters."""
    teacher, start = sharp_model(architecture), family(kind, sharp_model(architecture))
    start.generation_config.temperature = 0.6  # which transformers refuses to save
    sequences, saves = own_text(teacher), {"save_strategy": "steps", "save_steps": 1, "save_total_limit": None}
    whole = distil(copy.deepcopy(start), teacher, sequences, tmp_path, **saves).model
    for step in (1, 2, 7, 8, 11):
        model = copy.deepcopy(start)
        distil(model, teacher, sequences, tmp_path / "again", resume=str(tmp_path / f"checkpoint-{step}"))
        assert same_rungs(model, whole)
        assert not same_rungs(model, start)
    with pytest.raises(LadderError, match="different temperature"):
        distil(start, teacher, sequences, tmp_path, resume=True, temperature=3)
    with pytest.raises(LadderError, match="different data"):
        distil(start, teacher, sequences[1:], tmp_path, resume=True)


@pytest.mark.slow
def test_the_output_folder(tmp_path):
    distiller = distil(family(), sharp_model(), make_ids(16), tmp_path, save_strategy="steps", hub_token="hf_secret")
    distiller.save_state()
    distiller.save_metrics("train", {"loss": 1.0})
    distiller.save_model()
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    spy = FirstGradient()
    with pytest.raises(LadderError, match="already holds a family"):
        distil(family(), sharp_model(), make_ids(16), tmp_path, [spy])
    assert spy.gradients is None


@pytest.mark.slow
def test_the_command_resumes_even_over_an_old_family(saved_family, monkeypatch):
    command = "distill family --output family --overwrite --data text.txt --seq-len 12 --max-steps 6 --save-steps 2"
    step, updates = LadderDistiller.training_step, []

    def interrupted(self, *args):
        updates.append(self.state.global_step)
        if len(updates) == 6:
            raise KeyboardInterrupt
        return step(self, *args)

    monkeypatch.setattr(LadderDistiller, "training_step", interrupted)
    assert (run(command), run(command)) == (130, 0)
    assert updates == [0, 1, 2, 3, 4, 5, 4, 5]
