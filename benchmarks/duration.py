"""Compare the time that a run is told with the time that it takes, phase by phase, on one thread of a CPU."""

import argparse
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from hf_ladder import LadderPruningConfig, apply_ladder
from hf_ladder.pipeline.cost.duration import planned_steps
from hf_ladder.pipeline.plan import Setup, plan_pruning
from hf_ladder.utils.progress import Meter

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "pythia": ("EleutherAI/pythia-70m", {"sparsities": [0.5, 0.8], "num_samples": 16, "seeded_rows": 8}),
    "size": ("distilbert/distilgpt2", {"sizes": ["2.6bpw"], "num_samples": 12, "seeded_rows": 4}),
    "baseline": ("distilbert/distilgpt2", {"sparsities": [0.5], "allocation": "owl", "backend": "sparsegpt"}),
    "smollm2": (SMOL, {"sparsities": [0.6], "num_samples": 16, "seeded_rows": 8}),
}


def compare(name: str, settings: dict[str, Any]) -> None:
    model, config = AutoModelForCausalLM.from_pretrained(name), LadderPruningConfig(**settings)
    plan, told, took = plan_pruning(model, config, Setup()), Counter[str](), Counter[str]()
    for step in planned_steps(plan, 0, plan.rungs):
        told.update({step.phase: step.seconds})
    begin, since, meters = Meter.begin, time.process_time(), []

    def end_phase(meter: Meter) -> None:
        nonlocal since
        took.update({meter.phase: time.process_time() - since})
        since = time.process_time()

    def timed_begin(meter: Meter, phase: str, part: Hashable = None) -> None:
        end_phase(meter)
        meters.append(meter)
        begin(meter, phase, part)

    with patch.object(Meter, "begin", timed_begin):
        apply_ladder(model, config)
    end_phase(meters[-1])
    print(f"{name} {settings}: told {told.total():.0f} s, took {took.total():.0f} s", flush=True)
    for phase in took:
        print(f"  {phase:22}{told[phase]:6.0f}{took[phase]:6.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.duration", description=__doc__)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    torch.set_num_threads(1)
    for run in parser.parse_args().runs:
        compare(*RUNS[run])


if __name__ == "__main__":
    main()
