"""The same thing has the same flag in every command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from hf_ladder import load_ladder
from tests.support.tiny import run, same_bits, snapshot

pytestmark = pytest.mark.usefixtures("saved_family")

SHARED = "--device cpu --dtype float32 --overwrite --quiet"
COMMANDS = {
    "prune": f"prune family --sparsities 0.7 --output out --data text.txt --dense-model base {SHARED}",
    "distill": f"distill family --output out --data text.txt --dense-model base --max-steps 2 --seq-len 12 {SHARED}",
    "eval": f"eval family --output out --data text.txt --dense-model base {SHARED}",
    "bench": f"bench family --output out --new-tokens 2 --repeats 1 {SHARED}",
    "export": "export family --sparsity 0.3 --output out --dtype float32 --overwrite --quiet",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_dry_run_writes_nothing_and_a_quiet_run_shows_only_its_result(name, capfd):
    capfd.readouterr()
    assert run(f"{COMMANDS[name]} --dry-run") == 0
    assert re.search("Would|roughly", capfd.readouterr().out)
    assert not Path("out").exists()
    for _ in range(2):
        assert run(COMMANDS[name]) == 0
    shown = capfd.readouterr()
    assert not shown.err
    assert "{" not in shown.out
    if name in ("prune", "distill"):
        assert load_ladder("out").dtype == torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prune base --output family", "already holds a family"),
        ("prune base --offload CPU", "write ./CPU"),
        ("distill base", "Prune it first"),
        ("distill family --output out --data missing.txt", "does not exist"),
        ("distill family --output out --sparsities 0.5", "not a rung"),
        ("eval family --data text.txt --seq-len 64", "exceed the model's context"),
        ("bench family --sparsities 0.5", "not a rung"),
        ("export family --sparsity 0.5 --output out", "not a rung"),
        ("push family me/family --plain-rungs 0.5", "not a rung"),
    ],
)
def test_a_dry_run_finds_mistakes(command, message, capsys):
    assert run(f"{command} --dry-run") == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["prune base", "distill family --dense-model base"])
def test_only_a_dry_run_needs_no_output(command, capsys):
    before = set(Path().iterdir())
    assert run(f"{command} --dry-run") == 0
    assert run(command) == 1
    assert "--output DIR" in capsys.readouterr().err
    assert set(Path().iterdir()) == before


def test_a_dry_push_makes_no_repo(hub, capsys):
    assert run("push family me/family --plain-rungs 0.3 --dry-run") == 0
    assert "sparsity-0.3" in capsys.readouterr().out
    assert not hub.repos


def test_overwrite_replaces_an_export_but_not_a_users_files_nor_any_other_checkpoint():
    assert run("export family --sparsity 0.3 --output plain") == 0
    Path("plain/adapter_model.safetensors").write_text("mine")
    Path("plain/model-00002-of-00002.safetensors").write_text("a stale shard")
    assert run("export family --sparsity 0.6 --output plain") == 1
    assert run("export family --sparsity 0.6 --output plain --overwrite") == 0
    assert {path.name for path in Path("plain").glob("*.safetensors")} == {
        "adapter_model.safetensors",
        "model.safetensors",
    }
    exported = transformers.AutoModelForCausalLM.from_pretrained("plain")
    assert same_bits(snapshot(exported), snapshot(load_ladder("family", 0.6)))
    for taken in ("base", "family"):
        assert run(f"export family --sparsity 0.6 --output {taken} --overwrite") == 1


def test_overwrite_never_lets_results_replace_the_data_or_the_family():
    for taken in ("text.txt", "family/config.json"):
        assert run(f"eval family --data text.txt --output {taken} --overwrite") == 1
    assert run("eval family --data text.txt --output other/text.txt --overwrite") == 0
    assert "losses" in json.loads(Path("other/text.txt").read_text())


@pytest.mark.slow
def test_the_older_names_of_flags_and_one_name_for_the_dense_model(capsys):
    assert run("prune base --output a --calibration text.txt --sparsities 0.5 --allocation uniform") == 0
    assert run("distill a --output-dir b --teacher base --data text.txt --seq-len 12 --max-steps 2") == 0
    assert run("eval b --data text.txt --save") == 0
    capsys.readouterr()
    assert run("inspect b") == 0
    shown = capsys.readouterr().out
    assert len(re.findall(r"^dense ", shown, re.MULTILINE)) == 3
    assert "teacher" not in shown


@pytest.mark.slow
def test_other_libraries_keep_off_the_screen(request):
    Path("base/generation_config.json").write_text('{"do_sample": false, "temperature": 0.6}')  # which is warned of
    command = [sys.executable, "-m", "hf_ladder", "eval", "base", "--data", "text.txt", "--device", "cpu"]
    environment = {name: value for name, value in os.environ.items() if "VERBOSITY" not in name and "BARS" not in name}
    environment["PYTHONPATH"] = str(request.config.rootpath)
    tidy, verbose = (
        subprocess.run([*command, *flags], env=environment, capture_output=True, text=True, check=True).stderr
        for flags in ([], ["--verbose"])
    )
    assert not tidy
    assert "Loading weights" in verbose
