"""The model that is trained: lent by the caller, held in float32, and masked as it runs."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.models.architecture import find_blocks
from hf_ladder.models.modes import without_hub_kernels
from hf_ladder.utils.bits import unpack

_NOISE = re.compile(r"dropout|layerdrop|jitter_noise")


@contextmanager
def lent(model: PreTrainedModel, trained: Collection[str], device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Yield the model's own parameters, while it holds float32 copies. On exit, it is as it was.

    In a 16-bit dtype most updates would be rounded away. Dropout is off: the teacher has none to imitate.
    """
    with without_hub_kernels(model), ExitStack() as undo:
        own = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            undo.callback(_give_back, tensor, own.get(name, tensor.data), tensor.device, tensor.requires_grad)
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            tensor.data = tensor.data.to(device, dtype, copy=name in trained)
            tensor.requires_grad_(name in trained)
        # Trainer also leaves modules in training mode, with checkpointing on and autocast around the model.
        for holder in (*model.modules(), model.config, model.config.get_text_config()):
            undo.callback(_restore, vars(holder), dict(vars(holder)))
            for name, value in list(vars(holder).items()):
                is_rate = _NOISE.search(name) or (name == "p" and isinstance(holder, nn.Dropout))
                if is_rate and type(value) is float:
                    vars(holder)[name] = 0.0
        model._require_grads_hooks = []
        undo.callback(model.disable_input_require_grads)
        yield own


def _give_back(tensor: Tensor, data: Tensor, device: torch.device, requires_grad: bool) -> None:
    tensor.grad = None
    tensor.data = data.to(device)
    tensor.requires_grad_(requires_grad)


def _restore(settings: dict[str, Any], earlier: dict[str, Any]) -> None:
    settings.clear()
    settings.update(earlier)


def detached_copy(model: PreTrainedModel) -> PreTrainedModel:
    """For FSDP, which changes a model for good."""
    return copy.deepcopy(model, {id(model.ladder): None})


class Masker:
    """Has each target read as weight × mask, so that a masked weight has neither an effect nor a gradient.

    While a block or a layer runs, the product shadows the parameter as a plain attribute. The parameters and their
    names stay as they are, which DDP, FSDP and checkpoints rely on, and a recomputed block is masked again.

    With `recomputes`, the backward pass makes each product afresh. Kept, they would add up to the whole model that
    FSDP has sharded.
    """

    def __init__(self, model: PreTrainedModel, names: Collection[str], recomputes: bool) -> None:
        self._recomputes = recomputes
        #: The weight and the mask behind each product that is in use, by its address.
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}
        wanted = {id(model.get_parameter(name)): name for name in names}
        self._places: dict[nn.Module, list[tuple[nn.Module, str, str]]] = defaultdict(list)
        for block in find_blocks(model):
            for owner in block.modules():
                for attribute, parameter in owner.named_parameters(recurse=False):
                    # A block may read a layer's weight without calling it, and a layer may be recomputed alone.
                    for module in {block, owner} if id(parameter) in wanted else ():
                        self._places[module].append((owner, attribute, wanted[id(parameter)]))
        self._shadows: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)

    @contextmanager
    def masking(self, bits: Mapping[str, Tensor]) -> Iterator[None]:
        """The backward pass belongs inside too: under checkpointing it runs the blocks again."""
        with ExitStack() as hooks:
            for module in self._places:
                hooks.enter_context(module.register_forward_pre_hook(partial(self._cover, bits.__getitem__)))
                hooks.enter_context(module.register_forward_hook(self._uncover, always_call=True))
                hooks.callback(self._uncover, module)
            if self._recomputes:
                hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            yield

    def _cover(self, bits: Callable[[str], Tensor], module: nn.Module, args: Any) -> None:
        for owner, attribute, name in self._places[module]:
            if attribute not in vars(owner):
                weight = getattr(owner, attribute)
                vars(owner)[attribute] = _Masked.apply(weight, bits(name))
                self._factors[vars(owner)[attribute].data_ptr()] = weight, bits(name)
                self._shadows[module].append((owner, attribute))

    def _uncover(self, module: nn.Module, *_: Any) -> None:
        for owner, attribute in self._shadows.pop(module, ()):
            del self._factors[vars(owner).pop(attribute).data_ptr()]

    def _pack(self, tensor: Tensor) -> Any:
        factors = self._factors.get(tensor.untyped_storage().data_ptr())
        return (
            tensor.detach() if factors is None else (*factors, tensor.shape, tensor.stride(), tensor.storage_offset())
        )


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    weight, bits, *geometry = packed
    return _times_mask(weight.detach(), bits).as_strided(*geometry)


class _Masked(torch.autograd.Function):
    """Keeps a bit for each weight until the backward pass, not a byte."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bits: Tensor) -> Tensor:
        ctx.bits = bits
        return _times_mask(weight, bits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _times_mask(gradient, ctx.bits), None


def _times_mask(tensor: Tensor, bits: Tensor) -> Tensor:
    return unpack(bits.to(tensor.device), tensor.shape).view(torch.uint8).to(tensor.dtype).mul_(tensor)
