"""Prune a random bfloat16 model to 50% by the default method, and set its peak memory beside the estimate."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hf_ladder import LadderPruningConfig, apply_ladder, estimate_pruning

from . import protocol
from .shapes import SHAPES


def measure(size: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(SHAPES[size])
    config, rows = LadderPruningConfig(sparsities=[0.5]), torch.randint(model.config.vocab_size, (4, 128))
    estimate = estimate_pruning(model, config, rows)
    print(estimate, flush=True)
    result = {"parameters": model.num_parameters(), "threads": torch.get_num_threads()}
    result |= {"estimated_bytes": estimate.memory["cpu"], "estimated_seconds": estimate.seconds}
    with protocol.cost(result), tempfile.TemporaryDirectory() as folder:
        apply_ladder(model, config, rows).ladder.save_pretrained(folder)
    return result | {"peak_bytes": int(result.pop("peak_mb") * 2**20)}


def print_estimates() -> None:
    for size in ("8B", "70B"):
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(SHAPES[size])
        for offload in (None, "cpu", "folder"):
            print(f"\n{size}, offload={offload}\n{estimate_pruning(skeleton, offload=offload, device='cuda')}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("size", choices=("0.1B", "1.1B", "estimates"))
    parser.add_argument("--output", type=Path, help="a JSON file")
    args = parser.parse_args()
    if args.size == "estimates":
        print_estimates()
        return
    text = json.dumps(measure(args.size), indent=1)
    print(text)
    if args.output:
        args.output.write_text(text + "\n")


if __name__ == "__main__":
    main()
