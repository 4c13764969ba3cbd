"""DSA (Li et al., 2024), with the expression that its search found: W:(ABSLOG)-(VAR)-(ATAN,ASIN)-(7)."""

import logging
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hf_ladder.pruning.allocation.baselines.fixed import FixedAllocation
from hf_ladder.pruning.allocation.baselines.scores import Block, centred_spread, pooled_wanda_scores

logger = logging.getLogger(__name__)


class Dsa(FixedAllocation):
    def offsets(self, blocks: Iterable[Block]) -> Tensor:
        variances, counts = [], []
        for block in blocks:
            variances.append(log_variance(block))
            counts.append(len(block))
        return centred_spread(importances(variances)).repeat_interleave(torch.tensor(counts))


def log_variance(block: Block) -> float:
    scores = pooled_wanda_scores(block)
    return float(scores.masked_fill_(scores == 0, 1).log_().var())


def importances(variances: Sequence[float]) -> Tensor:
    values = torch.tensor(variances, dtype=torch.float64).atan().asin()
    if undefined := int(values.isnan().sum()):
        logger.warning(
            "DSA's arcsine is undefined for %d of %d blocks. As in its reference, they score 0 and are pruned least.",
            undefined,
            len(values),
        )
    return values.nan_to_num(0)
