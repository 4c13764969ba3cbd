"""Everything that a run has decided so far."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..access.objective import Objective, VocabularySampler
from ..access.runner import Cursor, Runner
from ..access.statistics import input_moments, require_finite
from ..access.taps import Precision
from ..access.targets import Target
from ..backends import Backend, Factors
from ..bits import pack, unpack
from ..config import LadderPruningConfig
from ..store import Store

logger = logging.getLogger(__name__)


@dataclass
class Ledger:
    """The part of the state that is plain JSON."""

    survivors: dict[str, int] = field(default_factory=dict)
    #: Sweeps or rounds so far. With the seed, it keys every random choice.
    round: int = 0
    #: Masked weights at the last refresh of the statistics.
    refreshed_at: int | None = None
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
    #: How many of the runner's rows are the calibration set itself. Remixed rows follow them.
    calibration_rows: int
    #: The calibration rows that repairs are judged on, and never trained on.
    held_out: Tensor
    initial_loss: float
    #: For passes whose results are estimates anyway.
    precision: Precision
    stores: Mapping[str, Store]
    ledger: Ledger = field(default_factory=Ledger)

    @property
    def targets(self) -> Sequence[Target]:
        return self.runner.targets

    @cached_property
    def total(self) -> int:
        return sum(target.size for target in self.targets)

    @property
    def masked(self) -> int:
        return self.total - sum(self.ledger.survivors.values())

    def calibration_loss(self, cursor: Cursor) -> float:
        loss = self.log_loss.mean(cursor.hidden())
        require_finite(torch.tensor(loss), "The pruned model's predictions")
        return loss

    def survivors(self, target: Target) -> int:
        return self.ledger.survivors[target.name]

    def mask(self, target: Target) -> Tensor:
        return unpack(self.stores["masks"][target.name]["bits"], target.matrix.shape)

    def set_mask(self, target: Target, mask: Tensor) -> None:
        self.stores["masks"][target.name] = {"bits": pack(mask)}
        self.ledger.survivors[target.name] = int(mask.count_nonzero())

    def factor_inputs(self, cursor: Cursor, targets: Sequence[Target], advance: bool = False) -> None:
        """Refresh the backend's view of the inputs of `targets`, which lie in the cursor's next block."""
        statistic = self.backend.input_statistic
        if statistic == "none":
            return
        for owner, moments in input_moments(cursor, targets, statistic == "diagonal", advance).items():
            factors = self.backend.factor_inputs(moments)
            if extra := round(float(factors.pop("extra_damping", 0)), 6):
                logger.warning("The statistics of %s needed extra damping of %g.", owner.name, extra)
                self.ledger.extra_damping[owner.name] = max(extra, self.ledger.extra_damping.get(owner.name, 0))
            self.stores["inputs"][owner.name] = factors

    def factors(self, target: Target) -> Factors:
        inputs = self.stores["inputs"].get(self.runner.input_owner[target].name, {})
        return inputs | self.stores["outputs"].get(target.name, {})

    def propose(self, target: Target, count: int) -> tuple[Tensor, Tensor]:
        """The backend's weights and mask with `count` more removed. Nothing is committed."""
        weight, mask = self.backend.prune(target.read(), self.mask(target), count, self.factors(target))
        require_finite(weight.to(target.dtype), f"The pruned weights of {target.name}")
        return weight, mask

    def commit(self, target: Target, weight: Tensor, mask: Tensor, damage: float | None = None) -> None:
        before = self.survivors(target)
        target.write(weight)
        self.set_mask(target, mask)
        removed = before - self.survivors(target)
        self.ledger.steps.append(
            {"round": self.ledger.round, "matrix": target.name, "removed": removed, "damage": damage}
        )
