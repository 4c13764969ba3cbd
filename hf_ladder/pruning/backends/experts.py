"""Any backend, on a stack of experts' matrices."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_ladder.pruning.backends.base import AnyBackend, Backend
from hf_ladder.pruning.backends.selection import Selection
from hf_ladder.utils.linalg import square_blocks
from hf_ladder.utils.tensor_store import Tensors

#: Each expert's statistics get this share of the mean expert's diagonal. One that calibration hardly reached is
#: then pruned by the size of its weights, and not fitted to a handful of tokens.
_PRIOR_SHARE = 0.02


class PerExpert(Backend[Tensors, Tensors]):
    """Each expert has its own statistics and mask, but loses the same share: a rarely chosen one is not emptied."""

    def __init__(self, backend: AnyBackend) -> None:
        self._backend = backend

    def factor_inputs(self, hessian: Tensor) -> Tensors:
        if self._backend.input_statistic == "diagonal":
            hessian = hessian + _PRIOR_SHARE * hessian.mean(0)
            return _stack([self._backend.factor_inputs(own) for own in hessian])
        factors = _for_each(self._backend.factor_inputs, hessian)
        return {key: value.max() if key == "extra_damping" else value for key, value in factors.items()}

    def factor_outputs(self, fisher_blocks: Tensor) -> Tensors:
        return _for_each(self._backend.factor_outputs, fisher_blocks)

    def update_inputs(self, hessian: Tensor, earlier: Tensors) -> Tensors:
        return _for_each(self._backend.update_inputs, hessian, earlier)

    def update_outputs(self, fisher_blocks: Tensor, earlier: Tensors) -> Tensors:
        return _for_each(self._backend.update_outputs, fisher_blocks, earlier)

    def prune(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: Tensors, outputs: Tensors
    ) -> tuple[Tensor, Tensor]:
        weight, mask = weight.clone(), mask.clone()
        for expert, select_here in enumerate(select.split(mask.unbind())):
            if not select_here.is_empty:
                factors = of_expert(inputs, expert), of_expert(outputs, expert)
                weight[expert], mask[expert] = self._backend.prune(weight[expert], mask[expert], select_here, *factors)
        return weight, mask


def _for_each(factor: Callable[..., Tensors], moments: Tensor, *earlier: Tensors) -> Tensors:
    """`factor` on each expert's moments with the prior, and on its own part of any `earlier` factors."""
    prior, found = _prior(moments), []
    for expert, own in enumerate(moments):
        found.append(factor(own + prior, *(of_expert(factors, expert) for factors in earlier)))
    return _stack(found)


def _prior(moments: Tensor) -> Tensor:
    prior = torch.zeros_like(moments[0])
    for block, of_experts in zip(square_blocks(prior), square_blocks(moments), strict=True):
        block.diagonal(0, -2, -1).copy_(_PRIOR_SHARE * of_experts.diagonal(0, -2, -1).mean(0))
    return prior


def _stack(factors: list[Tensors]) -> Tensors:
    return {key: torch.stack([own[key] for own in factors]) for key in factors[0]}


def of_expert(factors: Tensors, expert: int) -> Tensors:
    return {key: stack[expert] for key, stack in factors.items()}
