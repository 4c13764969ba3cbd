"""T² · KL(teacher ‖ student), with logits made a few tokens at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..access.heads import LinearHead, chunks
from ..access.objective import Reference


@dataclass(frozen=True)
class Predictions:
    """The student's: its head and that head's inputs or, with no head, its logits."""

    head: LinearHead | None
    outputs: Tensor

    @property
    def vocabulary(self) -> int:
        return self.outputs.shape[-1] if self.head is None else self.head.width

    def logits(self, chunk: slice) -> Tensor:
        outputs = self.outputs.detach().flatten(0, 1)[chunk]
        return outputs.float() if self.head is None else self.head.logits(outputs)


def distillation_loss(student: Predictions, teacher: Reference, temperature: float) -> Tensor:
    """The mean over all positions. Its gradient is taken here, so that no chunk's logits need to be kept."""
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
        total += _divergence(ours.log_softmax(-1), theirs, goal)
        residual = ours.softmax(-1).sub_(goal)
        gradient[chunk] = residual if student.head is None else student.head.pull_back(residual)
    return (total * temperature**2 / len(hidden)).float(), gradient


def held_out_sums(student: Predictions, ids: Tensor, teacher: Reference | None = None) -> Tensor:
    """The summed log-loss of the next tokens and, given the teacher, the summed KL from it."""
    labels = ids.roll(-1, 1).flatten()
    has_next = (torch.arange(ids.numel(), device=ids.device) + 1) % ids.shape[1] != 0
    sums = torch.zeros(2, dtype=torch.float64, device=ids.device)
    for chunk in chunks(len(labels), student.vocabulary, ids.device):
        predicted = student.logits(chunk).log_softmax(-1)
        sums[0] -= predicted.gather(1, labels[chunk, None])[has_next[chunk]].sum(dtype=torch.float64)
        if teacher is not None:
            theirs = teacher.head.logits(teacher.hidden.flatten(0, 1)[chunk])
            sums[1] += _divergence(predicted, theirs, theirs.softmax(-1))
    return sums


def _divergence(log_predicted: Tensor, logits: Tensor, goal: Tensor) -> Tensor:
    return logits.log_softmax(-1).sub_(log_predicted).mul_(goal).sum(-1).sum(dtype=torch.float64)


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
