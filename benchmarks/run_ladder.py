"""One job for hf_ladder, in a process of its own so that its peak memory is its own."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_ladder import LadderPruningConfig, apply_ladder
from hf_ladder.config import PRESETS

from . import protocol


def load(job: dict[str, Any]) -> Any:
    if job["blocks"] is None:
        return AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(job["model"], num_hidden_layers=job["blocks"])
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def run(job: dict[str, Any], data: Path, split: str, family: Path) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    rows = protocol.calibration_rows(data, tokenizer, job["rows"], job["seed"]) if job["rows"] else None
    model = load(job)
    if job["splits_inputs"]:
        from hf_ladder.curvature import moments  # which older versions lack

        moments.BLOCK_LIMITS = 0, moments.BLOCK_LIMITS[1]
    result: dict[str, Any] = {}
    if job["start"]:
        with protocol.cost(result):
            apply_ladder(model, LadderPruningConfig(**job["start"], seed=job["seed"]), rows, tokenizer)
    if job["config"]:
        pattern = {"sparsities": [job["pattern"]]} if job["pattern"] else {}
        config = LadderPruningConfig(**PRESETS.get(job["preset"], {}) | job["config"] | pattern, seed=job["seed"])
        dense_model = load(job) if job["start"] else None
        with protocol.cost(result):
            apply_ladder(model, config, rows, tokenizer, dense_model=dense_model)
        result["rounds"] = model.ladder.report["runs"][-1]["steps"][-1]["round"] + 1
    if job["kinds"]:
        model.ladder.save_pretrained(family, overwrite=True)
    corpora = protocol.evaluation_rows(data, tokenizer, split)
    result["losses"] = {}
    for sparsity in job["scored"]:
        if job["config"]:
            model.ladder.select(sparsity)
        result["losses"][sparsity] = protocol.losses(model, corpora)
    result["divergences"] = {}
    for sparsity in job["kinds"]:
        model.ladder.select(sparsity)
        result["divergences"][sparsity] = protocol.divergences(load(job), model, data, tokenizer, split)
    return result


if __name__ == "__main__":
    request = json.load(sys.stdin)
    output = Path(request["output"])
    output.write_text(json.dumps(run(request["job"], Path(request["data"]), request["split"], output.with_suffix(""))))
