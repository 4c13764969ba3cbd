"""Run by test_processes.py under torchrun. Each check fails by raising; those that pass are printed."""

import contextlib
import copy
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from torch import distributed

from hf_ladder import LadderCallback, LadderDistiller, LadderError, LadderPruner, LadderPruningConfig, load_ladder
from hf_ladder.data.self_written import author
from hf_ladder.pruning.backends.sparsegpt import SparseGpt
from hf_ladder.utils.distributed import Ranks
from tests.support.distilling import (
    PLAIN,
    FirstGradient,
    arguments,
    assert_gradients_match,
    expected_gradient,
    own_text,
    sharp_model,
)
from tests.support.quantizing import wide_model
from tests.support.tiny import divergence, make_ids, make_model, prune, rung_snapshots, same_bits, same_rungs

FOLDER, RANKS = Path(sys.argv[1]), Ranks.launched(on_cpu=True)


def alone(model, rows, **settings):
    return LadderPruner(LadderPruningConfig(**{"sparsities": (0.3, 0.6)} | settings), distributed=False).prune(
        model, rows
    )


def assert_agreed(model):
    ours, theirs = RANKS.gather(rung_snapshots(model))
    assert all(same_bits(ours[rung], theirs[rung]) for rung in ours)


def pruning_gives_one_family_that_is_as_good():
    for architecture, rows, settings in [
        ("llama", make_ids(7), {}),
        ("mixtral", make_ids(7), {}),
        ("gpt2", make_ids(1), {}),
        ("llama", make_ids(7), {"allocation": "owl", "backend": "wanda"}),
    ]:
        shared, single = (
            prune(make_model(architecture), rows, **settings),
            alone(make_model(architecture), rows, **settings),
        )
        assert_agreed(shared)
        assert shared.ladder.report["runs"][0]["processes"] == 2
        assert single.ladder.report["runs"][0]["processes"] == 1
        assert divergence(make_model(architecture), shared, rows) < 1.4 * divergence(
            make_model(architecture), single, rows
        )


def without_repair_the_masks_are_those_of_one_process():
    for settings in ({"repair_passes": 0, "precision": "full"}, {"allocation": "uniform", "backend": "sparsegpt"}):
        assert same_bits(prune(**settings).ladder.masks(), alone(make_model(), make_ids(), **settings).ladder.masks())


def quantizing_gives_one_family_that_is_as_good():
    settings = {"sparsities": (), "sizes": "2.6bpw", "seeded_rows": 0}
    shared, single = prune(wide_model(), **settings), alone(wide_model(), make_ids(), **settings)
    assert_agreed(shared)
    assert divergence(wide_model(), shared, make_ids()) < 1.4 * divergence(wide_model(), single, make_ids())


def exact_search_shares_its_solves():
    solves, original = [], SparseGpt.prune
    SparseGpt.prune = lambda *args: solves.append(1) or original(*args)
    settings = {"search": "exact", "backend": "sparsegpt", "sparsities": (0.1, 0.2), "step_fraction": 0.5}
    single = alone(make_model(), make_ids(), **settings)
    all_of_them = len(solves)
    assert same_rungs(prune(**settings), single)
    assert len(solves) - all_of_them < 0.7 * all_of_them


def pruning_resumes_and_one_process_writes():
    def stop(progress):
        if progress.event == "rung":
            raise KeyboardInterrupt

    config = LadderPruningConfig(sparsities=(0.3, 0.6), num_samples=5, seq_len=12)
    with contextlib.suppress(KeyboardInterrupt):
        LadderPruner(config, callbacks=[stop], checkpoint_dir=FOLDER / "work").prune(make_model())
    seen = []
    resumed = LadderPruner(config, callbacks=[seen.append], checkpoint_dir=FOLDER / "work").prune(make_model())
    assert seen[0].sparsity > 0.29
    assert same_rungs(resumed, LadderPruner(config).prune(make_model()))
    resumed.ladder.save_pretrained(FOLDER / "family")
    assert same_rungs(load_ladder(FOLDER / "family"), resumed)
    assert len(list(FOLDER.glob("family/weights-*"))) == 1


def different_inputs_are_refused():
    for build in (lambda: prune(rows=make_ids(seed=RANKS.index)), lambda: prune(make_model(seed=RANKS.index))):
        try:
            build()
        except LadderError as error:
            assert "differ in their" in str(error)
        else:
            raise AssertionError("no error")


def shard(trainer, **options):
    """accelerate turns FSDP on only for accelerators. Past that switch, it and Trainer run their usual code."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False, **options
    )
    state = AcceleratorState()
    state.distributed_type, state.fsdp_plugin, trainer.is_fsdp_enabled = DistributedType.FSDP, plugin, True
    return trainer


def the_gradient_is_the_papers():
    for architecture, is_sharded, everything in [
        ("llama", False, True),
        ("mixtral", False, False),
        ("llama", True, False),
        ("qwen3", True, True),
        ("granite", True, False),
    ]:
        teacher, rows, spy = make_model(architecture), make_ids(8), FirstGradient()
        model = prune(make_model(architecture), allocation="uniform", backend="wanda")
        masks = [model.ladder.masks(rung) for rung in (0.3, 0.6)]
        settings = {
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "max_steps": 1,
            "temperature": 2,
        }
        settings |= {
            "start": "dense",
            "activation_checkpointing": architecture != "qwen3",
            "train_embeddings": everything,
        }
        distiller = LadderDistiller(model, teacher, arguments(FOLDER, **PLAIN | settings), rows, callbacks=[spy])
        (shard(distiller, activation_checkpointing=architecture == "qwen3") if is_sharded else distiller).train()
        assert distiller.args.world_size == 2
        assert_gradients_match(spy.gradients, expected_gradient(teacher, teacher, masks, rows, 2), masks[0])


def fsdp_gives_the_family_that_ddp_gives_and_resumes():
    teacher = sharp_model()
    rows = own_text(teacher, 72)
    for backend in ("sparsegpt", "magnitude"):
        start, folder = prune(sharp_model(), allocation="uniform", backend=backend), FOLDER / backend
        results = [copy.deepcopy(start) for _ in range(3)]
        LadderDistiller(results[0], teacher, arguments(folder), rows).train()
        shard(
            LadderDistiller(results[1], teacher, arguments(folder, save_strategy="steps", save_steps=9), rows)
        ).train()
        distributed.barrier()
        shard(LadderDistiller(results[2], teacher, arguments(folder), rows)).train(str(folder / "checkpoint-9"))
        assert not same_rungs(results[0], start)
        assert same_rungs(results[1], results[2])
        torch.testing.assert_close(rung_snapshots(results[0]), rung_snapshots(results[1]), rtol=0, atol=1e-4)
        for result in results:
            assert_agreed(result)


def a_checkpoint_is_whole_only_with_the_part_of_every_process():
    def save_but_for_one(content, path):
        if RANKS.index == 1 and "checkpoint-2" in path:
            raise OSError("No space left on device")
        save(content, path)

    save, folder = torch.save, FOLDER / "partly written"
    settings = arguments(folder, save_strategy="steps", save_steps=1, max_steps=2, save_total_limit=1)
    with mock.patch("torch.save", save_but_for_one):
        LadderDistiller(prune(allocation="uniform", backend="magnitude"), make_model(), settings, make_ids(16)).train()
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-1"]


def the_callback_climbs_under_fsdp():
    model = prune(allocation="uniform")
    settings = transformers.TrainingArguments(
        str(FOLDER), max_steps=4, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    data = [{"input_ids": row, "labels": row} for row in make_ids(16)]
    shard(
        transformers.Trainer(model, settings, train_dataset=data, callbacks=[LadderCallback({0: 0.3, 2: 0.6})])
    ).train()
    for name, mask in model.ladder.masks(0.6).items():
        assert torch.equal(model.get_parameter(name).full_tensor() != 0, mask)


CHECKS = [
    pruning_gives_one_family_that_is_as_good,
    without_repair_the_masks_are_those_of_one_process,
    quantizing_gives_one_family_that_is_as_good,
    exact_search_shares_its_solves,
    pruning_resumes_and_one_process_writes,
    different_inputs_are_refused,
    a_checkpoint_is_whole_only_with_the_part_of_every_process,
    the_gradient_is_the_papers,
    fsdp_gives_the_family_that_ddp_gives_and_resumes,
    the_callback_climbs_under_fsdp,
]

if __name__ == "__main__":
    assert distributed.get_world_size() == 2
    transformers.logging.disable_progress_bar()
    author._HELD_OUT_LENGTHS = (24, *author._HELD_OUT_LENGTHS)  # as in conftest.py
    for check in CHECKS:
        check()
        print(f"passed {check.__name__} in {RANKS.index}", flush=True)
    distributed.destroy_process_group()
