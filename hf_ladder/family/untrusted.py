"""The JSON files of a family that transformers reads. They must not make it run code, or build a huge model."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from hf_ladder.errors import LadderError

_MAX_BYTES = 16 << 20
#: Given the name of a repo, these have transformers fetch a kernel from it.
_KERNEL_SETTINGS = ("attn_implementation", "experts_implementation")
#: These would bring in a quantizer, or other files in place of those that were checked.
_FORBIDDEN = ("quantization_config", "configuration_files", "fast_tokenizer_files")
#: Where a tokenizer reads its vocabulary. Old checkpoints have stale paths under other keys, which are never read.
_VOCABULARY_FILES = ("vocab", "merges", "vocab_file", "merges_file", "tokenizer_file", "spm_file", "gguf_file")
_MAX_LABELS = 100_000
_MAX_REPEATS = 4096
_MAX_SIZE = 1 << 31


def check_settings(path: Path, allowed: Collection[str] = ()) -> None:
    """`path` is config.json, generation_config.json or tokenizer_config.json."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        entries = list(_entries(dict(json.loads(path.read_bytes()))))
    except (ValueError, TypeError, RecursionError) as error:
        raise LadderError(f"The family's {path.name} is damaged: {error}") from None
    for key, value in entries:
        names_kernel = any(word in key for word in _KERNEL_SETTINGS) and "/" in str(value)
        if names_kernel or (value and key in _FORBIDDEN and key not in allowed):
            raise LadderError(f"The family's {path.name} sets {key}, which a family may not: it could run code.")
        if key in _VOCABULARY_FILES and isinstance(value, str) and Path(value).name != value:
            raise LadderError(f"The family's {path.name} names a file outside the family: {value!r}.")
        if path.name == "config.json" and type(value) is int and value > _limit(key):
            raise LadderError(f"The family's config.json has an absurd {key} of {value:,}.")


def _limit(key: str) -> float:
    """Even on the meta device, a model builds each of its layers, and some build a table for each position."""
    if key == "num_labels":
        return _MAX_LABELS
    words = set(key.split("_"))
    if words & {"layers", "layer", "blocks", "depth"} and not words & {"size", "dim", "vocab"}:
        return _MAX_REPEATS
    return _MAX_SIZE if words & {"positions", "position", "size", "dim"} else float("inf")


def _entries(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key, inner
            yield from _entries(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _entries(inner)
