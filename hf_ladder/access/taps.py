"""Watching, and speeding up, the products that a model takes with its target matrices.

Products are recognised by their weight and not by their module, so nothing is attached to the model, and
a layer that multiplies in another way needs only another case in `_operands`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..linalg import matmul
from .targets import Target

#: Called with a target and its inputs, in the model's own shape.
InputObserver = Callable[[Target, Tensor], None]
#: Called with a target, its inputs and the gradient at its outputs, one row per token. The weights have
#: been used by then, so the observer may change them.
GradientObserver = Callable[[Target, Tensor, Tensor], None]


@dataclass(frozen=True)
class Precision:
    """The dtypes of the products. None is the model's own."""

    forward: torch.dtype | None = None
    backward: torch.dtype | None = None


class Taps(TorchFunctionMode):
    def __init__(self, targets: Sequence[Target], precision: Precision, on_input: InputObserver | None = None) -> None:
        super().__init__()
        self._targets = {id(target.parameter): target for target in targets}
        self._on_input = on_input
        self.precision = precision
        self.on_gradient: GradientObserver | None = None
        # Every product depends on this, so one backward pass reaches them all without weight gradients.
        self._anchor = torch.zeros((), device=targets[0].parameter.device, requires_grad=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = None if kwargs else _operands(func, args)
        if operands is None or id(operands[1]) not in self._targets:
            return func(*args, **(kwargs or {}))
        inputs, weight, bias = operands
        target = self._targets[id(weight)]
        if self._on_input:
            self._on_input(target, inputs)
        return _Product.apply(inputs, bias, self._anchor, target, self)

    def backward(self, output: Tensor, gradient: Tensor, observer: GradientObserver, again: bool = False) -> None:
        """Send `gradient` back from `output`. With `again`, the graph is kept for another pass."""
        self.on_gradient = observer
        torch.autograd.grad(output, self._anchor, gradient.to(output.dtype), retain_graph=again)


def _operands(func: Any, args: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """(inputs, weight, bias), if the call is a linear layer's product."""
    if func is torch.nn.functional.linear:
        return args[0], args[1], args[2] if len(args) > 2 else None
    if func is torch.addmm:
        return args[1], args[2], args[0]
    return None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, anchor: Tensor, target: Target, taps: Taps) -> Tensor:
        dtype = taps.precision.forward or inputs.dtype
        rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
        ctx.target, ctx.taps, ctx.shape = target, taps, inputs.shape
        ctx.save_for_backward(rows)
        outputs = matmul(rows, target.matrix.to(dtype).T).to(inputs.dtype)
        if bias is not None:
            outputs += bias
        return outputs.view(*inputs.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dtype = ctx.taps.precision.backward or gradient.dtype
        rows = gradient.reshape(-1, gradient.shape[-1]).to(dtype)
        upstream = None
        if ctx.needs_input_grad[0]:
            upstream = matmul(rows, ctx.target.matrix.to(dtype)).to(gradient.dtype).view(ctx.shape)
        ctx.taps.on_gradient(ctx.target, ctx.saved_tensors[0].to(dtype), rows)
        return upstream, None, gradient.new_zeros((), dtype=torch.float32), None, None
