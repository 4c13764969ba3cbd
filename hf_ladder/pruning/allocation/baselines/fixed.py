"""The baselines: fix each matrix's sparsity beforehand, then prune block by block."""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from hf_ladder.pruning.allocation.base import Allocation
from hf_ladder.pruning.allocation.baselines import dsa, lsa, owl
from hf_ladder.pruning.allocation.baselines.budget import exact_counts
from hf_ladder.pruning.allocation.baselines.scores import Block
from hf_ladder.pruning.allocation.sensitivity import factor_outputs
from hf_ladder.pruning.passes.runner import Cursor
from hf_ladder.pruning.passes.statistics import input_moments
from hf_ladder.pruning.state import SearchState

logger = logging.getLogger(__name__)

_RULES = {"owl": owl.offsets, "dsa": dsa.offsets, "lsa": lsa.offsets}


class ProfileAllocation(Allocation):
    resumes_between_steps = False

    def __init__(self, state: SearchState) -> None:
        super().__init__(state)
        self._cursor = Cursor(state.runner)

    def advance(self, budget: int) -> Iterator[float | None]:
        state = self._state
        sizes = torch.tensor([target.size for target in state.targets])
        masked = sizes - torch.tensor([state.survivors(target) for target in state.targets])
        wanted = exact_counts(budget / state.total + self._offsets(sizes), sizes, masked, budget)
        counts = dict(zip(state.targets, (wanted - masked).tolist(), strict=True))
        factor_outputs(state, measure=True)
        # Each block is calibrated on what the pruned blocks before it put out.
        cursor = self._cursor = Cursor(state.runner)
        for block in range(state.targets[-1].block + 1):
            targets = [target for target in state.runner.targets_in(block) if counts[target]]
            if targets:
                state.factor_inputs(state.measure_inputs(cursor, targets), state.runner.ranks)
                state.prune({target: counts[target] for target in targets})
            state.stores["inputs"].clear()
            if block < state.targets[-1].block and state.backend.input_statistic != "none":
                cursor.run_block(advance=True)
            yield None
        state.ledger.round += 1

    def cursor(self) -> Cursor:
        return self._cursor

    def _offsets(self, sizes: Tensor) -> Tensor:
        """How far each matrix lies from the global sparsity. It is read once, before anything is pruned."""
        name, store = self._state.config.allocation, self._state.stores["scores"]
        if name == "uniform":
            return torch.zeros(len(sizes), dtype=torch.float64)
        if "offsets" not in store:
            offsets = _RULES[name](self._blocks(diagonal=name != "lsa"))
            if not offsets.any():
                logger.warning("%s scores every part of this model alike, so its allocation is uniform.", name.upper())
            store["offsets"] = {"values": offsets}
        return store["offsets"]["values"].cpu()

    def _blocks(self, diagonal: bool) -> Iterator[Block]:
        runner = self._state.runner
        cursor = Cursor(runner)
        for block in range(runner.targets[-1].block + 1):
            targets = runner.targets_in(block)
            moments = input_moments(cursor, targets, diagonal, advance=True)
            if targets:
                yield [(target.read(), moments[runner.calls.input_owner[target]]) for target in targets]
