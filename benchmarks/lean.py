"""What a lean distillation gains beside a full one, on two rungs of a family of pythia-70m in its own float16."""

import argparse
import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hf_ladder import LadderDistillationArguments, LadderDistiller, load_ladder

from . import protocol
from .jobs import PYTHIA

RUNGS, UPDATES = [0.7, 0.9], 128


def scores(model: Any, corpora: dict[str, torch.Tensor]) -> dict[float, float]:
    losses = {}
    for rung in RUNGS:
        model.ladder.select(rung)
        losses[rung] = protocol.losses(copy.deepcopy(model, {id(model.ladder): None}).float(), corpora)["mean"]
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lean", description=__doc__)
    parser.add_argument("family", type=Path)
    parser.add_argument("memory", choices=("full", "lean"))
    parser.add_argument("--data", required=True, type=Path)
    parser.add_argument("--split", choices=("test", "valid"), default="test", help="tune on valid only")
    args = parser.parse_args()
    model = load_ladder(args.family, dtype="float16")
    teacher, tokenizer = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype="float16"), model.ladder.tokenizer
    corpora = protocol.evaluation_rows(args.data, tokenizer, args.split)
    windows = protocol.read_tokens(args.data / "c4/train.jsonl", tokenizer).unfold(0, protocol.WINDOW, protocol.WINDOW)
    result: dict[str, Any] = {"before": scores(model, corpora)}
    with tempfile.TemporaryDirectory() as folder, protocol.cost(result):
        settings = {"max_steps": UPDATES, "sparsities": RUNGS, "memory": args.memory, "save_strategy": "no", "seed": 0}
        LadderDistiller(model, teacher, LadderDistillationArguments(folder, **settings), windows).train()
    print(json.dumps(result | {"after": scores(model, corpora)}))


if __name__ == "__main__":
    main()
