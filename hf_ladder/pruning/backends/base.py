"""What a backend offers, and what it says of itself. The rest of the package goes by this, and never by its name."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypedDict

import torch
from torch import Tensor

from hf_ladder.pruning.backends.selection import Selection


class NoFactors(TypedDict):
    """For a statistic that a backend does not use."""


@dataclass(frozen=True)
class Costs:
    """For the estimates of time and memory, and the progress bar. Rough figures will do."""

    #: In one call of `prune`: passes over the weights, and products with H's factors.
    passes: float = 60
    matmuls: float = 0
    #: What `factor_inputs` takes, in products of two matrices of H's size.
    factorising: float = 0
    #: Whether the factors are held, and multiplied, in the dtype that `for_dtype` is given.
    follows_dtype: bool = False


class Backend[Inputs: Mapping[str, object], Outputs: Mapping[str, object]](ABC):
    """Removes weights from one matrix of shape (outputs, inputs).

    `Inputs` and `Outputs` are what it makes of H and of G: TypedDicts of tensors.

    Statistics are factored apart from pruning because one factorisation serves many candidates, and all
    the matrices that read the same input.
    """

    #: How much of H = (2 / sequences)·XᵀX `factor_inputs` is given. With "none", it is not called.
    input_statistic: ClassVar[Literal["none", "diagonal", "full"]] = "none"
    #: Whether a wide H may be given as its `square_blocks` alone, the rest being taken for zero.
    takes_blocks: ClassVar[bool] = False
    #: Whether `update_inputs` and `update_outputs` are called.
    updates_factors: ClassVar[bool] = False
    #: Whether `factor_outputs` is called.
    needs_output_statistic: ClassVar[bool] = False
    costs: ClassVar[Costs] = Costs()

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> Self:
        """The backend for a run that allows products in `dtype`."""
        return cls()

    def factor_inputs(self, hessian: Tensor) -> Inputs:
        """If the result has the key "extra_damping", the run takes that out and reports it."""
        raise NotImplementedError

    def factor_outputs(self, fisher_blocks: Tensor) -> Outputs:
        """`fisher_blocks` is (blocks, width, width): the diagonal blocks of G, padded with zeros."""
        raise NotImplementedError

    def update_inputs(self, hessian: Tensor, earlier: Inputs) -> Inputs:
        """A quicker `factor_inputs`, for an H that is not far from the one that gave the `earlier` factors."""
        raise NotImplementedError

    def update_outputs(self, fisher_blocks: Tensor, earlier: Outputs) -> Outputs:
        """The same for G."""
        raise NotImplementedError

    @abstractmethod
    def prune(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: Inputs, outputs: Outputs
    ) -> tuple[Tensor, Tensor]:
        """Score the weights, let `select` choose by the scores, and return new float32 weights and the new mask.

        `weight` is float32 and zero wherever `mask` is False. Neither may be changed.
        """


class RepairingBackend[Inputs: Mapping[str, object], Outputs: Mapping[str, object]](Backend[Inputs, Outputs]):
    """A backend that knows enough of the curvature for a repair to take steps by."""

    @abstractmethod
    def inverse_curvatures(self, inputs: Inputs, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """1 / G_ii and 1 / H_jj. The factors may be stacked, with one set for each expert."""


#: For code that only passes a backend's factors on.
AnyBackend = Backend[Any, Any]
