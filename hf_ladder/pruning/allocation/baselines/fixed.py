"""The baselines: fix each matrix's sparsity beforehand, then prune block by block."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from hf_ladder.models.targets import Target
from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.allocation.baselines.budget import exact_counts
from hf_ladder.pruning.allocation.baselines.scores import Block
from hf_ladder.pruning.curvature.refresh import factor_outputs
from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.pruning.passes.statistics import input_moments
from hf_ladder.pruning.state import SearchState

logger = logging.getLogger(__name__)


class FixedAllocation(Allocation):
    """A subclass says only how far each matrix's sparsity lies from the whole model's."""

    resumes_between_steps = False
    #: Whether `offsets` is given all of H, and not only its diagonal.
    needs_full_hessian = False

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._cursor = Cursor(state.runner)

    @abstractmethod
    def offsets(self, blocks: Iterable[Block]) -> Tensor:
        """One float64 number for each matrix, in the model's order. Each block is measured only once it is read."""

    def advance(self, budget: int) -> Iterator[float | None]:
        state, counts = self._state, self._counts(budget)
        factor_outputs(state, measure=True)
        # Each block is calibrated on what the pruned blocks before it put out.
        cursor = self._cursor = Cursor(state.runner)
        for block in range(state.targets[-1].block + 1):
            targets = [target for target in state.runner.targets_in(block) if counts[target]]
            if targets:
                state.factor_inputs(state.measure_inputs(cursor, targets), state.runner.ranks)
                state.prune({target: counts[target] for target in targets})
            state.stores.input_factors.clear()
            if block < state.targets[-1].block and state.backend.input_statistic != "none":
                cursor.run_block(advance=True)
            yield None
        state.log.round += 1

    def cursor(self) -> Cursor:
        return self._cursor

    def after_repair(self) -> None:
        self._cursor = Cursor(self._state.runner)

    def _counts(self, budget: int) -> dict[Target, int]:
        """How many more weights each matrix loses."""
        state = self._state
        sizes = torch.tensor([target.size for target in state.targets])
        masked = sizes - torch.tensor([state.survivors(target) for target in state.targets])
        wanted = exact_counts(budget / state.total + self._stored_offsets(), sizes, masked, budget)
        return dict(zip(state.targets, (wanted - masked).tolist(), strict=True))

    def _stored_offsets(self) -> Tensor:
        """They are measured once, before anything is pruned."""
        name, store = self._state.settings.allocation, self._state.stores.offsets
        if name not in store:
            offsets = self.offsets(self._blocks())
            if not offsets.any() and not isinstance(self, Uniform):
                logger.warning("%s scores every part of this model alike, so its allocation is uniform.", name.upper())
            store[name] = {"values": offsets}
        return store[name]["values"].cpu()

    def _blocks(self) -> Iterator[Block]:
        runner = self._state.runner
        cursor = Cursor(runner)
        for block in range(runner.targets[-1].block + 1):
            targets = runner.targets_in(block)
            moments = input_moments(cursor, targets, diagonal=not self.needs_full_hessian, advance=True)
            if targets:
                yield [(target.read(), moments[runner.calls.input_owner[target]]) for target in targets]


class Uniform(FixedAllocation):
    def offsets(self, blocks: Iterable[Block]) -> Tensor:
        return torch.zeros(len(self._state.targets), dtype=torch.float64)
