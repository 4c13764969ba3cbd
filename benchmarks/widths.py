"""Time the default method at a real model's widths, with random weights, beside the last release if it is given."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import hf_ladder
from hf_ladder import LadderPruningConfig, apply_ladder

from . import protocol
from .shapes import SHAPES


def measure(adds_rows: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(SHAPES["two 1B blocks"])
    rows, result = torch.randint(model.config.vocab_size, (32, 256)), {}
    added = "remixed_rows" if hf_ladder.__version__ == "0.2.0" else "seeded_rows"
    config = LadderPruningConfig(sparsities=[0.5, 0.7], **{added: None if adds_rows else 0})
    with protocol.cost(result):
        apply_ladder(model, config, rows)
    return result


def measure_release(release: Path, adds_rows: bool) -> dict[str, Any]:
    path = os.pathsep.join([str(release.absolute()), str(Path(__file__).parents[1])])
    command = [sys.executable, "-P", "-m", "benchmarks.widths", *["--no-added-rows"] * (not adds_rows)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.widths", description=__doc__)
    parser.add_argument("--release", type=Path, metavar="DIR", help="a folder with hf_ladder 0.2.0 installed")
    parser.add_argument("--no-added-rows", action="store_true", help="use the 8,192 given tokens alone")
    args = parser.parse_args()
    result = measure(not args.no_added_rows)
    if args.release:
        result["release"] = measure_release(args.release, not args.no_added_rows)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
