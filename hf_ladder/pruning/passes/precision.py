"""The model's predictions on all the rows, and a trial of where bfloat16 may stand in for float32."""

import logging
from dataclasses import dataclass, replace

import torch

from hf_ladder.losses.cheap_heads import BFLOAT16_TOLERANCE, first_rows, head_survives_bfloat16, in_bfloat16
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import find_head, pinned
from hf_ladder.losses.objective import Objective
from hf_ladder.pruning.passes.runner import Runner
from hf_ladder.pruning.passes.taps import Precision
from hf_ladder.pruning.passes.tracing import not_finite
from hf_ladder.utils.linalg import has_fast_bfloat16, is_finite

logger = logging.getLogger(__name__)


def predictions(runner: Runner) -> Predictions:
    """The model's predictions as it stands."""
    sample = runner.hidden(runner.rows[:1, :2])
    hidden = sample.new_zeros(*runner.rows.shape, sample.shape[-1])
    for batch in runner.batches():
        hidden[batch] = runner.hidden(runner.rows[batch])
        if not is_finite(hidden[batch]):
            raise not_finite(runner.model, runner.rows[batch])
        runner.count("predict", batch)
    return Predictions(pinned(find_head(runner.model)), runner.ranks.sum(hidden))


@dataclass(frozen=True)
class Bfloat16Use:
    """Where bfloat16 may stand in for float32."""

    precision: Precision = Precision()
    head: bool = False

    def apply(self, predicted: Predictions) -> Predictions:
        return replace(predicted, head=in_bfloat16(predicted.head, predicted.hidden)) if self.head else predicted


def try_bfloat16(runner: Runner, predicted: Predictions) -> Bfloat16Use:
    """Try bfloat16 on a few tokens. Some models, Pythia among them, do not survive it in the forward pass."""
    if not has_fast_bfloat16(runner.rows.device):
        return Bfloat16Use()
    if predicted.hidden.dtype != torch.float32:
        return Bfloat16Use(Precision(backward=torch.bfloat16))
    batch = first_rows(runner.rows)
    divergence = Objective(predicted.head, runner.rows, predicted)
    everywhere = Precision(torch.bfloat16, torch.bfloat16)
    in_blocks = divergence.mean([(batch, runner.hidden(runner.rows[batch], runner.taps(everywhere)))])
    logger.debug("KL from bfloat16 products in the blocks: %.2g.", in_blocks)
    precision = everywhere if in_blocks < BFLOAT16_TOLERANCE else Precision(backward=torch.bfloat16)
    return Bfloat16Use(precision, head_survives_bfloat16(predicted, runner.rows))
