"""The loss of distillation, T² · KL(teacher ‖ student), in a form that autograd can go back through."""

from typing import Any

import torch
from torch import Tensor

from hf_ladder.losses.comparison import Predictions, chunks


def distillation_loss(student: Predictions, teacher: Predictions, temperature: float, counted: Tensor | None) -> Tensor:
    """The mean over the `counted` positions, or over all. Its gradient is taken here, so no logits need be kept."""
    if counted is not None:
        if not counted.any():
            return 0 * student.hidden.sum()
        student, teacher = student.at(counted), teacher.at(counted)
    positions = student.hidden.shape[:-1].numel()
    gradient = student.hidden.new_empty(positions, student.hidden.shape[-1])
    total = torch.zeros((), dtype=torch.float64, device=gradient.device)
    with torch.no_grad():
        for chunk in chunks(student, teacher, with_gradients=True, temperature=temperature):
            total += chunk.kl().sum(dtype=torch.float64)
            gradient[chunk.positions] = chunk.kl_gradient()
    loss = (total * temperature**2 / positions).float()
    return _PrecomputedGradient.apply(student.hidden, loss, gradient, temperature / positions)


class _PrecomputedGradient(torch.autograd.Function):
    """A loss whose gradient at `outputs` is already known to be `scale` times `gradient`."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, loss: Tensor, gradient: Tensor, scale: float) -> Tensor:
        ctx.gradient, ctx.scale = gradient.view_as(outputs), scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient, ctx.gradient = ctx.gradient, None
        return gradient.mul_(upstream * ctx.scale), None, None, None
