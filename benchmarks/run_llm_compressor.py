"""One job for llm-compressor's SparseGPT. It runs in that tool's own environment, and prints JSON."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.pruning import SparseGPTModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import protocol


def run(job: dict[str, Any], data: Path, split: str) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    rows = protocol.calibration_rows(data, tokenizer, job["rows"], job["seed"])
    dataset = Dataset.from_dict({"input_ids": rows.tolist(), "attention_mask": torch.ones_like(rows).tolist()})
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    # Named one by one, so that the head is left out and both tools prune the same matrices.
    head = model.get_output_embeddings()
    targets = [n for n, module in model.named_modules() if isinstance(module, torch.nn.Linear) and module is not head]
    (sparsity,) = job["config"]["sparsities"]
    result: dict[str, Any] = {}
    with protocol.cost(result):
        oneshot(
            model=model,
            processor=tokenizer,
            dataset=dataset,
            recipe=SparseGPTModifier(sparsity=sparsity, mask_structure=job["pattern"] or "0:0", targets=targets),
            num_calibration_samples=len(rows),
            max_seq_length=rows.shape[1],
            shuffle_calibration_samples=False,
        )
    scored = sparsity in job["scored"]
    losses = {sparsity: protocol.losses(model, protocol.evaluation_rows(data, tokenizer, split))} if scored else {}
    divergences = {}
    if job["kinds"]:
        dense = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
        divergences[sparsity] = protocol.divergences(dense, model, data, tokenizer, split)
    return result | {"losses": losses, "divergences": divergences}


if __name__ == "__main__":
    request = json.load(sys.stdin)
    Path(request["output"]).write_text(json.dumps(run(request["job"], Path(request["data"]), request["split"])))
