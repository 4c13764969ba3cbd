"""Working on the caller's model and handing it back as it was."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from hf_ladder.models.placement import execution_devices
from hf_ladder.models.targets import Target
from hf_ladder.pruning.passes.taps import Locator, Precision, Taps
from hf_ladder.utils.tensor_store import Store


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
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients, with the modes and the random state put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    gpus = {device for device in execution_devices(model).values() if device.type == "cuda"}
    try:
        model.eval()
        with torch.random.fork_rng(gpus, device_type="cuda"), torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def without_hub_kernels(model: PreTrainedModel) -> Iterator[None]:
    """transformers puts kernels from the Hub into a model. One may lack a backward pass, or run on one device only."""
    with ExitStack() as undo:
        if getattr(model, "use_kernels", False):
            undo.callback(model.set_use_kernels, True, getattr(model, "kernel_config", None), model.kernels_mode)
            model.reset_kernels()
        yield


@contextmanager
def swapped_data(swaps: Sequence[tuple[Tensor, torch.device, torch.dtype]]) -> Iterator[None]:
    """Hold each tensor on another device or in another dtype. What is written to such a copy is gone on exit."""
    with ExitStack() as undo:
        for tensor, device, dtype in swaps:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.to(device, dtype)
        yield


@contextmanager
def without_autocast(model: nn.Module) -> Iterator[None]:
    """Undo for a while what accelerate does to `forward` for mixed precision."""
    with ExitStack() as undo:
        if "_original_forward" in vars(model):
            undo.callback(setattr, model, "forward", model.forward)
            vars(model)["forward"] = model._original_forward
        yield


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Most CPUs emulate 16-bit products, up to hundreds of times slower. On any device, float16 can overflow."""
    is_narrow = dtype == torch.float16 or (dtype == torch.bfloat16 and device.type == "cpu")
    return torch.float32 if is_narrow else dtype


def is_worked_on_a_copy(target: Target) -> bool:
    """On a GPU, the targets are most of the memory, so they are converted one product at a time."""
    return target.device.type == "cpu" and target.dtype != torch.float32


@contextmanager
def working_mode(model: PreTrainedModel, targets: Sequence[Target]) -> Iterator[None]:
    """Evaluation mode, in the `working_dtype`, with every product in a form that `Taps` can watch."""
    devices = execution_devices(model)
    staying = [target for target in targets if not is_worked_on_a_copy(target)]
    stays = {id(target.parameter) for target in staying}
    swaps = [
        (tensor, devices[id(tensor)], working_dtype(tensor.dtype, devices[id(tensor)]))
        for tensor in chain(model.parameters(), model.buffers())
        if id(tensor) not in stays
    ]
    fetched = [t for t in staying if t.parameter.device != t.device or working_dtype(t.dtype, t.device) != t.dtype]
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(without_hub_kernels(model))
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        if any(target.experts for target in targets):
            stack.callback(model.set_experts_implementation, model.get_experts_implementation())
            model.set_experts_implementation("eager")
        stack.enter_context(swapped_data(swaps))
        stack.enter_context(evaluation_mode(model))
        stack.enter_context(torch.autocast(model.device.type, enabled=False))
        if fetched:  # so that passes which are not ours, such as generation, get those weights as they need them
            stack.enter_context(Taps(Locator(fetched), Precision()))
        yield
