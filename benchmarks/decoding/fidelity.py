"""What a rung takes and predicts in the sparse runtime: memory, loading time, and the KL from the rung held dense."""

import argparse
import gc
import statistics
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoTokenizer, DynamicCache

from hf_ladder import load_ladder
from hf_ladder.runtime.size import held_bytes
from hf_ladder.utils.heap import release_freed_memory

from .. import protocol
from ..results import markdown_table

TOKENS, OUTLIER, COPIES = 64, 1e4, 4


@torch.no_grad()
def log_probabilities(model: Any, rows: torch.Tensor, one_at_a_time: bool) -> torch.Tensor:
    cache = DynamicCache(config=model.config)
    pieces = rows.split(1, dim=1) if one_at_a_time else [rows]
    return torch.cat([model(each, cache=cache).logits for each in pieces], 1).float().log_softmax(-1)


def add_outliers(model: Any) -> None:
    """In every token, one input of the middle block's MLP is about `OUTLIER`. The others stay near 1."""
    blocks = model.base_model.layers
    blocks[len(blocks) // 2].post_attention_layernorm.weight.data[0] = OUTLIER


def divergence_table(family: Path, sparsity: float, data: Path) -> str:
    rows = protocol.evaluation_rows(data, AutoTokenizer.from_pretrained(family), "test")["c4"][:4, :TOKENS]
    contenders = [("sparse", "float32"), ("sparse", "bfloat16"), ("dense", "bfloat16")]
    exact = load_ladder(family, sparsity, dtype="float32")
    models = [load_ladder(family, sparsity, runtime=runtime, dtype=dtype) for runtime, dtype in contenders]
    lines = [["KL from the rung held dense in float32", *(", ".join(each) for each in contenders)]]
    for has_outliers in (False, True):
        for model in (exact, *models) if has_outliers else ():
            add_outliers(model)
        wanted = log_probabilities(exact, rows, False)
        for one_at_a_time in (True, False):
            found = [log_probabilities(model, rows, one_at_a_time) for model in models]
            name = ("decoding" if one_at_a_time else "prompt") + ", with outliers" * has_outliers
            lines.append([name, *(f"{(wanted.exp() * (wanted - each)).sum(-1).mean():.1e}" for each in found)])
    return markdown_table(lines)


def loading_text(family: Path, sparsity: float) -> str:
    """The mean of some copies, without their tokenizers. One before them pays for the imports and the kernels."""
    copies, times, resident = [], [], []
    for _ in range(1 + COPIES):
        began = time.perf_counter()
        copies.append(load_ladder(family, sparsity, runtime="sparse"))
        times.append(time.perf_counter() - began)
        copies[-1].ladder.tokenizer = None
        log_probabilities(copies[-1], torch.ones(1, 2, dtype=torch.long), True)
        gc.collect()
        release_freed_memory()  # the tokenizer's
        resident.append(psutil.Process().memory_info().rss)
    grown, size, seconds = (resident[-1] - resident[0]) / COPIES, held_bytes(copies[0]), statistics.median(times)
    return f"A rung of {size / 1e6:.1f} MB loads in {seconds:.1f} s, and adds {grown / 1e6:.1f} MB of resident memory."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding.fidelity", description=__doc__)
    parser.add_argument("family", type=Path, help="of a Llama")
    parser.add_argument("sparsity", type=float)
    parser.add_argument("--data", type=Path, help="without it, only the loading is measured")
    args = parser.parse_args()
    print(loading_text(args.family, args.sparsity))
    if args.data:
        print(f"\n{divergence_table(args.family, args.sparsity, args.data)}")


if __name__ == "__main__":
    main()
