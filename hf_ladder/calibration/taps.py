"""Watching, and speeding up, the products that a model takes with its target matrices.

Products are recognised by the memory of their weight and not by their module, so nothing is attached to the
model, and a transposed weight or one expert's slice of a parameter is recognised too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hf_ladder.models.targets import Part, Target
from hf_ladder.utils.linalg import MATMULS, matmul

#: Called with a target, the part of it that runs, and its inputs in the model's own shape.
InputObserver = Callable[[Target, Part, Tensor], None]
#: Called with a target and part, its inputs and the gradient at its outputs, one row per token. The weights have
#: been used by then, so the observer may change them.
GradientObserver = Callable[[Target, Part, Tensor, Tensor], None]


@dataclass(frozen=True)
class Precision:
    """The dtypes of the products. None is the model's own."""

    forward: torch.dtype | None = None
    backward: torch.dtype | None = None


class Locator:
    """Tells which matrices a tensor is. It holds only while the parameters keep their memory."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._places = {target.matrix[part].data_ptr(): (target, part) for target in targets for part in target.parts}

    def __call__(self, weight: Tensor) -> tuple[Target, Sequence[Part]] | None:
        """`weight` is (outputs, inputs), or a whole stack of those."""
        if (place := self._places.get(weight.data_ptr())) is None:
            return None
        target, part = place
        if _same_view(weight, target.matrix[part]):
            return target, [part]
        return (target, target.parts) if _same_view(weight, target.matrix) else None


class Taps(TorchFunctionMode):
    def __init__(self, locate: Locator, precision: Precision, on_input: InputObserver | None = None) -> None:
        super().__init__()
        self._locate = locate
        self._on_input = on_input
        self.precision = precision
        self.on_gradient: GradientObserver | None = None
        # Every product depends on this, so one backward pass reaches them all without weight gradients.
        self._anchor = torch.zeros((), requires_grad=True)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        product = None
        if func is torch.nn.functional.linear and len(args) > 1:
            product = self._product(args[0], args[1], args[2] if len(args) > 2 else (kwargs or {}).get("bias"))
        elif func is torch.addmm and not kwargs:
            product = self._product(args[1], args[2].mT, args[0])
        elif func in MATMULS and not kwargs and min(args[0].ndim, args[1].ndim) > 1:
            product = self._product(args[0], args[1].mT)
            if product is None and (flipped := self._product(args[1].mT, args[0])) is not None:
                product = flipped.mT
        return func(*args, **(kwargs or {})) if product is None else product

    def backward(self, output: Tensor, gradient: Tensor, observer: GradientObserver, again: bool = False) -> None:
        """Send `gradient` back from `output`. With `again`, the graph is kept for another pass."""
        self.on_gradient = observer
        torch.autograd.grad(output, self._anchor, gradient.to(output.dtype), retain_graph=again)

    def _product(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if (found := self._locate(weight)) is None:
            return None
        target, parts = found
        if weight.ndim == 2:
            return self._multiply(target, parts[0], inputs, bias)
        if inputs.shape[:-2] != weight.shape[:1]:
            return None
        return torch.stack(
            [self._multiply(target, part, tokens, None) for part, tokens in zip(parts, inputs, strict=True)]
        )

    def _multiply(self, target: Target, part: Part, inputs: Tensor, bias: Tensor | None) -> Tensor:
        if self._on_input:
            self._on_input(target, part, inputs)
        return _Product.apply(inputs, bias, self._anchor, target, part, self)


def _same_view(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and all(
        size == 1 or one == other for size, one, other in zip(first.shape, first.stride(), second.stride(), strict=True)
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, bias: Tensor | None, anchor: Tensor, target: Target, part: Part, taps: Taps
    ) -> Tensor:
        dtype = taps.precision.forward or inputs.dtype
        tokens = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
        ctx.target, ctx.part, ctx.taps, ctx.shape = target, part, taps, inputs.shape
        ctx.save_for_backward(tokens)
        outputs = matmul(tokens, target.matrix[part].to(tokens.device).to(dtype).T).to(inputs.dtype)
        if bias is not None:
            outputs += bias
        return outputs.view(*inputs.shape[:-1], outputs.shape[1]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dtype = ctx.taps.precision.backward or gradient.dtype
        tokens = gradient.reshape(-1, gradient.shape[-1]).to(dtype)
        upstream = None
        if ctx.needs_input_grad[0]:
            weight = ctx.target.matrix[ctx.part].to(tokens.device).to(dtype)
            upstream = matmul(tokens, weight).to(gradient.dtype).view(ctx.shape)
        ctx.taps.on_gradient(ctx.target, ctx.part, ctx.saved_tensors[0].to(dtype), tokens)
        return upstream, None, torch.zeros(()), None, None, None
