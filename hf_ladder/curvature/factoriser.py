"""What turns the measured H and G of a matrix into the factors that a solver works from."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self, cast

import torch
from torch import Tensor

from hf_ladder.utils.linalg import square_blocks
from hf_ladder.utils.tensor_store import Tensors

#: Each expert's statistics get this share of the mean expert's diagonal. One that calibration hardly reached is
#: then pruned by the size of its weights, and not fitted to a handful of tokens.
_PRIOR_SHARE = 0.02


class Factoriser[Inputs: Mapping[str, object], Outputs: Mapping[str, object]]:
    """Says which statistics of a matrix it wants, and factors them. `Inputs` and `Outputs` are dicts of tensors.

    Factoring is apart from pruning because one factorisation serves many candidates, and all the matrices that read
    the same input.
    """

    #: How much of H = (2 / sequences)·XᵀX `factor_inputs` is given. With "none", it is not called.
    input_statistic: ClassVar[Literal["none", "diagonal", "full"]] = "none"
    #: Whether `factor_outputs` is called.
    needs_output_statistic: ClassVar[bool] = False
    #: Whether a large H may be given as its `square_blocks` alone, the rest being taken for zero.
    takes_blocks: ClassVar[bool] = False
    #: Whether it has `update_inputs` and `update_outputs`.
    updates_factors: ClassVar[bool] = False
    #: Whether it has `inverse_curvatures`, which a repair takes its steps by.
    can_repair: ClassVar[bool] = False
    #: Whether the factors are held, and multiplied, in the dtype that `for_dtype` is given.
    follows_dtype: ClassVar[bool] = False

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> Self:
        """Make one for a run that allows products in `dtype`."""
        return cls()

    def factor_inputs(self, hessian: Tensor) -> Inputs:
        """Factor H. If the result has the key "extra_damping", the run takes that out and reports it."""
        return cast(Inputs, {"hessian": hessian})

    def factor_outputs(self, fisher_blocks: Tensor) -> Outputs:
        """Factor G, which is given as a stack of its diagonal blocks, padded with zeros."""
        return cast(Outputs, {"fisher_blocks": fisher_blocks})

    def update_inputs(self, hessian: Tensor, earlier: Inputs) -> Inputs:
        """Factor, more quickly, an H that is not far from the one that gave the `earlier` factors."""
        raise NotImplementedError

    def update_outputs(self, fisher_blocks: Tensor, earlier: Outputs) -> Outputs:
        """Do the same for G."""
        raise NotImplementedError

    def inverse_curvatures(self, inputs: Inputs, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Give 1 / G_ii and 1 / H_jj. The factors may be stacked, with one set for each expert."""
        raise NotImplementedError


#: For code that only passes the factors on.
AnyFactoriser = Factoriser[Any, Any]


def factor_experts(factor: Callable[..., Tensors], moments: Tensor, *earlier: Tensors, is_diagonal: bool) -> Tensors:
    """Call `factor` on each expert's moments, and on its own part of any `earlier` factors, and stack the results."""
    if is_diagonal:
        prior = _PRIOR_SHARE * moments.mean(0)
    else:
        prior = torch.zeros_like(moments[0])
        for block, of_experts in zip(square_blocks(prior), square_blocks(moments), strict=True):
            block.diagonal(0, -2, -1).copy_(_PRIOR_SHARE * of_experts.diagonal(0, -2, -1).mean(0))
    found = [factor(own + prior, *(of_expert(each, expert) for each in earlier)) for expert, own in enumerate(moments)]
    return {key: torch.stack([own[key] for own in found]) for key in found[0]}


def of_expert(factors: Tensors, expert: int) -> Tensors:
    return {key: stack[expert] for key, stack in factors.items()}
