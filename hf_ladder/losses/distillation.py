"""T² · KL(teacher ‖ student), with logits made a few tokens at a time."""

from typing import Any

import torch
from torch import Tensor

from hf_ladder.losses.heads import LinearHead, chunks
from hf_ladder.losses.held_out import Predictions, divergences
from hf_ladder.losses.objective import Reference


def distillation_loss(student: Predictions, teacher: Reference, temperature: float, counted: Tensor | None) -> Tensor:
    """The mean over the `counted` positions, or over all. Its gradient is taken here, so no logits need be kept."""
    if counted is not None:
        if not counted.any():
            return 0 * student.outputs.sum()
        student = Predictions(student.head, student.outputs[counted][None])
        teacher = Reference(teacher.head, teacher.hidden[counted][None])
    loss, gradient = _loss_and_gradient(student, teacher, temperature)
    return _Known.apply(student.outputs, loss, gradient, temperature / len(gradient))


@torch.no_grad()
def _loss_and_gradient(student: Predictions, teacher: Reference, temperature: float) -> tuple[Tensor, Tensor]:
    hidden = teacher.hidden.flatten(0, 1)
    gradient = student.outputs.new_empty(len(hidden), student.outputs.shape[-1])
    total = torch.zeros((), dtype=torch.float64, device=hidden.device)
    for chunk in chunks(len(hidden), teacher.head.width, hidden.device):
        ours, theirs = student.logits(chunk), teacher.head.logits(hidden[chunk])
        if temperature != 1:
            ours, theirs = ours / temperature, theirs.div_(temperature)
        goal = theirs.softmax(-1)
        total += divergences(ours.log_softmax(-1), theirs, goal).sum(dtype=torch.float64)
        residual = ours.softmax(-1).sub_(goal)
        gradient[chunk] = student.head.pull_back(residual) if isinstance(student.head, LinearHead) else residual
    return (total * temperature**2 / len(hidden)).float(), gradient


class _Known(torch.autograd.Function):
    """A loss whose gradient at `outputs` is already known to be `scale` times `gradient`."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, loss: Tensor, gradient: Tensor, scale: float) -> Tensor:
        ctx.gradient, ctx.scale = gradient.view_as(outputs), scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient, ctx.gradient = ctx.gradient, None
        return gradient.mul_(upstream * ctx.scale), None, None, None
