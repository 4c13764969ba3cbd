"""`bench_ladder`: how fast and how small each rung is on this machine."""

import gc
import os
import statistics
import time
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import BaseStreamer

from hf_ladder.attachment import attached
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import SpeedRow
from hf_ladder.loading.checkpoints import usable_device
from hf_ladder.loading.rungs import load_ladder
from hf_ladder.models.architecture import context_length
from hf_ladder.models.modes import swapped_generation_config
from hf_ladder.rung_names import RungName, either, find_rungs
from hf_ladder.utils.rounding import dtype_name
from hf_ladder.utils.seeds import keyed_generator

_SHORT_PROMPT, _LONG_PROMPT = 8, 512


def bench_ladder(
    family: str | os.PathLike[str],
    rungs: Sequence[RungName] | None = None,
    *,
    sparsities: Sequence[RungName] | None = None,
    new_tokens: int = 32,
    prompt_tokens: int | None = None,
    repeats: int = 3,
    device: str | None = None,
    dtype: torch.dtype | str | None = None,
    **options: Any,
) -> list[SpeedRow]:
    """Time batch-1 `generate` in stock transformers, as the row whose rung is None, and in each rung's sparse runtime.

    The two take turns, so that a busy spell on the machine slows both. `sparsities` means the same as `rungs`.
    Other keywords are `load_ladder`'s.
    """
    if new_tokens < 2 or repeats < 1 or (prompt_tokens is not None and prompt_tokens < 1):
        raise LadderError("new_tokens must be at least 2, and prompt_tokens and repeats at least 1.")
    options |= {"device_map": usable_device(device), "dtype": dtype or "auto"}
    dense = load_ladder(family, **options)
    rungs = find_rungs(either(rungs, sparsities), attached(dense).family.rungs)
    context = context_length(dense.config) or float("inf")
    length = prompt_tokens or int(min(_LONG_PROMPT, context - 1))
    if max(length + 1, _SHORT_PROMPT + new_tokens) > context:
        raise LadderError(f"The model's context is {context} tokens: lower prompt_tokens or new_tokens.")
    vocabulary = dense.get_input_embeddings().weight.shape[0]
    shape = (1, max(length, _SHORT_PROMPT))
    prompt = torch.randint(vocabulary, shape, generator=keyed_generator("bench")).to(dense.device)

    def trial(model: PreTrainedModel) -> tuple[float, float]:
        decoding = token_times(model, prompt[:, :_SHORT_PROMPT], new_tokens)
        return (new_tokens - 1) / (decoding[-1] - decoding[0]), token_times(model, prompt[:, :length], 1)[0]

    precision = dtype_name(dense.dtype)
    setup = f"Batch 1 in {precision} on {_hardware(dense.device)}, with a prompt of {length} tokens"
    rows, dense_trials = [], []
    trial(dense)
    for rung in rungs:
        model = load_ladder(family, rung, runtime="sparse", **options)
        trial(model)  # compiles the kernels
        pairs = [(trial(dense), trial(model)) for _ in range(repeats)]
        dense_trials += [theirs for theirs, _ in pairs]
        rows.append(_row(rung, model, [ours for _, ours in pairs], setup))
        del model
        gc.collect()
    return [_row(None, dense, dense_trials, setup), *rows]


def token_times(model: PreTrainedModel, prompt: Tensor, count: int) -> list[float]:
    """Seconds from the start of `generate` to each token. There is no end token to stop it."""
    clock = _Clock()
    with swapped_generation_config(model, GenerationConfig(max_new_tokens=count, use_cache=True)):
        model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock)
    return clock.times[1:]  # the first is the prompt's


class _Clock(BaseStreamer):
    """`generate` hands it each token on the CPU, so a GPU has been waited for. A logits processor would cost more."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self._began = time.perf_counter()

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter() - self._began)

    def end(self) -> None:
        pass


def _row(rung: RungName | None, model: PreTrainedModel, trials: list[tuple[float, float]], setup: str) -> SpeedRow:
    rates, prompts = zip(*trials, strict=True)
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    targets = attached(model).family.shapes
    return {
        "rung": rung,
        "sparsity": None if rung is None else model.ladder.sparsity,
        "tokens_per_second": statistics.median(rates),
        "prompt_seconds": statistics.median(prompts),
        "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        "target_bytes": sum(t.nbytes for name, t in tensors.items() if name.partition("_compressed.")[0] in targets),
        "setup": setup,
    }


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} threads of {torch.cpu.get_capabilities()['cpu_name']}"
