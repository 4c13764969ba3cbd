"""How much memory a device can give, and how much of it a model's cache of keys and values takes."""

import os
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def capacity(device: torch.device) -> int | None:
    """What this process holds, and what else it could get. None for a GPU that is not here."""
    if device.type != "cpu":
        if not torch.cuda.is_available():
            return None
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    found = psutil.virtual_memory().available // sharers + psutil.Process().memory_info().rss
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return found if limit == "max" else min(found, int(limit) // sharers)


def free_bytes(device: torch.device) -> int:
    held = torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
    return (capacity(device) or 0) - held


def cache_values(model: PreTrainedModel) -> int:
    """For each token, if every block attends to all the tokens. Many kinds of block need fewer."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None) or heads
    if not isinstance(heads, int) or not isinstance(shared, int) or not heads:
        return 0
    head_width = getattr(config, "head_dim", None) or model.get_input_embeddings().weight.shape[1] // heads
    return 2 * getattr(config, "num_hidden_layers", 0) * shared * head_width
