"""Saving loses no work: not to another writer, a kill or a full disk, and not a user's own notes."""

import multiprocessing
import os
import threading
from pathlib import Path

import pytest
import torch
import transformers

from hf_ladder import (
    LadderError,
    LadderPruner,
    LadderPruningConfig,
    load_ladder,
)
from hf_ladder.evaluation.evaluator import Evaluator
from hf_ladder.publishing import save as saving
from tests.support.tiny import (
    QUICK,
    log_loss,
    make_ids,
    make_model,
    prune,
    run,
    same_rungs,
)

EVAL = "eval family --seq-len 16 --no-dense --save --data"


def scores(saved_family):
    return load_ladder(saved_family).ladder.report["evaluation"]["losses"]


def meanwhile(monkeypatch, action):
    """Has `action` happen once, after an eval has scored and before it saves."""
    score = Evaluator.run

    def interleaved(*args):
        monkeypatch.setattr(Evaluator, "run", score)
        results = score(*args)
        action()
        return results

    monkeypatch.setattr(Evaluator, "run", interleaved)


def test_two_evals_both_keep_their_scores_even_of_namesake_files(saved_family, monkeypatch):
    meanwhile(monkeypatch, lambda: run(f"{EVAL} other/text.txt"))
    assert run(f"{EVAL} text.txt") == 0
    assert len({row["loss"] for row in scores(saved_family)}) == 4
    assert (saved_family / "README.md").read_text().count("text.txt &#91;") == 2


def test_scores_are_not_stored_for_weights_that_came_meanwhile(saved_family, monkeypatch, capsys):
    other = prune(make_model(seed=1), sparsities=0.2, **QUICK)
    meanwhile(monkeypatch, lambda: other.ladder.save_pretrained(saved_family, overwrite=True))
    assert run(f"{EVAL} text.txt") == 1
    assert "replaced meanwhile" in capsys.readouterr().err
    assert not scores(saved_family)
    assert same_rungs(load_ladder(saved_family), other)


def test_overlapping_saves_leave_one_whole_family(tmp_path, monkeypatch):
    first, second = (prune(make_model(seed=seed), sparsities=0.2 + seed / 10, **QUICK) for seed in range(2))
    other = threading.Thread(target=second.ladder.save_pretrained, args=[tmp_path], kwargs={"overwrite": True})
    write = saving.write_rungs

    def let_the_other_in(*args):
        monkeypatch.setattr(saving, "write_rungs", write)
        other.start()
        other.join(1)
        assert other.is_alive()
        return write(*args)

    monkeypatch.setattr(saving, "write_rungs", let_the_other_in)
    first.ladder.save_pretrained(tmp_path)
    other.join()
    assert same_rungs(load_ladder(tmp_path), second)
    assert len(list(tmp_path.glob("weights-*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("action", ["save_pretrained", "export"])
def test_the_same_save_works_after_a_kill_at_any_move(action, tmp_path):
    model = prune(make_model().cpu(), **QUICK)

    def killed(folder, moves):
        replace, made = Path.replace, []
        Path.replace = lambda *args: os._exit(9) if len(made) == moves else made.append(replace(*args))
        getattr(model.ladder, action)(folder)

    for moves in range(4):
        folder = tmp_path / str(moves)
        child = multiprocessing.get_context("fork").Process(target=killed, args=[folder, moves])
        child.start()
        child.join()
        assert child.exitcode == 9
        getattr(model.ladder, action)(folder)
        load = load_ladder if action == "save_pretrained" else transformers.AutoModelForCausalLM.from_pretrained
        assert log_loss(load(folder), make_ids()) == log_loss(model, make_ids())
        assert not list(folder.glob(".*/"))


def test_under_a_launcher_only_the_very_same_family_is_not_saved_again(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(saving.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(saving.distributed, "get_rank", lambda: 1)
    model = LadderPruner(LadderPruningConfig(**QUICK), distributed=False).prune(make_model(), make_ids())
    model.ladder.adopt_weights()
    for _ in range(2):
        model.ladder.save_pretrained(tmp_path)
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    model.ladder.adopt_weights()
    with pytest.raises(LadderError, match="already holds"):
        model.ladder.save_pretrained(tmp_path)
    model.ladder.save_pretrained(tmp_path, overwrite=True)
    assert same_rungs(load_ladder(tmp_path), model)


def test_a_full_disk_gives_a_rescue_or_one_line(saved_family, monkeypatch, capsys):
    save = transformers.PreTrainedTokenizerFast.save_pretrained

    def full_in_the_workspace(tokenizer, folder):
        if Path(folder).resolve().is_relative_to(Path.cwd()):
            raise Exception("No space left on device (os error 28)")  # as the tokenizers library does
        return save(tokenizer, folder)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", full_in_the_workspace)
    assert run("prune base --output second --sparsities 0.3 0.6 --allocation uniform --num-samples 4") == 1
    rescue = capsys.readouterr().err.partition("was saved to ")[2].split()[0]
    assert same_rungs(load_ladder(rescue), load_ladder(saved_family))
    Path("plain").mkdir()
    monkeypatch.setattr(
        "hf_ladder.publishing.export.save_torch_state_dict", lambda *a, **k: full_in_the_workspace(0, ".")
    )
    assert run("export family --sparsity 0.3 --output plain") == 1
    assert "No space left" in capsys.readouterr().err


def test_results_replace_only_earlier_results(saved_family):
    before = Path("text.txt").read_text()
    assert run(f"{EVAL} text.txt --output text.txt") == 1
    assert Path("text.txt").read_text() == before
    assert [run(f"{EVAL} text.txt --output scores.json") for _ in range(2)] == [0, 0]


def test_notes_in_a_card_are_kept(saved_family):
    card = saved_family / "README.md"
    card.write_text(card.read_text().replace("tags:\n", "language: en\ntags:\n- mine\n") + "\nMy notes.\n")
    assert run(f"{EVAL} text.txt") == 0
    assert card.read_text().endswith("\nMy notes.\n")
    assert all(kept in card.read_text() for kept in ("text.txt", "language: en", "- mine"))
    card.write_text(edited := card.read_text().replace("## Limits", "Mine, in the middle.\n\n## Limits"))
    assert run(f"{EVAL} other/text.txt") == 0
    assert card.read_text() == edited
    assert "text.txt &#91;" in (saved_family / "README.generated.md").read_text()


def test_a_card_of_format_1_is_kept_since_an_edit_cannot_be_told(saved_family):
    old = "<!-- Written by hf-ladder. Delete this line to keep your own changes. -->\nMy notes."
    (saved_family / "README.md").write_text(old)
    assert run(f"{EVAL} text.txt") == 0
    assert (saved_family / "README.md").read_text() == old
    assert "## Rungs" in (saved_family / "README.generated.md").read_text()


def test_a_model_that_its_config_does_not_describe_does_not_replace_a_good_family(tmp_path):
    model = prune(**QUICK)
    model.ladder.save_pretrained(tmp_path)
    model.lm_head = torch.nn.Linear(16, 80, bias=False)
    with pytest.raises(LadderError, match="would not load again"):
        model.ladder.save_pretrained(tmp_path, overwrite=True)
