"""Working on the caller's model and handing it back as it was."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from ..store import Store
from .targets import Target


@contextmanager
def restored_on_failure(targets: Sequence[Target], backup: Store) -> Iterator[None]:
    """Put the targets' weights back after any exception, Ctrl-C included."""
    for target in targets:
        backup[target.name] = {"weight": target.parameter.data.to("cpu", copy=True)}
    try:
        yield
    except BaseException:
        for target in targets:
            target.parameter.data.copy_(backup[target.name]["weight"])
        raise
    finally:
        backup.clear()


@contextmanager
def swapped_generation_config(model: PreTrainedModel, settings: GenerationConfig) -> Iterator[None]:
    own_settings, model.generation_config = model.generation_config, settings
    try:
        yield
    finally:
        model.generation_config = own_settings


@contextmanager
def working_mode(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, no gradients for weights, and the random state put back afterwards.

    On a CPU, 16-bit tensors are swapped for float32 copies: most processors emulate their products, up to
    hundreds of times slower. What is written to such a copy is gone on exit.
    """
    modes = [(module, module.training) for module in model.modules()]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    narrow = [
        (tensor, tensor.data)
        for tensor in chain(model.parameters(), model.buffers())
        if tensor.is_cpu and tensor.dtype in (torch.float16, torch.bfloat16)
    ]
    device = next(model.parameters()).device
    try:
        model.eval().requires_grad_(False)
        for tensor, data in narrow:
            tensor.data = data.float()
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        for tensor, data in narrow:
            tensor.data = data
        for parameter in trainable:
            parameter.requires_grad_(True)
        for module, training in modes:
            module.training = training
