"""Everything that a run has decided so far."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hf_ladder.config import LadderPruningConfig
from hf_ladder.losses.heads import Head
from hf_ladder.losses.held_out import HeldOut, Predictions
from hf_ladder.losses.objective import Objective, VocabularySampler
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends import Backend, Factors, PerExpert
from hf_ladder.pruning.passes.runner import Cursor, Runner
from hf_ladder.pruning.passes.statistics import input_moments, require_finite
from hf_ladder.pruning.passes.taps import Precision
from hf_ladder.sparsity import share_of
from hf_ladder.utils.bits import pack, unpack
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.tensor_store import Store, Tensors

logger = logging.getLogger(__name__)


@dataclass
class Ledger:
    """The part of the state that is plain JSON."""

    survivors: dict[str, int] = field(default_factory=dict)
    #: Sweeps or rounds so far. With the seed, it keys every random choice.
    round: int = 0
    #: Masked weights at the last refresh of the statistics.
    refreshed_at: int | None = None
    #: The damage that each sweep has estimated for a matrix's waiting candidate.
    estimates: dict[str, list[float]] = field(default_factory=dict)
    #: The report's entry for each finished rung.
    rungs: list[dict[str, Any]] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)
    repairs: list[dict[str, Any]] = field(default_factory=list)
    extra_damping: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False)
class SearchState:
    """The committed weights are the model's own. All else that changes is in `ledger` or in `stores`.

    The searches keep nothing of their own between steps, so those three are a complete checkpoint.
    """

    config: LadderPruningConfig
    runner: Runner
    backend: Backend
    #: The criterion, unless that is a callable.
    objective: Objective
    #: Gives cheaper stand-ins for `objective`, where estimates will do.
    sampler: VocabularySampler
    #: The same for the KL to the dense model, whatever the criterion.
    divergence: VocabularySampler
    log_loss: Objective
    #: The rows of the calibration set that its loss is reported on.
    scored_rows: Tensor
    #: Those that repairs are judged on, and never trained on.
    judged_rows: Tensor
    held_out: HeldOut
    dense_head: Head
    initial_loss: float
    #: For passes whose results are estimates anyway.
    precision: Precision
    stores: Mapping[str, Store]
    ledger: Ledger = field(default_factory=Ledger)

    @property
    def targets(self) -> Sequence[Target]:
        return self.runner.targets

    @property
    def meter(self) -> Meter:
        return self.runner.meter

    @cached_property
    def total(self) -> int:
        return sum(target.size for target in self.targets)

    @property
    def masked(self) -> int:
        return self.total - sum(self.ledger.survivors.values())

    def calibration_loss(self, cursor: Cursor) -> float:
        self.meter.count("score")
        loss = self.log_loss.mean(cursor.hidden(), cursor.runner.ranks)
        self.meter.count("score", len(self.scored_rows) * self.runner.rows.shape[1])
        require_finite(torch.tensor(loss), "The pruned model's predictions")
        return loss

    def held_out_divergences(self) -> dict[str, float]:
        def predict(ids: Tensor) -> Predictions:
            self.meter.count("score", 2 * ids.numel() * self.runner.ranks.count)
            return Predictions(self.log_loss.head, self.runner.hidden(ids))

        found = self.held_out.measure(predict, self.dense_head)
        require_finite(torch.tensor([0.0, *found.values()]), "The pruned model's predictions")
        return found

    def survivors(self, target: Target) -> int:
        return self.ledger.survivors[target.name]

    def mask(self, target: Target) -> Tensor:
        return unpack(self.stores["masks"][target.name]["bits"], target.matrix.shape)

    def set_mask(self, target: Target, mask: Tensor) -> None:
        self.stores["masks"][target.name] = {"bits": pack(mask)}
        self.ledger.survivors[target.name] = int(mask.count_nonzero())

    def step(self, target: Target, base: int) -> int:
        """A candidate's size: the paper's γ of `base` weights, at least z_min, and at most the survivors."""
        assert self.config.step_fraction is not None
        nominal = math.ceil(share_of(self.config.step_fraction, base))
        return min(self.survivors(target), max(self.config.min_step, nominal))

    def backend_for(self, target: Target) -> Backend:
        return self.backend if target.experts is None else PerExpert(self.backend)

    def measure_inputs(self, cursor: Cursor, targets: Sequence[Target], advance: bool = False) -> dict[Target, Tensor]:
        """What the backend needs of the inputs of `targets`, which lie in the cursor's next block."""
        statistic = self.backend.input_statistic
        return {} if statistic == "none" else input_moments(cursor, targets, statistic == "diagonal", advance)

    def factor_inputs(self, moments: dict[Target, Tensor], ranks: Ranks) -> None:
        """Refresh the backend's view of some inputs. `moments` is used up."""
        costs = {owner: moment.numel() * moment.shape[-1] for owner, moment in moments.items()}
        for owner, factors in ranks.compute(
            costs, lambda each: self.backend_for(each).factor_inputs(moments.pop(each))
        ):
            if extra := round(float(factors.pop("extra_damping", 0)), 6):
                logger.warning("The statistics of %s needed extra damping of %g.", owner.name, extra)
                self.note_damping(owner.name, extra)
            self.stores["inputs"][owner.name] = factors
            if self.config.uses_fast_search:
                self.meter.count("factor", costs[owner])
        moments.clear()

    def note_damping(self, name: str, extra: float) -> None:
        self.ledger.extra_damping[name] = max(extra, self.ledger.extra_damping.get(name, 0))

    def factors(self, target: Target) -> Factors:
        inputs = self.stores["inputs"].get(self.runner.calls.input_owner[target].name, {})
        return inputs | self.stores["outputs"].get(target.name, {})

    def propose(self, target: Target, count: int) -> tuple[Tensor, Tensor]:
        """The backend's weights and mask with `count` more removed. Nothing is committed."""
        weight, mask = self.backend_for(target).prune(target.read(), self.mask(target), count, self.factors(target))
        require_finite(weight, f"The pruned weights of {target.name}")
        return weight, mask

    def prune(self, counts: Mapping[Target, int]) -> None:
        """Commit the backend's proposals, with the solves shared among the processes."""

        def solve(target: Target) -> Tensors:
            weight, mask = self.propose(target, counts[target])
            return {"weight": weight, "bits": pack(mask)}

        for target, solved in self.runner.ranks.compute({target: solve_cost(target) for target in counts}, solve):
            self.commit(target, solved["weight"], unpack(solved["bits"], target.matrix.shape))

    def commit(self, target: Target, weight: Tensor, mask: Tensor, damage: float | None = None) -> None:
        before = self.survivors(target)
        target.write(weight)
        self.set_mask(target, mask)
        removed = before - self.survivors(target)
        self.ledger.steps.append(
            {"round": self.ledger.round, "matrix": target.name, "removed": removed, "damage": damage}
        )


def solve_cost(target: Target) -> float:
    """In proportion to a solve's time: products with H's factors, and passes over the weights."""
    return target.size * (target.matrix.shape[-1] + 1500)
