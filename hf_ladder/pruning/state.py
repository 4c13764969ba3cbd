"""Everything that a run has decided so far."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from hf_ladder.family.entries import RepairEntry, RungEntry, StepEntry
from hf_ladder.losses.cheap_heads import VocabularySampler
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import LinearHead, find_head
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.objective import Objective
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends.base import AnyBackend
from hf_ladder.pruning.backends.experts import PerExpert
from hf_ladder.pruning.backends.selection import Lowest, PerGroup, Selection
from hf_ladder.pruning.passes.runner import Cursor, Runner
from hf_ladder.pruning.passes.statistics import input_moments
from hf_ladder.pruning.passes.taps import Precision
from hf_ladder.pruning.settings import Settings
from hf_ladder.pruning.stores import Solution, Stores
from hf_ladder.sparsity import share_of
from hf_ladder.utils.bits import count_nonzero, pack, unpack
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.heap import release_freed_memory
from hf_ladder.utils.linalg import require_finite
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.tensor_store import Tensors, Workspace

logger = logging.getLogger(__name__)

#: A solve's passes over the weights take about as long as its products would with this many more columns.
_PASSES_AS_COLUMNS = 1500
#: The solves of matrices with more weights than this leave gaps in the heap that add up to gigabytes.
_LEAVES_LARGE_GAPS = 1 << 23


@dataclass
class SearchLog:
    """The part of the state that is plain JSON."""

    survivors: dict[str, int] = field(default_factory=dict)
    #: Sweeps or rounds so far. With the seed, it keys every random choice.
    round: int = 0
    #: Masked weights at the last refresh of the statistics.
    refreshed_at: int | None = None
    #: The same at the last one that factorised them anew.
    factorised_at: int | None = None
    #: The damage that each sweep has estimated for a matrix's waiting candidate.
    estimates: dict[str, list[float]] = field(default_factory=dict)
    #: The report's entry for each finished rung.
    rungs: list[RungEntry] = field(default_factory=list)
    steps: list[StepEntry] = field(default_factory=list)
    repairs: list[RepairEntry] = field(default_factory=list)
    extra_damping: dict[str, float] = field(default_factory=dict)


@dataclass(eq=False)
class SearchState:
    """The committed weights are the model's own. All else that changes is in `log` or in `stores`.

    The searches keep nothing of their own between steps, so those three are a complete checkpoint.
    """

    settings: Settings
    runner: Runner
    backend: AnyBackend
    #: The criterion, unless that is a callable.
    objective: Objective
    #: Gives cheaper stand-ins for `objective`, where estimates will do.
    sampler: VocabularySampler
    #: The same for the KL to the dense model, whatever the criterion.
    divergence: VocabularySampler
    log_loss: Objective
    #: The rows of the calibration set that its loss is reported on.
    scored_rows: Tensor
    #: Those that repairs are validated on, and never trained on.
    validation_rows: Tensor
    held_out: HeldOut
    #: The dense model's predictions on all the rows.
    dense: Predictions
    initial_loss: float
    #: For passes whose results are estimates anyway.
    precision: Precision
    #: For the held-out KL, which is reported. Its products are narrow only if the checkpoint's own are.
    scoring_precision: Precision
    workspace: Workspace
    stores: Stores
    log: SearchLog = field(default_factory=SearchLog)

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
        return self.total - sum(self.log.survivors.values())

    def with_current_head(self) -> "SearchState":
        """For a model whose head has been given other weights. The log and the stores are shared."""
        head, earlier = find_head(self.runner.model), self.log_loss.head
        if isinstance(earlier, LinearHead) and isinstance(head, LinearHead) and earlier.centre is not None:
            head = head.in_bfloat16(earlier.centre)
        return replace(
            self,
            objective=replace(self.objective, head=head),
            log_loss=replace(self.log_loss, head=head),
            sampler=self.sampler.with_head(head),
            divergence=self.divergence.with_head(head),
        )

    def calibration_loss(self, cursor: Cursor) -> float:
        self.meter.count("score")
        loss = self.log_loss.mean(cursor.hidden(), cursor.runner.ranks)
        self.meter.count("score", len(self.scored_rows) * self.runner.rows.shape[1])
        require_finite(torch.tensor(loss), "The pruned model's predictions")
        return loss

    def held_out_divergences(self) -> dict[str, float]:
        def predict(ids: Tensor) -> Predictions:
            self.meter.count("score", 2 * ids.numel() * self.runner.ranks.count)
            return Predictions(self.log_loss.head, self.runner.hidden(ids, self.runner.taps(self.scoring_precision)))

        found = self.held_out.measure(predict, self.dense.head)
        require_finite(torch.tensor([0.0, *found.values()]), "The pruned model's predictions")
        return found

    @contextmanager
    def restoring_weights(self) -> Iterator[None]:
        backup = self.stores.before_rounding
        for target in self.targets:
            backup[target.name] = {"weight": target.matrix.to(target.dtype, copy=True)}
        yield
        for target in self.targets:
            target.write(backup.pop(target.name)["weight"])

    def survivors(self, target: Target) -> int:
        return self.log.survivors[target.name]

    def mask(self, target: Target) -> Tensor:
        return unpack(self.stores.masks[target.name]["bits"], target.matrix.shape)

    def set_mask(self, target: Target, mask: Tensor) -> None:
        self.stores.masks[target.name] = {"bits": pack(mask)}
        self.log.survivors[target.name] = count_nonzero(mask)

    def step(self, target: Target, base: int) -> int:
        """A candidate's size: the paper's γ of `base` weights, at least z_min, and at most the survivors."""

        nominal = math.ceil(share_of(self.settings.step_fraction, base))
        return min(self.survivors(target), max(self.settings.min_step, nominal))

    def backend_for(self, target: Target) -> AnyBackend:
        return self.backend if target.experts is None else PerExpert(self.backend)

    def measure_inputs(self, cursor: Cursor, targets: Sequence[Target], advance: bool = False) -> dict[Target, Tensor]:
        """What the backend needs of the inputs of `targets`, which lie in the cursor's next block."""
        statistic = self.backend.input_statistic
        if statistic == "none":
            return {}
        return input_moments(cursor, targets, statistic == "diagonal", advance, self.settings.widest_block)

    def factor_inputs(self, moments: dict[Target, Tensor], ranks: Ranks, updates: bool = False) -> None:
        """Refresh the backend's view of some inputs: with `updates`, from the one it has. `moments` is used up."""

        def factor(owner: Target) -> Tensors:
            backend, moment = self.backend_for(owner), moments.pop(owner)
            return backend.update_inputs(moment, self.factors(owner)[0]) if updates else backend.factor_inputs(moment)

        costs = {owner: moment.numel() * moment.shape[-1] for owner, moment in moments.items()}
        for owner, factors in ranks.compute(costs, factor):
            if extra := round(float(factors.pop("extra_damping", 0)), 6):
                logger.warning("The statistics of %s needed extra damping of %g.", owner.name, extra)
                self.note_damping(owner.name, extra)
            self.stores.input_factors[owner.name] = factors
            if self.settings.uses_fast_search and not updates:
                self.meter.count("factor", costs[owner])
        moments.clear()

    def note_damping(self, name: str, extra: float) -> None:
        self.log.extra_damping[name] = max(extra, self.log.extra_damping.get(name, 0))

    def factors(self, target: Target) -> tuple[Tensors, Tensors]:
        """Of the target's inputs and of its outputs. Each is empty if the backend does not use that statistic."""
        owner = self.runner.calls.input_owner[target]
        return self.stores.input_factors.get(owner.name, {}), self.stores.output_factors.get(target.name, {})

    def propose(self, target: Target, count: int) -> tuple[Tensor, Tensor]:
        """The backend's weights and mask with `count` more removed. Nothing is committed."""
        if target.device.type == "cpu" and target.size > _LEAVES_LARGE_GAPS:
            release_freed_memory()
        backend, select = self.backend_for(target), self._selection(target, count)
        weight, mask = backend.prune(target.read(), self.mask(target), select, *self.factors(target))
        require_finite(weight, f"The pruned weights of {target.name}")
        return weight, mask

    def _selection(self, target: Target, count: int) -> Selection:
        if (group := self.settings.group) is None:
            return Lowest(count)
        return PerGroup((self.survivors(target) - count) * group // target.size, group)

    def prune(self, counts: Mapping[Target, int]) -> None:
        """Commit the backend's proposals, with the solves shared among the processes."""

        def solve(target: Target) -> Solution:
            weight, mask = self.propose(target, counts[target])
            return {"weight": weight, "bits": pack(mask)}

        for target, solved in self.runner.ranks.compute({target: solve_cost(target) for target in counts}, solve):
            self.commit(target, solved["weight"], unpack(solved["bits"], target.matrix.shape))

    def commit(self, target: Target, weight: Tensor, mask: Tensor, damage: float | None = None) -> None:
        before = self.survivors(target)
        target.write(weight)
        self.set_mask(target, mask)
        removed = before - self.survivors(target)
        self.log.steps.append({"round": self.log.round, "matrix": target.name, "removed": removed, "damage": damage})


def solve_cost(target: Target) -> float:
    """In proportion to a solve's time: products with H's factors, and passes over the weights."""
    return target.size * (target.matrix.shape[-1] + _PASSES_AS_COLUMNS)
