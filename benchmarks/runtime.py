"""The sparse runtime beside stock transformers, on Llama-3.2-1B's block shapes with random weights."""

import argparse
import json
import time
from pathlib import Path

import numba
import numpy
import torch
from transformers import AutoModelForCausalLM

from hf_ladder import LadderPruningConfig, apply_ladder, bench_ladder

from .results import markdown_table
from .shapes import SHAPES

RUNGS = (0.5, 0.8, 0.9)


@numba.njit(parallel=True)
def _read_all(words: numpy.ndarray, threads: int) -> int:
    """Several streams on each thread, which reads faster than one."""
    total, streams = 0, words.reshape(threads, 4, -1)
    for thread in numba.prange(threads):
        own = streams[thread]
        for index in range(own.shape[1]):
            total += own[0, index] + own[1, index] + own[2, index] + own[3, index]
    return total


def read_bandwidth() -> float:
    """The most bytes a second that torch's threads read from memory."""
    threads, times = torch.get_num_threads(), []
    words = numpy.ones(threads * 2**27, numpy.int64)
    for _ in range(8):
        began = time.perf_counter()
        _read_all(words, threads)
        times.append(time.perf_counter() - began)
    return words.nbytes / min(times)


def make_family(folder: Path) -> None:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(SHAPES["1B blocks"])
    config = LadderPruningConfig(sparsities=RUNGS, allocation="uniform", backend="magnitude")
    apply_ladder(model, config, torch.randint(model.config.vocab_size, (1, 16))).ladder.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtime", description=__doc__)
    parser.add_argument("--output", required=True, type=Path, help="a family found here is used again")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    args = parser.parse_args()
    family = args.output / "family"
    if not family.exists():
        make_family(family)
    bandwidth = read_bandwidth()
    results = {dtype: bench_ladder(family, dtype=dtype, device="cpu", new_tokens=12) for dtype in args.dtypes}
    lines = [["dtype", "rung", "tokens/s", "× dense", "prompt s", "× dense", "target bytes, × dense", "of bandwidth"]]
    for dtype, rows in results.items():
        for row in rows:
            rate, prompt, size = (
                row[key] / rows[0][key] for key in ("tokens_per_second", "prompt_seconds", "target_bytes")
            )
            rung = f"{row['sparsity']:.0%}" if row["sparsity"] else "dense"
            decoding = f"{row['tokens_per_second']:.1f}", f"{rate:.2f}"
            share = f"{row['bytes'] * row['tokens_per_second'] / bandwidth:.0%}"
            lines.append(
                [dtype, rung, *decoding, f"{row['prompt_seconds']:.2f}", f"{prompt:.2f}", f"{size:.3f}", share]
            )
    heading = (
        f"# The sparse runtime\n\n{torch.get_num_threads()} threads, which read {bandwidth / 1e9:.0f} GB/s at best."
    )
    text = f"{heading}\n\n{markdown_table(lines)}\n"
    (args.output / "runtime.json").write_text(json.dumps({"bandwidth": bandwidth} | results, indent=1) + "\n")
    (args.output / "runtime.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
