"""Models that accelerate has spread over several devices, or offloaded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook
from accelerate.utils import named_module_tensors
from torch import Tensor, nn

from hf_ladder.errors import LadderError


@contextmanager
def materialised(model: nn.Module) -> Iterator[None]:
    """Put offloaded weights back in their modules, on the CPU. They share memory with accelerate's copies."""
    parameters: dict[int, nn.Parameter] = {}
    with ExitStack() as undo:
        for prefix, module in model.named_modules():
            for hook in (hook for hook in _hooks(module) if hook.offload):
                undo.callback(setattr, hook, "offload", True)
                hook.offload = False
                for name, stand_in in list(named_module_tensors(module, recurse=hook.place_submodules)):
                    if not stand_in.is_meta:
                        continue
                    value = _held_on_cpu(hook.weights_map, name, prefix)
                    path, _, attribute = name.rpartition(".")
                    owner = module.get_submodule(path)
                    if isinstance(stand_in, nn.Parameter):
                        value = parameters.setdefault(value.data_ptr(), nn.Parameter(value, stand_in.requires_grad))
                    undo.callback(setattr, owner, attribute, stand_in)
                    setattr(owner, attribute, value)
        yield


def real_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with the offloaded tensors themselves: writing to one changes the model."""
    with materialised(model):
        return model.state_dict()


def execution_devices(module: nn.Module, inherited: torch.device | None = None) -> dict[int, torch.device]:
    """Where each parameter and buffer is used, by its id."""
    for hook in _hooks(module):
        if hook.execution_device is not None:
            inherited = torch.empty(0, device=hook.execution_device).device
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    devices = {id(tensor): inherited or tensor.device for tensor in tensors}
    for child in module.children():
        devices |= execution_devices(child, inherited)
    return devices


def head_device(model: Any) -> torch.device:
    return _device_of(model, model.get_output_embeddings())


def input_device(model: Any) -> torch.device:
    """Where token ids go. `model.device` says "meta" if the embeddings are offloaded."""
    return _device_of(model, model.get_input_embeddings())


def _device_of(model: Any, module: Any) -> torch.device:
    is_dispatched = hasattr(model, "_hf_hook") or hasattr(module, "_hf_hook")
    return execution_devices(model)[id(module.weight)] if is_dispatched else module.weight.device


def _hooks(module: nn.Module) -> list[AlignDevicesHook]:
    hook = getattr(module, "_hf_hook", None)
    return [each for each in getattr(hook, "hooks", [hook]) if isinstance(each, AlignDevicesHook)]


def _held_on_cpu(weights: Any, name: str, prefix: str) -> Tensor:
    source, key = getattr(weights, "dataset", weights), getattr(weights, "prefix", "") + name
    held = getattr(source, "state_dict", source)
    if key not in held:
        raise LadderError(
            f"{prefix}.{name} is offloaded to disk, where a change to it would be lost. Give the device map enough "
            "CPU memory for what does not fit on the GPUs."
        )
    return held[key]
