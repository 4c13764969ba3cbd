import json
import runpy
import sys
from pathlib import Path

import pytest

from hf_ladder import load_ladder
from hf_ladder.cli import main
from tests.support.tasks import write_task

pytestmark = pytest.mark.slow


@pytest.fixture
def example(request, workspace, monkeypatch, capsys):
    def run(command):
        monkeypatch.setattr(sys, "argv", command.split())
        runpy.run_path(str(request.config.rootpath / "examples" / sys.argv[0]))
        return capsys.readouterr().out

    assert main("prune base --output pruned --sparsities 0.3 0.6 --num-samples 4".split()) == 0
    return run


def test_quickstart(example):
    assert "70%: <s>" in example("quickstart.py base family")
    assert load_ladder("family").ladder.sparsities == (0.3, 0.5, 0.7)


def test_sizes(example):
    shown = example("sizes.py base family 5KB")
    assert f"{load_ladder('family').ladder.size():,} bytes: <s>" in shown


def test_own_data(example):
    assert "roughly" in example("own_data.py base text.txt family")
    assert load_ladder("family").ladder.report["runs"][0]["calibration"]["source"] == "text.txt"


def test_distill(example):
    assert "Distilled for 3 updates" in example("distill.py pruned text.txt family 3")
    assert load_ladder("family").ladder.report["distillations"]


def test_fine_tune(example):
    example("fine_tune.py pruned text.txt family 4")
    ladder = load_ladder("family").ladder
    assert ladder.sparsities == (0.6,)
    assert ladder.report["fine_tuned"]


def test_score(example):
    assert "Take sparsity" in example(f"score.py pruned text.txt {write_task(Path('tasks'))}")
    assert "choice (acc)" in Path("pruned/README.md").read_text()


def test_publish(example, hub):
    assert "/me/family/commit/" in example("publish.py pruned me/family")
    assert hub.repos["me/family"]["private"]


def test_paper(example):
    small = "--sparsities 0.1 0.2 --calibration text.txt --num-samples 2 --seq-len 16 --corpora text.txt --tasks"
    example(f"paper.py out --models base --methods ladder owl {small}")
    for method in ("ladder", "owl"):
        before, after = (json.loads(Path(f"out/base/{method}/{when}.json").read_text()) for when in ("before", "after"))
        assert [row["sparsity"] for row in after["losses"]] == [0, 0.1, 0.2]
        assert before != after
    assert not example(f"paper.py out --models base --methods ladder owl {small}")
