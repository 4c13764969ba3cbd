"""Set the estimates of GPU memory beside the peaks of real runs, on a GPU or on the simulated one."""

import argparse
import gc
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hf_ladder import LadderDistillationArguments, LadderDistiller, LadderPruner, LadderPruningConfig, estimate_pruning
from hf_ladder.models.memory import LIBRARY_BYTES

from .results import markdown_table
from .shapes import SHAPES

#: Enough for several batches, even with offloading.
ROWS = 12


def build(shape: str, device: str = "cuda") -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(SHAPES[shape]).to(device)


def peak_bytes() -> int:
    """Since the last call."""
    if simulated := sys.modules.get("fake_cuda"):
        return simulated.lib.peak_bytes()
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def pruning(shape: str, rows: torch.Tensor, offload: str | None, **rungs: Any) -> tuple[int, Callable[[], object]]:
    model, config = build(shape), LadderPruningConfig(**rungs, seeded_rows=0, step_fraction=0.6)
    estimate = estimate_pruning(model, config, rows, offload=offload).memory[str(model.device)]
    return estimate, partial(LadderPruner(config, offload=offload, progress_bar=False).prune, model, rows)


def distilling(shape: str, rows: torch.Tensor, **settings: Any) -> tuple[int, Callable[[], object]]:
    config = LadderPruningConfig(sparsities=[0.5, 0.7], allocation="uniform", backend="magnitude")
    student = LadderPruner(config, progress_bar=False).prune(build(shape), rows[:1]).cpu()
    quiet = {"max_steps": 2, "save_strategy": "no", "disable_tqdm": True, "values": "per_rung"}
    args, teacher = LadderDistillationArguments(tempfile.mkdtemp(), **quiet | settings), build(shape, "cpu")
    distiller = LadderDistiller(student, teacher, args, rows)
    return distiller.plan.footprint.peaks()[args.device].total(), distiller.train


JOBS = {
    "prune": partial(pruning, offload=None, sparsities=[0.6]),
    "prune, offloading": partial(pruning, offload="cpu", sparsities=[0.6]),
    "quantize": partial(pruning, offload=None, sizes=["2.4bpw"]),
    "quantize, offloading": partial(pruning, offload="cpu", sizes=["2.4bpw"]),
    "distil": partial(distilling, memory="full", bf16=True),
    "distil, lean": partial(distilling, memory="lean", activation_checkpointing=True),
    "distil, as fits": distilling,
}


def measure(shape: str, job: str, length: int) -> str:
    rows = torch.randint(SHAPES[shape].vocab_size, (ROWS, length), generator=torch.Generator().manual_seed(0))
    gc.collect()
    estimate, run = JOBS[job](shape, rows)
    estimate -= LIBRARY_BYTES["cuda"]  # which neither device counts
    gc.collect()
    peak_bytes()
    run()
    peak = peak_bytes()
    print(shape, job, estimate, peak, file=sys.stderr, flush=True)
    return f"{estimate / 1e6:,.0f} / {peak / 1e6:,.0f} ({estimate / peak - 1:+.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS)[:-1])
    parser.add_argument("--seq-len", type=int, default=1024)
    args = parser.parse_args()
    lines = [[job, *(measure(shape, job, args.seq_len) for shape in args.shapes)] for job in args.jobs]
    print(markdown_table([["MB: estimate / peak", *args.shapes], *lines]))


if __name__ == "__main__":
    main()
