"""The wall time of default pruning, in as many one-thread processes as the launcher starts."""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_ladder import LadderPruningConfig, apply_ladder

from . import protocol
from .jobs import PYTHIA


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun -m benchmarks.processes", description=__doc__)
    parser.add_argument("--data", required=True, type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(PYTHIA)
    model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    rows = protocol.calibration_rows(args.data, tokenizer, 32, 0)
    began = time.perf_counter()
    apply_ladder(model, LadderPruningConfig(sparsities=(0.5, 0.7)), rows, tokenizer)
    run = model.ladder.report["runs"][-1]
    result = {"processes": run["processes"], "wall_seconds": time.perf_counter() - began, "repairs": run["repairs"]}
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        corpora, result["valid_losses"] = protocol.evaluation_rows(args.data, tokenizer, "valid"), {}
        for rung in model.ladder.sparsities:
            model.ladder.select(rung)
            result["valid_losses"][rung] = protocol.losses(model, corpora)["mean"]
        print(json.dumps(result))


if __name__ == "__main__":
    main()
