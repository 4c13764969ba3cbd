"""Distil pythia-70m's nine default rungs: the default recipe, and the paper's for as much CPU time."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from hf_ladder import LadderDistillationArguments, LadderDistiller, LadderPruningConfig, apply_ladder, load_ladder

from . import protocol
from .jobs import NINE, PYTHIA
from .results import markdown_table

#: "paper-64" gets the CPU time that "default-64" took.
JOBS = ("input", "default-64", "paper-64", "default-640", "paper-640")


class CpuLimit(TrainerCallback):
    """Allows the updates alone as much time as the other recipe took in all."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._end = time.process_time() + self._seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_training_stop |= time.process_time() >= self._end


def dense_model() -> Any:
    return AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)


def scores(model: Any, corpora: dict[str, torch.Tensor]) -> dict[str, float]:
    losses = {}
    for rung in model.ladder.sparsities:
        model.ladder.select(rung)
        losses[str(rung)] = protocol.losses(model, corpora)["mean"]
    return losses


def run(job: str, args: argparse.Namespace) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(PYTHIA)
    corpora, family = protocol.evaluation_rows(args.data, tokenizer, args.split), args.output / "family"
    if not family.exists():
        rows = protocol.calibration_rows(args.data, tokenizer, 32, 0)
        apply_ladder(dense_model(), LadderPruningConfig(sparsities=NINE), rows, tokenizer).ladder.save_pretrained(
            family
        )
    model = load_ladder(family)
    if job == "input":
        return {"dense": protocol.losses(dense_model(), corpora)["mean"], "losses": scores(model, corpora)}
    recipe, updates = job.split("-")
    windows = protocol.read_tokens(args.data / "c4/train.jsonl", tokenizer).unfold(0, protocol.WINDOW, protocol.WINDOW)
    result: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        common, callbacks = {"save_strategy": "no", "seed": 0, "seq_len": protocol.WINDOW}, []
        if recipe == "default":
            settings = LadderDistillationArguments(folder, max_steps=int(updates), **common)
        else:
            # What only slows the paper's recipe down is turned off, and it too gets rows that it has not seen.
            quicker = {"activation_checkpointing": False, "precision": "auto", "max_steps": 640}
            settings = LadderDistillationArguments.paper(folder, **common | quicker)
            callbacks = [CpuLimit(json.loads((args.output / f"default-{updates}.json").read_text())["cpu_seconds"])]
        with protocol.cost(result):
            distiller = LadderDistiller(model, dense_model(), settings, windows, callbacks=callbacks)
            distiller.train()
    model.ladder.save_pretrained(args.output / job, overwrite=True)
    return result | {"updates": distiller.state.global_step, "losses": scores(model, corpora)}


def table(results: dict[str, dict[str, Any]]) -> str:
    dense, before = results["input"]["dense"], results["input"]["losses"]
    lines = [["recipe", "updates", "CPU s", *(f"{float(rung):.0%}" for rung in before)]]
    lines.append(["before", "", "", *(f"{loss:.3f}" for loss in before.values())])
    for job, result in results.items():
        if job != "input":
            cells = [
                f"{loss:.3f}" + (f" ({(old - loss) / (old - dense):.0%})" if old - dense > 0.05 else "")
                for old, loss in zip(before.values(), result["losses"].values(), strict=True)
            ]
            lines.append([job.partition("-")[0], str(result["updates"]), f"{result['cpu_seconds']:.0f}", *cells])
    heading = f"# Distillation of {PYTHIA}\n\nMean loss; the dense model's is {dense:.3f}. "
    return f"{heading}In brackets, the share of a gap of over 0.05 that is recovered.\n\n{markdown_table(lines)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distillation", description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--output", required=True, type=Path, help="finished jobs found here are not run again")
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.output.mkdir(parents=True, exist_ok=True)
    paths = {job: args.output / f"{job}.json" for job in JOBS}
    for job in args.jobs:
        if not paths[job].exists():
            paths[job].write_text(json.dumps(run(job, args), indent=1) + "\n")
    results = {job: json.loads(path.read_text()) for job, path in paths.items() if path.exists()}
    if "input" in results:
        (args.output / "distillation.md").write_text(table(results))
        print(table(results))


if __name__ == "__main__":
    main()
