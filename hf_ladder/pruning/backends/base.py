"""What a backend offers, and what it says of itself. The rest of the package goes by this, and never by its name."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

from torch import Tensor

from hf_ladder.curvature.factoriser import Factoriser
from hf_ladder.pruning.backends.selection import Selection


class NoFactors(TypedDict):
    """For a statistic that a backend does not use."""


@dataclass(frozen=True)
class Costs:
    """For the estimate of a run's time. Rough figures will do."""

    #: In one call of `prune`: passes over the weights, and products with H's factors.
    passes: float = 60
    matmuls: float = 0
    #: What `factor_inputs` takes, in products of two matrices of H's size.
    factorising: float = 0


class Backend[Inputs: Mapping[str, object], Outputs: Mapping[str, object]](Factoriser[Inputs, Outputs], ABC):
    """Removes weights from one matrix of shape (outputs, inputs). A subclass needs only `prune`.

    To work from the matrix's inputs, set `input_statistic` too. `Factoriser` has that and the other traits.
    """

    costs: ClassVar[Costs] = Costs()

    @abstractmethod
    def prune(
        self, weight: Tensor, mask: Tensor, select: Selection, inputs: Inputs, outputs: Outputs
    ) -> tuple[Tensor, Tensor]:
        """Score the weights, let `select` choose by the scores, and return the new weights and the new mask.

        Args:
            weight: in float32, and zero wherever `mask` is False. One of the package's own backends must not change it.
            select: `select(scores, mask)` gives the mask with the lowest scores removed, as many as are due.
            inputs: what `factor_inputs` made of H, which is `{"hessian": H}` unless a subclass says otherwise.
            outputs: what `factor_outputs` made of G. Each of the two is empty if it was not asked for.
        """


#: For code that only passes a backend's factors on.
AnyBackend = Backend[Any, Any]
