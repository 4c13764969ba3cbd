"""Reading and writing the parameters of a model that a Trainer may have wrapped or sharded."""

import re

import torch
from accelerate.state import AcceleratorState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import TrainingArguments

from hf_ladder.errors import LadderError

_WRAPPERS = re.compile(r"^base_model\.model\.|(_orig_mod|_checkpoint_wrapped_module|base_layer)\.")


def check_strategy(accelerator_state: AcceleratorState) -> None:
    """Refuse any strategy but DDP and FSDP2, since only those leave each parameter a tensor of its own shape."""
    fsdp = getattr(accelerator_state, "fsdp_plugin", None)
    if accelerator_state.distributed_type == "DEEPSPEED" or (fsdp is not None and fsdp.fsdp_version != 2):
        raise LadderError("Masks cannot be kept under DeepSpeed or FSDP1: use DDP or FSDP2.")
    if fsdp is not None and fsdp.cpu_ram_efficient_loading:
        raise LadderError("Every process needs the whole family: turn fsdp_cpu_ram_efficient_loading off.")


def is_sharded(args: TrainingArguments) -> bool:
    """Whether a Trainer will use FSDP. It can be asked before there is one."""
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def parameters_at_rest(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that the optimiser updates, under the names that they had before any wrapping."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return {_WRAPPERS.sub("", name): parameter for name, parameter in model.named_parameters()}


def whole(tensor: Tensor) -> Tensor:
    """Gather a tensor that may be sharded. All the processes must ask together."""
    return tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor.detach()


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """This process's part, to change in place."""
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()


def local_part(value: Tensor, like: Tensor) -> Tensor:
    """The part of a whole `value` that lines up with `local(like)`."""
    if isinstance(like, DTensor):
        value = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None).to_local()
    return value.to(local(like).device)


def assign(tensor: Tensor, value: Tensor) -> None:
    local(tensor).copy_(local_part(value, tensor))
