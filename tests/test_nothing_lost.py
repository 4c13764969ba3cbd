"""No work is lost, nothing leaks, and a score is of what it claims to be."""

import copy
import io
import json
import multiprocessing
import os
import sys
import threading
from pathlib import Path

import datasets
import numpy
import peft
import pytest
import torch
import transformers

from hf_ladder import (
    LadderCallback,
    LadderDistillationArguments,
    LadderDistiller,
    LadderError,
    LadderPruner,
    LadderPruningConfig,
    apply_ladder,
    evaluate_ladder,
    load_ladder,
)
from hf_ladder.cli import main
from hf_ladder.data.generated import writer
from hf_ladder.evaluation import quality as evaluating
from hf_ladder.publishing import save as saving
from tests.support.distilling import arguments, distil, own_text, sharp_model
from tests.support.tiny import DEVICE, block_matrices, log_loss, make_model, make_rows, make_texts, prune, same_rungs

QUICK = {"allocation": "uniform", "backend": "magnitude"}
EVAL = "eval family --seq-len 16 --no-dense --save --data"


def run(command):
    return main(command.split())


@pytest.fixture
def family(workspace):
    assert run("prune base --output family --sparsities 0.3 0.6 --allocation uniform --num-samples 4") == 0
    Path("other").mkdir()
    Path("other/text.txt").write_text("\n".join(make_texts(seed=1)))
    return Path("family")


def scores(family):
    return load_ladder(family).ladder.report["evaluation"]["losses"]


def meanwhile(monkeypatch, action):
    """Has `action` happen once, after an eval has scored and before it saves."""
    evaluate = evaluating.evaluate_ladder

    def interleaved(*args, **kwargs):
        monkeypatch.setattr(evaluating, "evaluate_ladder", evaluate)
        results = evaluate(*args, **kwargs)
        action()
        return results

    monkeypatch.setattr(evaluating, "evaluate_ladder", interleaved)


def test_two_evals_both_keep_their_scores_even_of_namesake_files(family, monkeypatch):
    meanwhile(monkeypatch, lambda: run(f"{EVAL} other/text.txt"))
    assert run(f"{EVAL} text.txt") == 0
    assert len({row["loss"] for row in scores(family)}) == 4
    assert (family / "README.md").read_text().count("text.txt &#91;") == 2


def test_scores_are_not_stored_for_weights_that_came_meanwhile(family, monkeypatch, capsys):
    other = prune(make_model(seed=1), sparsities=0.2, **QUICK)
    meanwhile(monkeypatch, lambda: other.ladder.save_pretrained(family, overwrite=True))
    assert run(f"{EVAL} text.txt") == 1
    assert "replaced meanwhile" in capsys.readouterr().err
    assert not scores(family)
    assert same_rungs(load_ladder(family), other)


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


def test_two_runs_do_not_share_a_checkpoint(tmp_path):
    errors = []

    def intrude():
        try:
            LadderPruner(checkpoint_dir=tmp_path).prune(make_model(), make_rows())
        except LadderError as error:
            errors.append(str(error))

    def start_another(progress):
        if not errors:
            (thread := threading.Thread(target=intrude)).start()
            thread.join()

    LadderPruner(LadderPruningConfig(**QUICK), callbacks=[start_another], checkpoint_dir=tmp_path).prune(make_model())
    assert "Another run is using" in errors[0]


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
        assert log_loss(load(folder), make_rows()) == log_loss(model, make_rows())
        assert not list(folder.glob(".*/"))


def test_under_a_launcher_only_the_very_same_family_is_not_saved_again(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(saving.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(saving.distributed, "get_rank", lambda: 1)
    model = LadderPruner(LadderPruningConfig(**QUICK), distributed=False).prune(make_model(), make_rows())
    model.ladder.adopt_weights()
    for _ in range(2):
        model.ladder.save_pretrained(tmp_path)
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    model.ladder.adopt_weights()
    with pytest.raises(LadderError, match="already holds"):
        model.ladder.save_pretrained(tmp_path)
    model.ladder.save_pretrained(tmp_path, overwrite=True)
    assert same_rungs(load_ladder(tmp_path), model)


def test_a_full_disk_gives_a_rescue_or_one_line(family, monkeypatch, capsys):
    save = transformers.PreTrainedTokenizerFast.save_pretrained

    def full_in_the_workspace(tokenizer, folder):
        if Path(folder).resolve().is_relative_to(Path.cwd()):
            raise Exception("No space left on device (os error 28)")  # as the tokenizers library does
        return save(tokenizer, folder)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", full_in_the_workspace)
    assert run("prune base --output second --sparsities 0.3 0.6 --allocation uniform --num-samples 4") == 1
    rescue = capsys.readouterr().err.partition("was saved to ")[2].split()[0]
    assert same_rungs(load_ladder(rescue), load_ladder(family))
    Path("plain").mkdir()
    monkeypatch.setattr(
        "hf_ladder.publishing.export.save_torch_state_dict", lambda *a, **k: full_in_the_workspace(0, ".")
    )
    assert run("export family --sparsity 0.3 --output plain") == 1
    assert "No space left" in capsys.readouterr().err


def test_a_checkpoint_that_cannot_be_written_does_not_end_a_distillation(tmp_path, monkeypatch, caplog):
    def full(*args):
        raise RuntimeError("unexpected pos 704 vs 598")  # as torch.save does

    monkeypatch.setattr(torch, "save", full)
    model = prune(**QUICK)
    distil(model, make_model(), make_rows(16), tmp_path, save_strategy="steps", save_steps=4, max_steps=4)
    assert model.ladder.report["distillations"][0]["updates"] == 4
    assert "the run goes on" in caplog.text
    assert not list(tmp_path.glob("checkpoint-*"))


def test_another_trainers_checkpoints_are_left_alone(family, capsys):
    Path("out/checkpoint-1").mkdir(parents=True)
    Path("out/checkpoint-1/trainer_state.json").write_text("{}")
    command = "distill family --output out --max-steps 3 --num-samples 8 --save-steps 1"
    assert run(command) == 1
    assert "not from a distillation" in capsys.readouterr().err
    assert run(f"{command} --save-strategy no") == 0
    assert Path("out/checkpoint-1/trainer_state.json").read_text() == "{}"


def test_results_replace_only_earlier_results(family):
    before = Path("text.txt").read_text()
    assert run(f"{EVAL} text.txt --output text.txt") == 1
    assert Path("text.txt").read_text() == before
    assert [run(f"{EVAL} text.txt --output scores.json") for _ in range(2)] == [0, 0]


def test_notes_in_a_card_are_kept(family):
    card = family / "README.md"
    card.write_text(card.read_text().replace("tags:\n", "language: en\ntags:\n- mine\n") + "\nMy notes.\n")
    assert run(f"{EVAL} text.txt") == 0
    assert card.read_text().endswith("\nMy notes.\n")
    assert all(kept in card.read_text() for kept in ("text.txt", "language: en", "- mine"))
    card.write_text(edited := card.read_text().replace("## Limits", "Mine, in the middle.\n\n## Limits"))
    assert run(f"{EVAL} other/text.txt") == 0
    assert card.read_text() == edited
    assert "text.txt &#91;" in (family / "README.generated.md").read_text()


def test_a_card_of_format_1_is_backed_up_since_an_edit_cannot_be_told(family):
    old = "<!-- Written by hf-ladder. Delete this line to keep your own changes. -->\nMy notes."
    (family / "README.md").write_text(old)
    assert run(f"{EVAL} text.txt") == 0
    assert (family / "README.previous.md").read_text() == old


def test_a_push_leaves_a_hand_written_card(hub):
    hub.create("me/family", files={"README.md": b"# Mine"})
    prune(**QUICK).ladder.push_to_hub("me/family")
    assert hub.files("me/family")["README.md"] == b"# Mine"
    assert b"## Rungs" in hub.files("me/family")["README.generated.md"]


@pytest.mark.parametrize("base", ["open", "private", "gated", "merged", "fine-tuned", "local"])
def test_a_new_repo_is_private_unless_all_in_it_is_public_already(base, hub, workspace):
    hub.create("lab/base", base == "private", {path.name: path.read_bytes() for path in Path("base").iterdir()})
    hub.repos["lab/base"]["gated"] = base == "gated" and "manual"
    model = transformers.AutoModelForCausalLM.from_pretrained("base" if base == "local" else "lab/base")
    if base == "merged":
        model.model.layers[0].self_attn.q_proj.weight.data *= 1.5
    prune(model, **QUICK)
    if base == "fine-tuned":
        model.ladder.adopt_weights()
    model.ladder.push_to_hub("me/family")
    assert hub.repos["me/family"]["private"] == (base != "open")
    model.ladder.push_to_hub("me/secret", private=True)
    assert run("push me/secret me/copy") == 0
    assert hub.repos["me/copy"]["private"]
    hub.create("me/open")
    if base in ("private", "gated"):
        with pytest.raises(LadderError, match="private or gated"):
            model.ladder.push_to_hub("me/open")
    model.ladder.push_to_hub("me/open", private=False)


def test_a_push_leaves_no_plain_branch_with_old_weights(hub):
    prune(**QUICK).ladder.push_to_hub("me/family", plain_rungs=[0.3, 0.6])
    files = hub.files("me/family", "sparsity-0.3")
    hub.commit("me/family", "sparsity-0.3", files | {"README.md": files["README.md"] + b"Mine.", "q4.gguf": b"mine"})
    hub.commit("me/family", "sparsity-0.6", hub.files("me/family", "sparsity-0.6") | {"README.md": b"All mine."})
    newer = prune(make_model(seed=1), sparsities=[0.3], **QUICK)
    newer.ladder.push_to_hub("me/family")
    plain = transformers.AutoModelForCausalLM.from_pretrained("me/family", revision="sparsity-0.3").to(DEVICE)
    assert log_loss(plain, make_rows()) == log_loss(newer, make_rows())
    assert "model.safetensors" not in hub.files("me/family", "sparsity-0.6")
    assert hub.files("me/family", "sparsity-0.6")["README.md"] == b"All mine."
    assert hub.files("me/family", "sparsity-0.3")["README.md"].endswith(b"Mine.")
    assert "q4.gguf" in hub.files("me/family", "sparsity-0.3")


def test_an_adapter_on_unpruned_modules_does_not_replace_a_good_family(tmp_path):
    model = prune(target_modules=["up_proj"], **QUICK)
    model.ladder.save_pretrained(tmp_path)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(LadderError, match="merge it first"):
        model.ladder.save_pretrained(tmp_path, overwrite=True)
    adapted.merge_and_unload().ladder.save_pretrained(tmp_path, overwrite=True)
    assert same_rungs(load_ladder(tmp_path), model)


def test_an_adapter_of_a_pruned_model_does_not_name_the_dense_one(workspace):
    model = prune(transformers.AutoModelForCausalLM.from_pretrained("base"), **QUICK)
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained("adapter")
    assert not json.loads(Path("adapter/adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_a_change_of_dtype_and_back_is_not_training(narrow, tmp_path):
    model = prune(**QUICK)
    model.to(narrow).float().ladder.select(0.3)
    model.ladder.save_pretrained(tmp_path)
    assert not load_ladder(tmp_path).ladder.report["fine_tuned"]


def test_a_folder_does_not_change_what_a_corpus_name_means(tokenizer, tmp_path, monkeypatch, caplog):
    def load_dataset(name, subset, streaming, data_files=None):
        if name != "Salesforce/wikitext":
            raise ConnectionError("unreachable")
        return {"train": [{"text": "w5 " * 99}], "test": [{"text": "w6 " * 7}]}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    Path("wikitext2").mkdir()
    Path("wikitext2/own.txt").write_text("w7 " * 14)
    for data, tokens in (("wikitext2", 7), ("./wikitext2", 14), (None, 7)):
        (row,) = evaluate_ladder(make_model(), data, seq_len=8, tokenizer=tokenizer).losses
        assert row["tokens"] == tokens
    assert "ptb is left out" in caplog.text
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_list(rows) for name, rows in load_dataset("Salesforce/wikitext", 0, 0).items()}
    )
    assert evaluate_ladder(make_model(), splits, seq_len=8, tokenizer=tokenizer).losses[0]["tokens"] == 7


def test_every_window_has_the_start_token(tokenizer):
    model, words = make_model(), make_rows(3, 7).clamp(min=4)
    rows = torch.nn.functional.pad(words, (1, 0), value=tokenizer.bos_token_id)
    (row,) = evaluate_ladder(model, [tokenizer.decode(words.flatten())], seq_len=8, tokenizer=tokenizer).losses
    assert row["loss"] == pytest.approx(log_loss(model, rows), rel=1e-5)


def test_documents_without_spaces_are_not_taken_for_hub_ids(tokenizer):
    assert evaluate_ladder(make_model(), ["今天天气很好", "我们去公园"], seq_len=3, tokenizer=tokenizer).losses


def test_an_unrelated_model_is_not_shown_as_the_dense_one():
    family, plain = prune(**QUICK), make_model()
    plain.load_state_dict(family.state_dict())
    for model in (family, plain):
        with pytest.raises(LadderError, match="not the model that this one was pruned from"):
            evaluate_ladder(model, make_rows(), dense_model=make_model(seed=1))
        assert evaluate_ladder(model, make_rows(), dense_model=make_model()).losses[-1]["kl"] > 0
    with pytest.raises(LadderError, match="is not dense"):
        evaluate_ladder(plain, make_rows(), dense_model=plain)


def test_sparsities_from_arange_name_their_rungs_everywhere(tmp_path):
    rungs = numpy.arange(0.1, 0.4, 0.1)
    model = prune(sparsities=rungs, **QUICK)
    assert model.ladder.sparsities == (0.1, 0.2, 0.3, 0.4)
    distil(model, make_model(), make_rows(16), tmp_path, sparsities=rungs[2:], max_steps=2)
    assert len(evaluate_ladder(model, make_rows(), sparsities=rungs[2:], dense_model=False).losses) == 2


def test_sparsegpt_leaves_no_extra_zeros_where_inputs_are_dead():
    model = make_model()
    model.model.layers[0].post_attention_layernorm.weight.data.zero_()
    matrices = block_matrices(prune(model, sparsities=0.5, allocation="uniform", backend="sparsegpt")).values()
    assert 2 * sum(int((matrix == 0).sum()) for matrix in matrices) == sum(matrix.numel() for matrix in matrices)


def test_going_on_from_a_family_finds_its_dense_model(family):
    config, dense = LadderPruningConfig(sparsities=[0.8]), transformers.AutoModelForCausalLM.from_pretrained("base")
    found, named, alone = (
        apply_ladder(load_ladder(family), config, make_rows(), dense_model=each) for each in (None, dense, False)
    )
    assert same_rungs(found, named)
    assert [each.ladder.report["rungs"][-1]["kl_from"] for each in (found, alone)] == ["dense", "input"]


@pytest.mark.parametrize("command", ["inspect family", "bench family --new-tokens 2 --repeats 1", "distill --help-all"])
def test_commands_print_in_a_windows_code_page(command, family, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := io.TextIOWrapper(io.BytesIO(), "cp437"))
    try:
        status = run(command)
    except SystemExit as stop:
        status = stop.code
    screen.flush()
    assert status == 0
    assert screen.buffer.getvalue()


def write_other_rows(monkeypatch):
    """As another kind of GPU would."""
    uniforms = writer.keyed_uniforms
    monkeypatch.setattr(writer, "keyed_uniforms", lambda *key, **shape: uniforms("other", *key, **shape))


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


def test_distillation_resumes_with_its_own_rows(tmp_path, monkeypatch):
    dense = sharp_model()
    whole = prune(copy.deepcopy(dense), sparsities=0.6, **QUICK)
    resumed, settings = copy.deepcopy(whole), {"save_strategy": "steps", "save_steps": 6, "num_samples": 24}
    distil(whole, dense, None, tmp_path, **settings)
    write_other_rows(monkeypatch)
    LadderDistiller(resumed, dense, arguments(tmp_path, **settings)).train(str(tmp_path / "checkpoint-6"))
    assert same_rungs(resumed, whole)


def test_a_macs_gpu_is_passed_over(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert LadderDistillationArguments(str(tmp_path)).use_cpu
    assert "will use the CPU" in caplog.text


def test_the_callbacks_hooks_do_not_outlive_ctrl_c(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            assert not model.get_parameter(name).grad[~mask].any()
            raise KeyboardInterrupt

    model, rows = prune(**QUICK), own_text(make_model(), 8)
    name, mask = next(iter(model.ladder.masks().items()))
    settings = transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", disable_tqdm=True)
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[LadderCallback(), Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    model.zero_grad()
    model(rows.to(DEVICE), labels=rows.to(DEVICE)).loss.backward()
    assert model.get_parameter(name).grad[~mask].any()
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_a_model_that_its_config_does_not_describe_does_not_replace_a_good_family(tmp_path):
    model = prune(**QUICK)
    model.ladder.save_pretrained(tmp_path)
    model.lm_head = torch.nn.Linear(16, 80, bias=False)
    with pytest.raises(LadderError, match="would not load again"):
        model.ladder.save_pretrained(tmp_path, overwrite=True)


def test_another_distillations_checkpoints_are_left_alone(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    distil(prune(**QUICK), make_model(), make_rows(16), tmp_path, **settings)
    with pytest.raises(LadderError, match="from a run with a different"):
        distil(prune(sparsities=0.5, **QUICK), make_model(), make_rows(16), tmp_path, **settings)


def test_training_one_tokens_embedding_drops_the_scores(tmp_path):
    model = prune(make_model(vocab_size=8192), **QUICK)
    model.get_input_embeddings().weight.data[4001] += 1
    model.ladder.save_pretrained(tmp_path)
    assert load_ladder(tmp_path).ladder.report["fine_tuned"]
