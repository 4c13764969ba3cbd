"""OWL (Yin et al., 2024): a block with more outliers is pruned less."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hf_ladder.pruning.allocation.baselines.fixed import FixedAllocation
from hf_ladder.pruning.allocation.baselines.scores import Block, centred_spread, pooled_wanda_scores
from hf_ladder.utils.bits import count_nonzero

#: M: an outlier's score is over this many times its block's mean.
OUTLIER_FACTOR = 10


class Owl(FixedAllocation):
    def offsets(self, blocks: Iterable[Block]) -> Tensor:
        shares, counts = [], []
        for block in blocks:
            shares.append(outlier_share(block))
            counts.append(len(block))
        return block_offsets(shares).repeat_interleave(torch.tensor(counts))


def outlier_share(block: Block) -> float:
    scores = pooled_wanda_scores(block)
    return count_nonzero(scores > OUTLIER_FACTOR * scores.mean()) / len(scores)


def block_offsets(shares: Sequence[float]) -> Tensor:
    return -centred_spread(shares)
