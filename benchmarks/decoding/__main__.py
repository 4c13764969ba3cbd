"""Time `generate` on quantized rungs, and write decoding-NAME.md. The contenders take turns, and medians are given."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hf_ladder import load_ladder
from hf_ladder.evaluation.speed import token_times
from hf_ladder.runtime.size import held_bytes

from ..results import markdown_table
from ..runtime import read_bandwidth
from ..shapes import SHAPES
from . import ggml
from .families import make_family

ROUNDS, NEW_TOKENS, SHORT_PROMPT, LONG_PROMPT = 7, 16, 8, 512
BESIDE_GGML = "four 1B blocks"
PEERS = (("Q4_K", False), ("Q4_K", True), ("Q2_K", False), ("IQ2_XXS", False))

Timer = Callable[[], float]


def seconds_a_step(model: Any, batch: int) -> float:
    times = token_times(model, torch.randint(500, (batch, SHORT_PROMPT)), NEW_TOKENS)
    return (times[-1] - times[0]) / (NEW_TOKENS - 1)


def prompt_seconds(model: Any) -> float:
    return token_times(model, torch.randint(500, (1, LONG_PROMPT)), 1)[0]


def milliseconds(timers: dict[str, Timer]) -> dict[str, float]:
    _, *rounds = ({name: timer() for name, timer in timers.items()} for _ in range(1 + ROUNDS))  # the first compiles
    return {name: 1e3 * statistics.median(each[name] for each in rounds) for name in timers}


def ggml_timers(library: Path, model: Any, batch: int) -> dict[str, Timer]:
    shapes = [layer.weight.shape for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
    return {
        f"ggml's products, {kind}{' repacked' * repacked}": partial(
            ggml.Products(library, kind, shapes, batch, repacked).seconds_a_step, NEW_TOKENS // 2
        )
        for kind, repacked in PEERS
    }


def table(family: Path, batches: list[int], library: Path | None, dtype: str, bandwidth: float) -> str:
    stock = load_ladder(family, dtype=dtype)
    models = {"stock transformers": stock}
    for rung in stock.ladder.sparsities:
        models[f"rung {rung:.0%}"] = load_ladder(family, rung, runtime="sparse", dtype=dtype)
    columns = []
    for batch in batches:
        timers: dict[str, Timer] = {name: partial(seconds_a_step, model, batch) for name, model in models.items()}
        columns.append(milliseconds(timers | (ggml_timers(library, stock, batch) if library else {})))
    prompts = milliseconds({name: partial(prompt_seconds, model) for name, model in models.items()})
    lines = [["ms", "MB", *(f"step of {batch}" for batch in batches), f"prompt of {LONG_PROMPT}", "of bandwidth"]]
    for name in columns[0]:
        steps = [f"{column[name]:.2f}" for column in columns]
        if name in models:
            size = held_bytes(models[name])
            reads_all = not any(tensor.ndim > 2 for tensor in stock.parameters())  # a token takes only some experts
            share = f"{size / (columns[0][name] / 1e3) / bandwidth:.0%}" if reads_all else ""
            lines.append([name, f"{size / 1e6:.0f}", *steps, f"{prompts[name]:.0f}", share])
        else:
            lines.append([name, "", *steps, "", ""])
    return markdown_table(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("models", nargs="+", help=f"folders of families, or shapes such as {BESIDE_GGML!r}")
    parser.add_argument("--output", required=True, type=Path, help="families of shapes found here are used again")
    parser.add_argument("--name", default="native", help="of the instruction set, for the file's name")
    parser.add_argument("--libggml", type=Path, help="llama.cpp's libggml-cpu, built for that instruction set")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()
    bandwidth = read_bandwidth()
    text = f"# Decoding, {args.name}, in {args.dtype}\n\n"
    text += f"{torch.get_num_threads()} threads, which read {bandwidth / 1e9:.0f} GB/s at best.\n"
    for name in args.models:
        family = args.output / name.replace(" ", "-") if name in SHAPES else Path(name)
        if name in SHAPES and not family.exists():
            make_family(SHAPES[name], family)
        library = args.libggml if name == BESIDE_GGML else None
        text += f"\n## {Path(name).name}\n\n{table(family, args.batches, library, args.dtype, bandwidth)}\n"
    (args.output / f"decoding-{args.name}.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
