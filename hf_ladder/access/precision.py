"""A run's objectives, in the precision that this model and device allow."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..linalg import has_fast_bfloat16
from .heads import Head, LinearHead, find_head
from .objective import Objective, Reference
from .runner import Runner
from .statistics import require_finite
from .taps import Precision

logger = logging.getLogger(__name__)

#: The most KL, in nats a token, that bfloat16 products may add to a forward pass.
_TOLERANCE = 2e-3
_TRIAL_TOKENS = 256


def predictions(runner: Runner) -> Reference:
    """The model's predictions as it stands."""
    hidden = torch.cat([runner.hidden(runner.rows[batch]) for batch in runner.batches()])
    require_finite(hidden, "The model's activations")
    return Reference(find_head(runner.model), hidden)


@dataclass(frozen=True)
class Shortcuts:
    """Where bfloat16 may stand in for float32."""

    precision: Precision = Precision()
    head: bool = False

    def apply(self, predicted: Reference) -> Reference:
        return replace(predicted, head=_narrowed(predicted.head, predicted.hidden)) if self.head else predicted


def safe_shortcuts(runner: Runner, predicted: Reference) -> Shortcuts:
    """Try bfloat16 on a few tokens. Some models, Pythia among them, do not survive it in the forward pass."""
    if not has_fast_bfloat16(runner.rows.device):
        return Shortcuts()
    if predicted.hidden.dtype != torch.float32:
        return Shortcuts(Precision(backward=torch.bfloat16))
    batch = torch.arange(len(runner.rows))[: max(1, _TRIAL_TOKENS // runner.rows.shape[1])]
    divergence = Objective(predicted.head, runner.rows, predicted)
    narrow = Precision(torch.bfloat16, torch.bfloat16)
    in_blocks = divergence.mean([(batch, runner.hidden(runner.rows[batch], runner.taps(narrow)))])
    in_head = replace(divergence, head=_narrowed(predicted.head, predicted.hidden)).mean(
        [(batch, predicted.hidden[batch])]
    )
    logger.debug("KL from bfloat16 products: %.2g in the blocks, %.2g in the head.", in_blocks, in_head)
    return Shortcuts(narrow if in_blocks < _TOLERANCE else Precision(backward=torch.bfloat16), in_head < _TOLERANCE)


def _narrowed(head: Head, hidden: Tensor) -> Head:
    return head.narrowed(torch.bfloat16, hidden.mean((0, 1))) if isinstance(head, LinearHead) else head
