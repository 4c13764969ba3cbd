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
DOMAINS = ("chat", "code", "math", "languages")
SYMBOLS_FILE = "../inputs/symbols.txt"
#: C4 has no file for tuning, so windows of its training file stand in.
C4_FILE = {"test": "c4/validation.jsonl", "valid": "c4/train.jsonl"}


def read_records(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def read_tokens(path: Path, tokenizer: Any, separator: str = " ") -> torch.Tensor:
    if path.suffix == ".jsonl":
        text = separator.join(_text_of(record, tokenizer) for record in read_records(path))
    else:
        text = path.read_text(encoding="utf-8")
    return torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _text_of(record: dict[str, Any], tokenizer: Any) -> str:
    if "messages" not in record:
        return record["text"]
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(record["messages"], tokenize=False)
    return "\n".join(message["content"] for message in record["messages"])


def calibration_rows(data: Path, tokenizer: Any, count: int, seed: int) -> torch.Tensor:
    tokens, draws = read_tokens(data / "c4/train.jsonl", tokenizer), random.Random(seed)
    starts = [draws.randint(0, len(tokens) - WINDOW) for _ in range(count)]
    return torch.stack([tokens[start : start + WINDOW] for start in starts])


def evaluation_rows(data: Path, tokenizer: Any, split: str) -> dict[str, torch.Tensor]:
    return {Path(name).parent.name: _even_windows(read_tokens(data / name, tokenizer)) for name in CORPORA[split]}


def rows_by_kind(data: Path, tokenizer: Any, split: str) -> dict[str, torch.Tensor]:
    files = {"c4": C4_FILE[split]} | {kind: f"domains/{kind}-{split}.jsonl" for kind in DOMAINS}
    return {kind: _even_windows(read_tokens(data / name, tokenizer, "\n")) for kind, name in files.items()}


def rare_token_rows(data: Path, tokenizer: Any, split: str) -> list[torch.Tensor]:
    """Text that counts only towards the worst position. It is test text, so tuning gets none."""
    if split != "test":
        return []
    c4 = read_tokens(data / C4_FILE[split], tokenizer, "\n")
    last_whole_window = c4.unfold(0, WINDOW, WINDOW)[-1]
    return [last_whole_window, c4[-WINDOW:], read_tokens(data / SYMBOLS_FILE, tokenizer)]


def _even_windows(tokens: torch.Tensor) -> torch.Tensor:
    windows = tokens.unfold(0, WINDOW, WINDOW)
    return windows[:: len(windows) // TEST_WINDOWS][:TEST_WINDOWS].contiguous()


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


@torch.no_grad()
def position_divergences(dense: Any, model: Any, row: torch.Tensor) -> torch.Tensor:
    """KL(dense ‖ model) at each position of a row, over the whole vocabulary."""
    with _OneDnnLinear():
        wanted, found = (each(row[None], use_cache=False).logits[0] for each in (dense, model))
    pieces = zip(wanted.split(16), found.split(16), strict=True)  # these stay in the processor's cache
    return torch.cat([(p.softmax(-1) * (p.log_softmax(-1) - q.log_softmax(-1))).sum(-1) for p, q in pieces])


def divergences(dense: Any, model: Any, data: Path, tokenizer: Any, split: str) -> dict[str, Any]:
    """The mean KL on each kind of text, and the KL at the worst single position."""
    by_kind = {
        kind: torch.cat([position_divergences(dense, model, row) for row in rows])
        for kind, rows in rows_by_kind(data, tokenizer, split).items()
    }
    rare = [position_divergences(dense, model, row) for row in rare_token_rows(data, tokenizer, split)]
    return {
        "kinds": {kind: values.mean().item() for kind, values in by_kind.items()},
        "worst_position": torch.cat([*by_kind.values(), *rare]).max().item(),
    }


@contextmanager
def cost(result: dict[str, Any]) -> Iterator[None]:
    """Add the block's CPU and wall time to `result`, and note the process's peak memory so far."""
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    result["cpu_seconds"] = result.get("cpu_seconds", 0) + time.process_time() - cpu
    result["wall_seconds"] = result.get("wall_seconds", 0) + time.perf_counter() - wall
    result["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
