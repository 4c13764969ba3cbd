"""The calibration rows and the test loss that every method is held to.

Only torch and transformers are used, so that other tools can be measured in their own environments.
"""

import json
import random
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

WINDOW = 256
TEST_WINDOWS = 16
CORPORA = {
    "test": ("wikitext2/test.txt", "ptb/test.txt", "c4/validation.jsonl"),
    "valid": ("wikitext2/valid.txt", "ptb/valid.txt"),
}


def read_tokens(path: Path, tokenizer: Any) -> torch.Tensor:
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".jsonl":
        text = " ".join(json.loads(line)["text"] for line in text.split("\n") if line)
    return torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def calibration_rows(data: Path, tokenizer: Any, count: int, seed: int) -> torch.Tensor:
    tokens, draws = read_tokens(data / "c4/train.jsonl", tokenizer), random.Random(seed)
    starts = [draws.randint(0, len(tokens) - WINDOW) for _ in range(count)]
    return torch.stack([tokens[start : start + WINDOW] for start in starts])


def evaluation_rows(data: Path, tokenizer: Any, split: str) -> dict[str, torch.Tensor]:
    rows = {}
    for name in CORPORA[split]:
        tokens = read_tokens(data / name, tokenizer)
        windows = tokens.unfold(0, WINDOW, WINDOW)
        rows[Path(name).parent.name] = windows[:: len(windows) // TEST_WINDOWS][:TEST_WINDOWS].contiguous()
    return rows


class _OneDnnLinear(torch.overrides.TorchFunctionMode):
    """The same float32 products from a kernel that is twice as fast on some CPUs. Scoring is not timed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and torch.backends.mkldnn.is_available():
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def losses(model: Any, corpora: dict[str, torch.Tensor]) -> dict[str, float]:
    """Each corpus's loss in nats, by the model's own forward pass, and their mean."""
    with _OneDnnLinear():
        result = {
            name: sum(model(batch, labels=batch, use_cache=False).loss.item() for batch in rows.split(1)) / len(rows)
            for name, rows in corpora.items()
        }
    return result | {"mean": sum(result.values()) / len(result)}


@contextmanager
def cost(result: dict[str, Any]) -> Iterator[None]:
    """Add the block's CPU and wall time to `result`, and note the process's peak memory so far."""
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    result["cpu_seconds"] = result.get("cpu_seconds", 0) + time.process_time() - cpu
    result["wall_seconds"] = result.get("wall_seconds", 0) + time.perf_counter() - wall
    result["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
