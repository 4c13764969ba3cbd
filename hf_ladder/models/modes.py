"""Borrowing the caller's model, and handing it back as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from hf_ladder.models.placement import execution_devices


@contextmanager
def swapped_generation_config(model: PreTrainedModel, settings: GenerationConfig) -> Iterator[None]:
    own_settings, model.generation_config = model.generation_config, settings
    try:
        yield
    finally:
        model.generation_config = own_settings


@contextmanager
def borrowed(
    model: PreTrainedModel, convert: Callable[[Tensor], Tensor], wait_on_cpu: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Hold the model in evaluation mode, with each of its tensors as `convert` returns it.

    On exit the modes and the `requires_grad` flags are as they were, and what was written to a copy is gone.

    Args:
        convert: gives a tensor in another dtype or on another device, or the tensor itself to leave it.
        wait_on_cpu: keep the model's own tensors off the GPU meanwhile.

    Yields:
        The model's own tensors, by name.
    """
    with _without_hub_kernels(model), ExitStack() as undo:
        own = {}
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            own[name] = tensor.data.cpu() if wait_on_cpu else tensor.data
            undo.callback(_restore_flag, tensor, tensor.requires_grad)
            with torch.no_grad():
                converted = convert(tensor)
            if converted is not tensor:
                undo.callback(_restore_data, tensor, own[name], tensor.device)
                tensor.data = converted
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield own


@contextmanager
def holding(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give some of a model's tensors other values for a while. Whatever shares their own memory is untouched."""
    with ExitStack() as undo:
        for tensor, value in values.items():
            if value.data_ptr() != tensor.data_ptr() and not tensor.is_meta:
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = value.to(tensor.device, tensor.dtype)
        yield


def _restore_data(tensor: Tensor, data: Tensor, device: torch.device) -> None:
    tensor.data = data.to(device)


def _restore_flag(tensor: Tensor, requires_grad: bool) -> None:
    if tensor.requires_grad != requires_grad:  # on a tensor that was made in inference mode, it cannot be set
        tensor.requires_grad_(requires_grad)


@contextmanager
def without_side_effects(model: nn.Module) -> Iterator[None]:
    """Turn gradients off, and put the caller's random state back afterwards."""
    gpus = {device for device in execution_devices(model).values() if device.type == "cuda"}
    with torch.random.fork_rng(gpus, device_type="cuda"), torch.no_grad():
        yield


@contextmanager
def _without_hub_kernels(model: PreTrainedModel) -> Iterator[None]:
    """Take the Hub's kernels out of a model for a while. One may lack a backward pass, or run on one device only."""
    with ExitStack() as undo:
        if getattr(model, "use_kernels", False):
            undo.callback(model.set_use_kernels, True, getattr(model, "kernel_config", None), model.kernels_mode)
            model.reset_kernels()
        yield


@contextmanager
def running_experts(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(model.set_experts_implementation, model.get_experts_implementation())
        model.set_experts_implementation(implementation)
        yield


def without_expert_copies(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Run experts by grouped products. On a GPU, "auto" may copy an expert for each token, which takes gigabytes."""
    is_auto = "auto" in model.get_experts_implementation().values()
    return running_experts(model, "grouped_mm") if is_auto else nullcontext()


@contextmanager
def without_autocast(model: nn.Module) -> Iterator[None]:
    """Undo for a while what accelerate does to `forward` for mixed precision."""
    with ExitStack() as undo:
        if "_original_forward" in vars(model):
            undo.callback(setattr, model, "forward", model.forward)
            vars(model)["forward"] = model._original_forward
        yield


def working_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype to multiply in. Most CPUs emulate 16-bit products, far more slowly, and float16 can overflow."""
    needs_float32 = dtype == torch.float16 or (dtype == torch.bfloat16 and device.type == "cpu")
    return torch.float32 if needs_float32 else dtype
