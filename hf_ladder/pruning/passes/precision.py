"""A run's objectives, in the precision that this model and device allow."""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_ladder.losses.heads import Head, LinearHead, find_head
from hf_ladder.losses.objective import Objective, Reference
from hf_ladder.pruning.passes.runner import Runner
from hf_ladder.pruning.passes.statistics import is_finite
from hf_ladder.pruning.passes.taps import Precision
from hf_ladder.pruning.passes.tracing import not_finite
from hf_ladder.utils.linalg import has_fast_bfloat16

logger = logging.getLogger(__name__)

#: The most KL, in nats a token, that bfloat16 products may add to a forward pass.
_TOLERANCE = 2e-3
_TRIAL_TOKENS = 256


def predictions(runner: Runner) -> Reference:
    """The model's predictions as it stands."""
    sample = runner.hidden(runner.rows[:1, :2])
    hidden = sample.new_zeros(*runner.rows.shape, sample.shape[-1])
    for batch in runner.batches():
        hidden[batch] = runner.hidden(runner.rows[batch])
        if not is_finite(hidden[batch]):
            raise not_finite(runner.model, runner.rows[batch])
        runner.count("predict", batch)
    return Reference(find_head(runner.model), runner.ranks.sum(hidden))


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
    batch = _trial_rows(runner.rows)
    divergence = Objective(predicted.head, runner.rows, predicted)
    narrow = Precision(torch.bfloat16, torch.bfloat16)
    in_blocks = divergence.mean([(batch, runner.hidden(runner.rows[batch], runner.taps(narrow)))])
    logger.debug("KL from bfloat16 products in the blocks: %.2g.", in_blocks)
    precision = narrow if in_blocks < _TOLERANCE else Precision(backward=torch.bfloat16)
    return Shortcuts(precision, head_survives_bfloat16(predicted, runner.rows))


def head_survives_bfloat16(predicted: Reference, rows: Tensor) -> bool:
    if predicted.hidden.dtype != torch.float32 or not has_fast_bfloat16(predicted.hidden.device):
        return False
    # The narrow head is least exact far from the usual input, so the row that strays furthest is tried too.
    hidden = predicted.hidden
    furthest = torch.stack([(row - hidden[0].mean(0)).square().mean() for row in hidden]).argmax()
    batch = torch.cat([_trial_rows(rows), furthest[None].cpu()])
    divergence = Objective(_narrowed(predicted.head, predicted.hidden), rows, predicted)
    return divergence.mean([(batch, predicted.hidden[batch])]) < _TOLERANCE


def _trial_rows(rows: Tensor) -> Tensor:
    return torch.arange(len(rows))[: max(1, _TRIAL_TOKENS // rows.shape[1])]


def _narrowed(head: Head, hidden: Tensor) -> Head:
    # A dense model may be in a narrow dtype already.
    if isinstance(head, LinearHead) and hidden.dtype == torch.float32:
        return head.narrowed(torch.bfloat16, hidden.mean((0, 1)))
    return head
