"""The model's predictions on all the rows, and a trial of where bfloat16 may stand in for float32."""

import logging
from dataclasses import replace

import torch

from hf_ladder.losses.cheap_heads import BFLOAT16_TOLERANCE, in_bfloat16, trial_sequences
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import find_head, pinned
from hf_ladder.losses.objective import Objective
from hf_ladder.pruning.passes.runner import Runner
from hf_ladder.pruning.passes.taps import Precision
from hf_ladder.pruning.passes.tracing import not_finite
from hf_ladder.utils.linalg import has_fast_bfloat16, is_finite

logger = logging.getLogger(__name__)


def predictions(runner: Runner, precision: Precision) -> Predictions:
    """The model's predictions as it stands."""
    sample = runner.hidden(runner.rows[:1, :2])
    hidden = sample.new_zeros(*runner.rows.shape, sample.shape[-1])
    for batch in runner.batches():
        hidden[batch] = runner.hidden(runner.rows[batch], runner.taps(precision))
        if not is_finite(hidden[batch]):
            raise not_finite(runner.model, runner.rows[batch])
        runner.count("predict", batch)
    return Predictions(pinned(find_head(runner.model)), runner.ranks.sum(hidden))


def with_bfloat16_head(predicted: Predictions) -> Predictions:
    return replace(predicted, head=in_bfloat16(predicted.head, predicted.hidden))


def try_bfloat16(runner: Runner) -> Precision:
    """Try bfloat16 on a few tokens. Some models do not survive it in the forward pass."""
    if not has_fast_bfloat16(runner.rows.device):
        return Precision()
    everywhere, going_back = Precision(torch.bfloat16, torch.bfloat16), Precision(backward=torch.bfloat16)
    batch = trial_sequences(runner.rows)
    rows = runner.rows[batch]
    exact = Predictions(find_head(runner.model), runner.hidden(rows))
    if exact.hidden.dtype != torch.float32:
        return going_back
    divergence = Objective(exact.head, rows, exact).mean([(batch, runner.hidden(rows, runner.taps(everywhere)))])
    logger.debug("KL from bfloat16 products in the blocks: %.2g.", divergence)
    return everywhere if divergence < BFLOAT16_TOLERANCE else going_back
