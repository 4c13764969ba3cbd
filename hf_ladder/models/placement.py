"""Models that accelerate has spread over several devices, or offloaded."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from accelerate.hooks import AlignDevicesHook
from accelerate.utils import named_module_tensors
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError


@contextmanager
def with_offloaded_weights(model: nn.Module) -> Iterator[None]:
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
    with with_offloaded_weights(model):
        return model.state_dict()


def embedding_table(model: PreTrainedModel) -> Tensor:
    """The input embeddings' values, even if they are offloaded or held as codes."""
    module = model.get_input_embeddings()
    with with_offloaded_weights(module):
        return module.weight[:].detach()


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


def head_device(model: PreTrainedModel) -> torch.device:
    return _device_of(model, model.get_output_embeddings())


def input_device(model: PreTrainedModel) -> torch.device:
    """Where token ids go. `model.device` says "meta" if the embeddings are offloaded."""
    return _device_of(model, model.get_input_embeddings())


def is_spread(model: PreTrainedModel) -> bool:
    """Whether a device map has put it on more than one device."""
    return len(set(getattr(model, "hf_device_map", {}).values())) > 1


def _device_of(model: PreTrainedModel, module: nn.Embedding | nn.Linear) -> torch.device:
    is_dispatched = hasattr(model, "_hf_hook") or hasattr(module, "_hf_hook")
    return execution_devices(model)[id(module.weight)] if is_dispatched else module.weight.device


def _hooks(module: nn.Module) -> list[AlignDevicesHook]:
    hook = getattr(module, "_hf_hook", None)
    return [each for each in getattr(hook, "hooks", [hook]) if isinstance(each, AlignDevicesHook)]


def _held_on_cpu(weights: Mapping[str, Tensor], name: str, prefix: str) -> Tensor:
    source = getattr(weights, "dataset", weights)
    key = getattr(weights, "prefix", "") + name
    held = getattr(source, "state_dict", source)
    if key not in held:
        raise LadderError(
            f"{prefix}.{name} is offloaded to disk, where a change to it would be lost. Give the device map enough "
            "CPU memory for what does not fit on the GPUs."
        )
    return held[key]
