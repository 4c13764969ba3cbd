import json
import math
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl

from hf_ladder import LadderCallback, LadderError, LadderPruningConfig, load_ladder
from hf_ladder.attachment import attached
from tests.support.distilling import own_text
from tests.support.tiny import (
    DEVICE,
    QUICK,
    block_matrices,
    make_ids,
    make_model,
    make_texts,
    prune,
    same_bits,
    same_rungs,
    snapshot,
)

DATA = [{"input_ids": ids, "labels": ids} for ids in make_ids(16)]
SETTINGS = {"max_steps": 6, "learning_rate": 1e-2, "weight_decay": 0.1, "save_steps": 1, "disable_tqdm": True}
SETTINGS |= {"use_cpu": DEVICE == "cpu", "dataloader_pin_memory": False, "per_device_train_batch_size": 4}


def train(model, folder, callback, resume=None, **settings):
    arguments = transformers.TrainingArguments(str(folder), **SETTINGS | settings)
    transformers.Trainer(model, arguments, train_dataset=DATA, callbacks=[callback]).train(resume and str(resume))
    return model


def non_zeros(model):
    return {name: (matrix != 0).cpu() for name, matrix in block_matrices(model).items()}


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_zeros_stay_in_the_model_and_its_checkpoints(tmp_path):
    model = prune()
    masks, before = model.ladder.masks(), snapshot(model)
    train(model, tmp_path, LadderCallback())
    assert same_bits(non_zeros(model), masks)
    assert same_bits(non_zeros(stock(tmp_path / "checkpoint-3")), masks)
    assert not any(torch.equal(before[name], model.get_parameter(name)) for name in masks)
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_trained_values_are_adopted_and_stale_ones_never_come_back(tmp_path):
    model = train(prune(), tmp_path / "run", LadderCallback())
    trained = snapshot(model)
    for action in (lambda: model.ladder.select(0.3), lambda: model.ladder.save_pretrained(tmp_path / "family")):
        with pytest.raises(LadderError, match="adopt_weights"):
            action()
    model.ladder.adopt_weights()
    model.ladder.save_pretrained(tmp_path / "family")
    loaded = load_ladder(tmp_path / "family")
    assert loaded.ladder.sparsities == (0.6,)
    assert same_bits(snapshot(loaded), trained)
    assert "fine-tuned" in (tmp_path / "family/README.md").read_text()


@pytest.mark.slow
def test_climbing_and_resuming(tmp_path):
    schedule = {0: 0.3, 3: 0.6}
    whole = train(prune(), tmp_path, LadderCallback(schedule))
    for step, rung in ((2, 0.3), (3, 0.6), (6, 0.6)):
        assert same_bits(non_zeros(stock(tmp_path / f"checkpoint-{step}")), whole.ladder.masks(rung))
    for step in (2, 3, 4):
        resumed = train(prune(), tmp_path / "again", LadderCallback(schedule), tmp_path / f"checkpoint-{step}")
        assert same_bits(snapshot(resumed), snapshot(whole))
        assert resumed.ladder.sparsity == 0.6


def test_a_climb_brings_the_new_rungs_own_values(tmp_path):
    model = train(prune(), tmp_path, LadderCallback({0: 0.3, 2: 0.6}), learning_rate=0, save_strategy="no")
    assert attached(model).changed_tensor() is None
    assert model.ladder.sparsity == 0.6


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, True])
def test_pruning_as_training_goes(mixed, tmp_path):
    def callback():
        return LadderCallback([2, 4], LadderPruningConfig(sparsities=(0.3, 0.6)), make_ids())

    whole = train(make_model(), tmp_path, callback(), bf16=mixed)
    kept = [
        torch.cat([m.flatten() for m in non_zeros(stock(tmp_path / f"checkpoint-{s}")).values()]) for s in (1, 3, 6)
    ]
    assert [int((~mask).sum()) for mask in kept] == [math.floor(len(kept[0]) * share) for share in (0, 0.3, 0.6)]
    assert not (kept[2] & ~kept[1]).any()
    resumed = train(make_model(), tmp_path / "again", callback(), tmp_path / "checkpoint-3", bf16=mixed)
    assert same_bits(snapshot(resumed), snapshot(whole))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [False, True])
def test_trl_and_merging_an_adapter(adapter, tokenizer, tmp_path):
    model = prune()
    masks, before = model.ladder.masks(), snapshot(model)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(tmp_path), **SETTINGS, save_strategy="no", bf16=False, max_length=16),
        train_dataset=datasets.Dataset.from_dict({"text": make_texts()}),
        processing_class=tokenizer,
        callbacks=[LadderCallback()],
        peft_config=peft.LoraConfig(target_modules=["up_proj"]) if adapter else None,
    )
    trainer.train()
    merged = trainer.model.merge_and_unload() if adapter else model
    assert same_bits(non_zeros(merged), masks) != adapter
    merged.ladder.adopt_weights()
    name = "model.layers.0.mlp.up_proj.weight"
    assert same_bits(non_zeros(merged), masks)
    assert not torch.equal(merged.get_parameter(name), before[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "schedule", "message"),
    [
        (make_model, None, "no family"),
        (prune, {2: 0.5}, "not a rung"),
        (prune, {0: 0.6, 2: 0.3}, "only climb"),
        (prune, {2: 0.3}, "entry for step 0"),
        (prune, {0: 0.3, 99: 0.6}, "training ends at 6"),
        (prune, [1, 2], "schedule must be"),
    ],
)
def test_mistakes(build, schedule, message, tmp_path):
    with pytest.raises(LadderError, match=message):
        train(build(), tmp_path, LadderCallback(schedule))


@pytest.mark.slow
def test_resuming_on_another_rung_is_refused(tmp_path):
    train(prune(), tmp_path, LadderCallback({0: 0.3}))
    with pytest.raises(LadderError, match="does not have the zeros of rung"):
        train(prune(), tmp_path / "again", LadderCallback(), tmp_path / "checkpoint-2")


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_change_of_dtype_and_back_is_not_training(dtype, tmp_path):
    model = prune(**QUICK)
    model.to(dtype).float().ladder.select(0.3)
    model.ladder.save_pretrained(tmp_path)
    assert not load_ladder(tmp_path).ladder.report["fine_tuned"]


def test_the_callbacks_hooks_do_not_outlive_ctrl_c(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            assert not model.get_parameter(name).grad[~mask].any()
            raise KeyboardInterrupt

    model, sequences = prune(**QUICK), own_text(make_model(), 8)
    name, mask = next(iter(model.ladder.masks().items()))
    settings = transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu", disable_tqdm=True)
    data = [{"input_ids": ids, "labels": ids} for ids in sequences]
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[LadderCallback(), Interrupt()])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    model.zero_grad()
    model(sequences.to(DEVICE), labels=sequences.to(DEVICE)).loss.backward()
    assert model.get_parameter(name).grad[~mask].any()
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_training_one_tokens_embedding_drops_the_scores(tmp_path):
    model = prune(make_model(vocab_size=8192), **QUICK)
    model.get_input_embeddings().weight.data[4001] += 1
    model.ladder.save_pretrained(tmp_path)
    assert load_ladder(tmp_path).ladder.report["fine_tuned"]
