"""The state that the caller's model is in while it is pruned."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.calibration.taps import Locator, Precision, Taps
from hf_ladder.models.modes import borrowed, running_experts, without_side_effects, working_dtype
from hf_ladder.models.placement import execution_devices
from hf_ladder.models.targets import Target
from hf_ladder.utils.linalg import has_fast_bfloat16

#: With more target weights than this, a CPU's memory is scarcer than its time.
LARGE_FOR_A_CPU = 300_000_000


def is_large_for_a_cpu(targets: Sequence[Target]) -> bool:
    return sum(target.size for target in targets if target.device.type == "cpu") > LARGE_FOR_A_CPU


def changed_in_place(targets: Sequence[Target]) -> list[Target]:
    """List the targets whose own memory a run writes to. The others are worked on as float32 copies."""
    return [target for target in targets if not _is_worked_on_a_copy(target)]


def _is_worked_on_a_copy(target: Target) -> bool:
    """The targets are most of the memory, so they get a float32 copy only where every product would convert them."""
    if target.device.type != "cpu" or target.dtype == torch.float32:
        return False
    return target.dtype != torch.bfloat16 or not has_fast_bfloat16(target.device)


@contextmanager
def working_mode(model: PreTrainedModel, targets: Sequence[Target]) -> Iterator[None]:
    """Hold the model in evaluation mode and its `working_dtype`, with products in a form that `Taps` can watch."""
    devices = execution_devices(model)
    staying = changed_in_place(targets)
    staying_ids = {id(target.parameter) for target in staying}

    def convert(tensor: Tensor) -> Tensor:
        device = devices[id(tensor)]
        return tensor if id(tensor) in staying_ids else tensor.to(device, working_dtype(tensor.dtype, device))

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(borrowed(model, convert))
        model.requires_grad_(False)
        if any(target.experts for target in targets):
            stack.enter_context(running_experts(model, "eager"))
        stack.enter_context(without_side_effects(model))
        stack.enter_context(torch.autocast(model.device.type, enabled=False))
        # Passes that are not ours, such as generation, must get these weights as they need them too.
        if converted_on_use := list(filter(_is_converted_on_use, staying)):
            are_bfloat16 = all(target.dtype == torch.bfloat16 for target in converted_on_use)
            stack.enter_context(Taps(Locator(converted_on_use), Precision(torch.bfloat16 if are_bfloat16 else None)))
        yield


def _is_converted_on_use(target: Target) -> bool:
    is_offloaded = target.parameter.device != target.device
    return is_offloaded or working_dtype(target.dtype, target.device) != target.dtype
