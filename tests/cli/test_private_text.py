"""The user's text must not end up in a family's folder, however a run ends."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError

from hf_ladder import LadderPruner, LadderPruningConfig, load_ladder
from hf_ladder.data.given import GivenSequences
from hf_ladder.data.sealed import key_of, read_sealed
from hf_ladder.data.sequences import Sequences
from hf_ladder.ladder import Ladder
from tests.support.sequences import write_other_rows
from tests.support.tiny import QUICK, make_model, run, same_rungs

pytestmark = pytest.mark.usefixtures("workspace")

SECRET = [41, 17, 52, 9, 33]
WORDS = " ".join(f"w{token}" for token in SECRET)
PRUNE = "prune base --output out --sparsities 0.5 --allocation uniform --num-samples 4 --seq-len 16 --data"


@pytest.fixture(autouse=True)
def private_data(workspace):
    Path("private.txt").write_text(f"{WORDS}\n" * 100)
    prompts = ({"messages": [{"role": "user", "content": f"{WORDS} w{number}"}]} for number in range(4, 20))
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))


def files_with_the_secret(folder):
    forms = WORDS.encode(), torch.tensor(SECRET).numpy().tobytes()
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return [file for file in files if any(form in file.read_bytes() for form in forms)]


def run_until_saving(command, monkeypatch, saves):
    """As if it were killed just before, or just after, the family is saved."""

    def save_and_stop(*args, **options):
        if saves:
            save(*args, **options)
        raise KeyboardInterrupt

    save = Ladder.save_pretrained
    with monkeypatch.context() as patch:
        patch.setattr(Ladder, "save_pretrained", save_and_stop)
        assert run(command) == 130


@pytest.mark.parametrize(
    "command",
    [f"{PRUNE} private.txt", "quantize family --output out --num-samples 4 --seq-len 16 --data private.txt"],
)
def test_a_kill_after_saving_leaves_no_text_and_the_next_run_tidies_up(command, monkeypatch, request, capsys):
    if command.startswith("quantize"):
        request.getfixturevalue("saved_family")
    run_until_saving(command, monkeypatch, saves=True)
    assert any(Path("out").glob(".*/checkpoint.json"))
    assert not files_with_the_secret("out")
    assert run(command) == 1
    assert "already holds a family" in capsys.readouterr().err
    assert not list(Path("out").glob(".*/"))
    assert load_ladder("out").ladder.sparsities


def test_an_old_family_gets_no_text_from_a_run_that_was_to_replace_it(saved_family, monkeypatch, caplog):
    shutil.copytree(saved_family, "out")
    os.utime("out/ladder.json", (0, 0))
    run_until_saving(f"{PRUNE} private.txt --overwrite", monkeypatch, saves=False)
    assert not files_with_the_secret("out")
    assert run(f"{PRUNE} private.txt --overwrite") == 0
    assert "Resuming" in caplog.text
    assert load_ladder("out").ladder.sparsities == (0.5,)


def test_a_distillations_checkpoints_hide_the_prompts_and_still_give_back_their_answers(saved_family, monkeypatch):
    command = "distill family --data prompts.jsonl --seq-len 16 --num-samples 8 --max-steps 4 --save-steps 2"
    command += " --keep-best false --output"
    assert run(f"{command} out") == 0
    assert not files_with_the_secret("out")
    write_other_rows(monkeypatch)
    assert run(f"{command} resumed --resume-from-checkpoint out/checkpoint-2") == 0
    assert same_rungs(load_ladder("resumed"), load_ladder("out"))


def test_a_checkpoint_folder_in_python_holds_no_text_nor_what_opens_its_rows():
    rows = torch.tensor(SECRET * 3).repeat(4, 1)
    LadderPruner(LadderPruningConfig(sparsities=0.5, **QUICK), checkpoint_dir="work").prune(make_model(), rows)
    assert not files_with_the_secret("work")
    (sealed,) = Path("work").rglob("*.sealed")
    given = GivenSequences(Sequences.plain(rows), origin={})
    assert torch.equal(read_sealed(sealed, key_of(given))["main: given"].ids, rows)
    digest = json.loads(Path("work/checkpoint.json").read_text())["identity"]["calibration_set"]
    for key in (b"", digest.encode(), bytes.fromhex(digest)):
        with pytest.raises(SafetensorError):
            read_sealed(sealed, key)
