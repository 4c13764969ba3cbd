"""What every backend offers."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from torch import Tensor

Factors = dict[str, Tensor]


class Backend(ABC):
    """Removes weights from one matrix of shape (outputs, inputs).

    Statistics are factored apart from pruning because one factorisation serves many candidates, and all
    the matrices that read the same input.
    """

    #: How much of H = (2 / sequences)·XᵀX `factor_inputs` is given.
    input_statistic: ClassVar[Literal["none", "diagonal", "full"]] = "full"
    needs_output_statistic: ClassVar[bool] = False

    def factor_inputs(self, hessian: Tensor) -> Factors:
        return {}

    def factor_outputs(self, fisher_blocks: Tensor) -> Factors:
        """`fisher_blocks` is (blocks, width, width): the diagonal blocks of G, padded with zeros."""
        return {}

    @abstractmethod
    def prune(self, weight: Tensor, mask: Tensor, count: int, factors: Factors) -> tuple[Tensor, Tensor]:
        """Mask exactly `count` more weights, and return new float32 weights and the new mask.

        `weight` is float32 and zero wherever `mask` is False. Neither is changed.
        """
