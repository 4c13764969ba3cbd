"""How much memory a device can give, what a model's passes take of it, and how to say that a run will not fit."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.backends.cuda import is_flash_attention_available
from transformers import PreTrainedModel

from hf_ladder.models.architecture import block_configs, find_blocks, largest_setting
from hf_ladder.models.targets import Target

HOST = torch.device("cpu")
#: What torch, transformers and, on a GPU, the driver take for themselves.
LIBRARY_BYTES = {"cpu": 550_000_000, "cuda": 600_000_000}
#: For each device, the bytes of each part of its peak.
Peaks = dict[torch.device, Counter[str]]

#: What a backward pass needs for each token, in values for each input and output of a target.
_SAVED_PER_CHANNEL = 1.1
#: That covers the usual two norms of a block. Each further one keeps two float32 copies of its input.
_USUAL_NORMS, _NORM_BYTES = 2, 8
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_gpu_limit: ContextVar[int | None] = ContextVar("gpu_limit", default=None)


@contextmanager
def gpu_limit(most_bytes: int | None) -> Iterator[None]:
    """Have every plan and check take each GPU to have no more than `most_bytes`, for a while."""
    earlier = _gpu_limit.set(most_bytes)
    try:
        yield
    finally:
        _gpu_limit.reset(earlier)


def capacity(device: torch.device) -> int | None:
    """The bytes that this process holds, plus what else it could get. None for a GPU that is not here."""
    if device.type != "cpu":
        if not torch.cuda.is_available():
            return None
        found = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return min(found, _gpu_limit.get() or found)
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    found = psutil.virtual_memory().available // sharers + psutil.Process().memory_info().rss
    return min([found, *(limit // sharers for limit in _cgroup_limits())])


def _cgroup_limits() -> Iterator[int]:
    """The memory limits that a container or a scheduler has set, on this process's cgroup or on one above it."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _CGROUP_ROOT / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            # A container sees its own cgroup as the root, and not the rest of the path. No limit is written as "max".
            with suppress(OSError, ValueError):
                yield int((root / folder / name).read_text())


def free_bytes(device: torch.device) -> int:
    held = torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    return (capacity(device) or 0) - held


def cache_values(model: PreTrainedModel) -> int:
    """The keys and values that are cached for each token, if every block attends to all the tokens."""
    values = 0
    for block in block_configs(model.config):
        heads = getattr(block, "num_attention_heads", None)
        shared = getattr(block, "num_key_value_heads", None) or heads
        if isinstance(heads, int) and isinstance(shared, int) and heads:
            head_size = getattr(block, "head_dim", None) or model.get_input_embeddings().weight.shape[1] // heads
            values += 2 * shared * head_size
    return values


def channels_by_block(model: PreTrainedModel, targets: Sequence[Target], inputs: bool = True) -> list[int]:
    """How many values a token puts into and takes out of each block's targets. Activations are in proportion."""
    experts_per_token = largest_setting(model.config, "num_experts_per_tok") or largest_setting(
        model.config, "top_k_experts"
    )
    channels: Counter[int] = Counter()
    for target in targets:
        experts, rows, columns = target.stack_shape
        channels[target.block] += min(experts, experts_per_token or experts) * (rows + columns if inputs else rows)
    return list(channels.values())


def shortage(peaks: Peaks) -> str | None:
    """A sentence on the first device whose peak does not fit. None if all do."""
    for device, parts in peaks.items():
        if (most := capacity(device)) and parts.total() > most:
            return (
                f"The run needs about {gigabytes(parts.total())} on {device} ({largest_parts(parts)}), and only "
                f"{gigabytes(most)} can be had."
            )
    return None


def describe_peaks(peaks: Peaks) -> Iterator[str]:
    for device, parts in peaks.items():
        room = f" of {gigabytes(most)}" if (most := capacity(device)) else ""
        yield f"{device!s:13}about {gigabytes(parts.total())}{room}: {largest_parts(parts)}"


def largest_parts(parts: Counter[str]) -> str:
    return ", ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.most_common() if size >= 0.05e9)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def saved_bytes_by_block(
    model: PreTrainedModel, targets: Sequence[Target], value_bytes: int, length: int, device: torch.device
) -> list[int]:
    """The bytes that each block keeps for a backward pass, for each token of sequences with this length."""
    config, hidden_size = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1]
    is_unfused = device.type == "cuda" and torch.cuda.is_available() and not is_flash_attention_available()
    attention = 0
    if is_unfused or config._attn_implementation == "eager":  # its weights, queries, keys and values, in float32
        attention = 4 * ((largest_setting(config, "num_attention_heads") or 0) * length + 3 * hidden_size)
    norms = sum(_is_norm(module, hidden_size) for module in find_blocks(model)[targets[-1].block].modules())
    beside_targets = attention + max(0, norms - _USUAL_NORMS) * _NORM_BYTES * hidden_size
    return [int(_SAVED_PER_CHANNEL * value_bytes * each) + beside_targets for each in channels_by_block(model, targets)]


def _is_norm(module: nn.Module, hidden_size: int) -> bool:
    return getattr(getattr(module, "weight", None), "shape", None) == (hidden_size,)
