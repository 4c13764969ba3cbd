"""LSA (Yang et al., 2025), variant LSAC: a matrix with a larger error at 50% sparsity is pruned more."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hf_ladder.pruning.allocation.baselines.fixed import FixedAllocation
from hf_ladder.pruning.allocation.baselines.scores import Block, centred_spread
from hf_ladder.utils.linalg import matmul


class Lsa(FixedAllocation):
    needs_full_hessian = True

    def offsets(self, blocks: Iterable[Block]) -> Tensor:
        errors, sizes = [], []
        for block in blocks:
            for weight, hessian in block:
                errors.append(half_removal_error(weight, hessian))
                sizes.append(weight.numel())
        return matrix_offsets(errors, sizes)


def half_removal_error(weight: Tensor, hessian: Tensor, group_size: int = 128) -> float:
    """Measure the output error of greedily removing half of each group of columns from every row, uncompensated."""
    if weight.ndim == 3:
        return sum(half_removal_error(*expert, group_size) for expert in zip(weight, hessian, strict=True))
    removed = torch.zeros_like(weight)
    total = torch.zeros((), dtype=torch.float64, device=weight.device)
    for start in range(0, weight.shape[1], group_size):
        group = slice(start, start + group_size)
        values, coupling = weight[:, group].contiguous(), hessian[group, group].contiguous()
        costs = values.square() * coupling.diagonal()
        if start:
            costs += 2 * values * matmul(removed[:, :start].contiguous(), hessian[:start, group].contiguous())
        # Each pick changes the next one's costs, so only the rows can be taken together.
        for _ in range(values.shape[1] // 2):
            cost, column = costs.min(dim=1, keepdim=True)
            value = values.gather(1, column)
            total += cost.sum(dtype=torch.float64)
            costs.addcmul_(coupling.index_select(0, column[:, 0]).mul_(value), values, value=2)
            costs.scatter_(1, column, torch.inf)
        removed[:, group] = values * costs.isinf()
    return float(total)


def matrix_offsets(errors: Sequence[float], sizes: Sequence[int]) -> Tensor:
    counts = torch.tensor(sizes, dtype=torch.float64)
    return centred_spread(errors) * counts.mean() / counts
