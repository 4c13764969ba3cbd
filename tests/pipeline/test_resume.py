import json
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from hf_ladder import LadderError, LadderPruner, LadderPruningConfig, load_ladder
from hf_ladder.cli import main
from hf_ladder.pipeline import checkpoint
from tests.support.sequences import write_other_rows
from tests.support.tiny import QUICK, make_ids, make_model, same_bits, same_rungs, snapshot


def run(folder, model=None, rows=None, stop_after=None, **settings):
    """Returns the model, and the number of events that the run took."""
    events = []

    def count(progress):
        events.append(progress)
        if len(events) == stop_after:
            raise KeyboardInterrupt

    config = LadderPruningConfig(**{"sparsities": (0.3, 0.6)} | settings)
    pruner = LadderPruner(config, callbacks=[count], checkpoint_dir=folder)
    return pruner.prune(model or make_model(), make_ids() if rows is None else rows), len(events)


def assert_same_family(first, second):
    for model in (first, second):
        model.ladder.report["runs"][-1]["seconds"] = None
    assert json.dumps(first.ladder.report) == json.dumps(second.ladder.report)
    for sparsity in first.ladder.sparsities:
        first.ladder.select(sparsity)
        second.ladder.select(sparsity)
        assert same_bits(snapshot(first), snapshot(second))
        assert same_bits(first.ladder.masks(), second.ladder.masks())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.float32, {"search": "exact", "step_fraction": 0.5}),
        (torch.float16, {"allocation": "lsa"}),
    ],
)
def test_a_run_broken_at_any_step_ends_as_an_unbroken_one(dtype, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", True)
    expected, events = run(None, make_model("gpt2", dtype), **settings)
    for stop_after in range(2, events + 1, 1 + events // 12):
        model = make_model("gpt2", dtype)
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path / str(stop_after), model, stop_after=stop_after, **settings)
        resumed, events_left = run(tmp_path / str(stop_after), model, **settings)
        assert_same_family(resumed, expected)
        assert events_left <= events - stop_after + 3
        assert len(list((tmp_path / str(stop_after)).glob("state-*"))) == 1


def test_another_run_is_refused(tmp_path):
    run(tmp_path)
    others = {"seed": {"seed": 1}, "model": {"model": make_model(seed=1)}, "calibration_set": {"rows": make_ids(5)}}
    for name, other in others.items():
        with pytest.raises(LadderError, match=f"different {name}"):
            run(tmp_path, **other)
    with pytest.raises(LadderError, match="nor a checkpoint"):
        run(tmp_path / "rung-0.3")


def test_a_full_disk_does_not_end_the_run(tmp_path, monkeypatch, caplog):
    def full(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoint, "write_shards", full)
    assert_same_family(run(tmp_path)[0], run(None)[0])
    assert "No space left" in caplog.text


def test_a_disk_with_no_room_for_even_an_empty_file_does_not_end_the_run(tmp_path, monkeypatch, caplog):
    def full(**options):
        raise OSError(28, "No space left on device")

    def fill_the_disk(progress):
        monkeypatch.setattr("hf_ladder.utils.atomic.tempfile", SimpleNamespace(TemporaryFile=full))

    pruner = LadderPruner(
        LadderPruningConfig(sparsities=0.5, **QUICK), callbacks=[fill_the_disk], checkpoint_dir=tmp_path
    )
    assert pruner.prune(make_model(), make_ids()).ladder.sparsity == 0.5
    assert "the run goes on" in caplog.text


@pytest.mark.slow
def test_the_same_command_goes_on_after_kill_9(tmp_path, request, caplog, monkeypatch):
    monkeypatch.undo()  # the other process does not have conftest's shortcuts
    make_model().save_pretrained(tmp_path / "base")
    command = ["prune", str(tmp_path / "base"), "--sparsities", "0.3", "0.6", "--num-samples", "4", "--device", "cpu"]
    command.append("--output")
    killed_in_second_rung = (
        "import os, sys, torch, hf_ladder.cli, hf_ladder.pipeline.reporter\n"
        "torch.set_num_threads(1)\n"
        "hf_ladder.pipeline.reporter.Reporter.notify = lambda *args: args[2] > 0.4 and os.kill(os.getpid(), 9)\n"
        "hf_ladder.cli.main(sys.argv[1:])"
    )
    arguments = [sys.executable, "-c", killed_in_second_rung, *command, str(tmp_path / "broken")]
    assert subprocess.run(arguments, cwd=request.config.rootpath).returncode == -signal.SIGKILL
    assert main([*command, str(tmp_path / "broken")]) == main([*command, str(tmp_path / "whole")]) == 0
    assert caplog.text.count("Resuming") == 1
    assert not list((tmp_path / "broken").glob(".*/"))
    assert_same_family(load_ladder(tmp_path / "broken"), load_ladder(tmp_path / "whole"))


def test_the_same_weights_in_another_model_are_refused(tmp_path):
    run(tmp_path)
    with pytest.raises(LadderError, match="different model"):
        run(tmp_path, make_model(hidden_act="relu"))


def test_batches_may_shrink_and_leftovers_are_swept(tmp_path):
    run(tmp_path)
    (tmp_path / "state-9").mkdir()
    assert run(tmp_path, batch_size=1)[1] == 1
    assert not (tmp_path / "state-9").exists()


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["rung-0.3/*", "state-*/weights-*", "state-*/sequences*", "checkpoint.json"])
def test_a_damaged_checkpoint_is_refused(pattern, tmp_path):
    run(tmp_path)
    path = next(tmp_path.glob(pattern))
    path.write_bytes(path.read_bytes()[:-20] + bytes(20))
    with pytest.raises(LadderError, match="damaged"):
        run(tmp_path)


def test_two_runs_do_not_share_a_checkpoint(tmp_path):
    errors = []

    def intrude():
        try:
            LadderPruner(checkpoint_dir=tmp_path).prune(make_model(), make_ids())
        except LadderError as error:
            errors.append(str(error))

    def start_another(progress):
        if not errors:
            (thread := threading.Thread(target=intrude)).start()
            thread.join()

    LadderPruner(LadderPruningConfig(**QUICK), callbacks=[start_another], checkpoint_dir=tmp_path).prune(make_model())
    assert "Another run is using" in errors[0]


def test_pruning_resumes_with_its_own_rows(tmp_path, monkeypatch):
    def stop(progress):
        if progress.event == "rung":
            raise KeyboardInterrupt

    config = LadderPruningConfig(sparsities=[0.3, 0.6], num_samples=4)
    expected = LadderPruner(config).prune(make_model())
    with pytest.raises(KeyboardInterrupt):
        LadderPruner(config, callbacks=[stop], checkpoint_dir=tmp_path).prune(make_model())
    write_other_rows(monkeypatch)
    assert same_rungs(LadderPruner(config, checkpoint_dir=tmp_path).prune(make_model()), expected)


def test_slow_checkpoints_are_spaced_out(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "QUICK_SECONDS", 1e-9)
    run(tmp_path, sparsities=(0.2, 0.3, 0.4, 0.5), allocation="uniform")
    index = json.loads((tmp_path / "checkpoint.json").read_text())
    assert (index["serial"], len(index["rung_files"])) == (2, 4)  # the first rung's and the last's


def out_of_memory(*args, **options):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_running_out_of_memory_halves_the_batch(has_checkpoints, tmp_path):
    def fail_once_after_a_rung(*_):
        if "rung" in events and "failed" not in events:
            events.append("failed")
            out_of_memory()

    def prune_in_batches_of(rows, fails=True):
        config = LadderPruningConfig(sparsities=(0.3, 0.6), allocation="uniform", backend="wanda", batch_size=rows)
        folder, model = tmp_path / str(rows) if has_checkpoints else None, make_model()
        if fails:
            model.model.layers[0].mlp.register_forward_hook(fail_once_after_a_rung)
        pruner = LadderPruner(config, callbacks=[lambda progress: events.append(progress.event)], checkpoint_dir=folder)
        return pruner.prune(model, make_ids())

    events = []
    model = prune_in_batches_of(4)
    assert model.ladder.report["runs"][0]["settings"]["batch_size"] == 2
    assert events.count("rung") == (2 if has_checkpoints else 3)
    assert same_rungs(model, prune_in_batches_of(2, fails=False))
    events = []
    with pytest.raises(torch.OutOfMemoryError):
        prune_in_batches_of(1)


@pytest.mark.parametrize(
    ("place", "retries"),
    [
        ("hf_ladder.curvature.damage.token_dots", 2),
        ("hf_ladder.losses.objective.draw", 2),
        ("torch.linalg.eigh", 0),
        ("hf_ladder.family.builder.picked", 0),
        ("hf_ladder.family.builder.FamilyBuilder.build", 0),
    ],
)
def test_a_run_tries_again_only_where_a_smaller_batch_could_help(place, retries, monkeypatch, caplog):
    monkeypatch.setattr(place, out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        run(None, sparsities=0.1, batch_size=4, seeded_rows=0)
    assert caplog.text.count("tries again") == retries
