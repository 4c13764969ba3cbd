"""Masking a model's weights as it runs, so that it can be trained through a mask."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.models.architecture import find_blocks
from hf_ladder.models.modes import working_dtype
from hf_ladder.utils.bits import unpack


class _Recipe(NamedTuple):
    """How to make again a view of weight × mask that the backward pass needs."""

    weight: Tensor
    bits: Tensor | None
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class Masker:
    """Has each target read as weight × mask, so that a masked weight has neither an effect nor a gradient.

    While a block or a layer runs, the product shadows the parameter as a plain attribute. The parameters and their
    names stay as they are, which DDP, FSDP and checkpoints rely on, and a recomputed block is masked again.

    The product has the `working_dtype`, so a 16-bit weight is converted only while it is used. For a weight that is
    given no mask, that is all that happens.

    With `recomputes`, the backward pass makes each product afresh. Kept, they would add up to another whole model.
    """

    def __init__(self, model: PreTrainedModel, names: Collection[str], recomputes: bool) -> None:
        self._recomputes = recomputes
        #: The weight and the mask behind each product that is in use, by its address.
        self._factors: dict[int, tuple[Tensor, Tensor | None]] = {}
        wanted = {id(model.get_parameter(name)): name for name in names}
        self._places: dict[nn.Module, list[tuple[nn.Module, str, str]]] = defaultdict(list)
        for block in find_blocks(model):
            for owner in block.modules():
                for attribute, parameter in owner.named_parameters(recurse=False):
                    if id(parameter) not in wanted:
                        continue
                    # A block may read a layer's weight without calling it, and a layer may be recomputed alone.
                    for module in {block, owner}:
                        self._places[module].append((owner, attribute, wanted[id(parameter)]))
        self._shadows: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)

    @contextmanager
    def masking(self, bits: Mapping[str, Tensor]) -> Iterator[None]:
        """Apply packed masks meanwhile. The backward pass belongs inside too, since it may run the blocks again."""
        with ExitStack() as hooks:
            for module in self._places:
                hooks.enter_context(module.register_forward_pre_hook(partial(self._cover, bits.get)))
                hooks.enter_context(module.register_forward_hook(self._uncover, always_call=True))
                hooks.callback(self._uncover, module)
            if self._recomputes:
                hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            yield

    def _cover(self, bits: Callable[[str], Tensor | None], module: nn.Module, args: object) -> None:
        for owner, attribute, name in self._places[module]:
            if attribute not in vars(owner):
                weight = getattr(owner, attribute)
                vars(owner)[attribute] = _Masked.apply(weight, bits(name))
                self._factors[vars(owner)[attribute].data_ptr()] = weight, bits(name)
                self._shadows[module].append((owner, attribute))

    def _uncover(self, module: nn.Module, *_: object) -> None:
        for owner, attribute in self._shadows.pop(module, ()):
            del self._factors[vars(owner).pop(attribute).data_ptr()]

    def _pack(self, tensor: Tensor) -> Tensor | _Recipe:
        factors = self._factors.get(tensor.untyped_storage().data_ptr())
        if factors is None:
            return tensor.detach()
        return _Recipe(*factors, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _unpack(packed: Tensor | _Recipe) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    return _times_mask(packed.weight.detach(), packed.bits).as_strided(packed.shape, packed.stride, packed.offset)


class _Masked(torch.autograd.Function):
    """Weight × mask. It keeps a bit for each weight until the backward pass, where autograd would keep a byte."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bits: Tensor | None) -> Tensor:
        ctx.bits = bits
        return _times_mask(weight, bits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _times_mask(gradient, ctx.bits), None


def _times_mask(tensor: Tensor, bits: Tensor | None) -> Tensor:
    dtype = working_dtype(tensor.dtype, tensor.device)
    if bits is None:
        return tensor.to(dtype, copy=True)
    return unpack(bits.to(tensor.device), tensor.shape).view(torch.uint8).to(dtype).mul_(tensor)
