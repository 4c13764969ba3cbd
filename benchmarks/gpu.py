"""On a GPU, with Llama-3.1-8B's shapes and random weights: time the sparse runtime, or pruning and distillation."""

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM

from hf_ladder import (
    LadderDistillationArguments,
    LadderDistiller,
    LadderPruningConfig,
    apply_ladder,
    estimate_pruning,
    load_ladder,
)
from hf_ladder.evaluation.speed import token_times
from hf_ladder.runtime.size import held_bytes

from .decoding.families import make_family
from .shapes import SHAPES

UPDATES, DECODED_BLOCKS = 8, 4


def dense_model() -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(SHAPES["8B"])


@contextmanager
def measured(name: str) -> Iterator[None]:
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - began:.0f} s, peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


def make(sparsities: list[float]) -> None:
    model, config = dense_model(), LadderPruningConfig(sparsities=sparsities)
    print(estimate_pruning(model, config))
    with measured("pruning"):
        apply_ladder(model, config)
    print(model.ladder.report["runs"][0]["repairs"])
    teacher, rows = dense_model(), torch.randint(model.config.vocab_size, (2 * UPDATES + 3, 1024))
    with tempfile.TemporaryDirectory() as folder, measured("distillation"):
        args = LadderDistillationArguments(folder, max_steps=UPDATES, save_strategy="no", keep_best=False)
        distiller = LadderDistiller(model, teacher, args, rows)
        print(distiller.plan.footprint)
        distiller.train()


def device_milliseconds(work: Callable[[], object]) -> float:
    """With no Python between the kernels."""
    from triton.testing import do_bench_cudagraph

    return do_bench_cudagraph(work, return_mode="median")


def all_products(layers: list[torch.nn.Linear], inputs: dict[int, torch.Tensor]) -> None:
    for layer in layers:
        layer(inputs[layer.in_features])


@torch.no_grad()
def decode() -> None:
    config = copy.deepcopy(SHAPES["8B"])
    config.num_hidden_layers, config.vocab_size = DECODED_BLOCKS, 512
    with tempfile.TemporaryDirectory() as folder:
        make_family(config, Path(folder, "family"), "cuda")
        for runtime in ("dense", "sparse"):
            model = load_ladder(Path(folder, "family"), runtime=runtime, device_map="cuda")
            layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
            line = f"{runtime}: {held_bytes(model) / 1e6:.0f} MB; ms for the products of"
            for tokens in (1, 4, 16, 512):
                inputs = {each.in_features: torch.randn(tokens, each.in_features).cuda().bfloat16() for each in layers}
                line += f" {tokens}: {device_milliseconds(partial(all_products, layers, inputs)):.2f},"
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
                times = token_times(model, torch.randint(500, (1, 8)).cuda(), 64)
            step = statistics.median(later - earlier for earlier, later in pairwise(times))
            print(f"{line} and for a token of generate: {1e3 * step:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("job", choices=("decode", "make"))
    parser.add_argument("--sparsities", nargs="+", type=float, default=[0.5])
    args = parser.parse_args()
    print(torch.cuda.get_device_name(), torch.__version__)
    if args.job == "decode":
        decode()
    else:
        make(args.sparsities)


if __name__ == "__main__":
    main()
