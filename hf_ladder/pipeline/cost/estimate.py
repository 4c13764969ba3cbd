"""What a run will cost, and whether it fits, before any work is done."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.names import DataSource
from hf_ladder.errors import LadderError
from hf_ladder.models.checks import check_model
from hf_ladder.models.memory import capacity, describe_peaks, gigabytes, shortage
from hf_ladder.models.placement import with_offloaded_weights
from hf_ladder.pipeline.cost.disk import DiskSpace, disk_space, require_room
from hf_ladder.pipeline.cost.duration import planned_steps
from hf_ladder.pipeline.cost.memory import peak_memory, room_for_weights
from hf_ladder.pipeline.plan import Plan, Setup, plan_pruning
from hf_ladder.quantization.budgets import Budget, Counts
from hf_ladder.rung_names import show_rung
from hf_ladder.sparsity import percent
from hf_ladder.utils.distributed import Ranks, launched_count
from hf_ladder.utils.sizes import show_bytes
from hf_ladder.utils.tensor_store import Workspace

#: Advice never goes below sequences of this many tokens.
_SHORTEST_ADVISED = 64


@dataclass(frozen=True)
class Estimate:
    """The expected cost of pruning. `print` shows it."""

    _plan: Plan

    @property
    def memory(self) -> dict[str, int]:
        """The peak in bytes, on each device."""
        return {str(device): parts.total() for device, parts in peak_memory(self._plan).items()}

    @property
    def disk(self) -> DiskSpace:
        """The bytes of the family, of the checkpoints at their peak, and of what is offloaded to a folder."""
        return disk_space(self._plan)

    @property
    def seconds(self) -> float | None:
        """Rough, and for one process. None if the device is not here to be timed."""
        if not capacity(self._plan.targets[0].device):
            return None
        return sum(step.seconds for step in planned_steps(self._plan, 0.0, self._plan.rungs))

    def room_for_weights(self, gpu_bytes: Sequence[int]) -> list[int]:
        """Find the most of the model that a device map may put on each GPU. The error names settings that would fit."""
        if room := room_for_weights(self._plan, gpu_bytes):
            return room
        sizes = " and ".join(map(gigabytes, gpu_bytes))
        advice = self._advice(lambda plan: room_for_weights(plan, gpu_bytes) is not None)
        raise LadderError(f"No device map leaves room for the run in {sizes} of GPU memory. {advice}")

    def require_fit(self) -> None:
        """Raise an error that names the settings that would fit, unless these do."""
        if folder := self._plan.workspace.folder:
            require_room(folder, self.disk.offloaded, "offloading")
        if not (short := shortage(peak_memory(self._plan))):
            return
        advice = self._advice(lambda plan: not shortage(peak_memory(plan)))
        raise LadderError(
            f"{short} {advice} To try all the same, use LadderPruner(check_memory=False) (--no-memory-check)."
        )

    def __str__(self) -> str:
        plan, targets = self._plan, self._plan.targets
        lines = [
            f"targets      {sum(target.size for target in targets):,} weights in {len(targets)} tensors",
            f"calibration  {plan.count} × {plan.length} tokens, and {plan.added} seeded sequences",
        ]
        for rung, budget in self._plan.budgets.items():
            lines.append(f"{'rung ' + show_rung(rung):12} {self._size(self._plan.rungs[rung], budget)}")
        lines += describe_peaks(peak_memory(self._plan))
        sizes = (f"{name} {show_bytes(size)}" for name, size in self.disk._asdict().items() if size)
        lines.append(f"disk         {', '.join(sizes)}")
        seconds = self.seconds
        lines.append("time         " + (f"roughly {_duration(seconds)}" if seconds else "unknown without the device"))
        return "\n".join(lines)

    def _size(self, sparsity: float, budget: Budget) -> str:
        least, most = map(show_bytes, self._plan.layout.bytes_range(sparsity, budget))
        asked = f"{percent(sparsity)} sparse, " if budget.size else ""
        if budget.counts is Counts.CODE_BYTES:
            return f"{asked}at most {most}"
        return f"{asked}about {least}" + (
            "" if least == most else f", and up to {most} if the embeddings need more bits"
        )

    def _advice(self, fits: Callable[[Plan], bool]) -> str:
        fix = next((advice for advice, plan in self._alternatives() if fits(plan)), None)
        return f"It would fit with {fix}." if fix else "No setting would fit: spread the model over more devices."

    def _alternatives(self) -> Iterator[tuple[str, Plan]]:
        """Give settings that need less memory, the least costly first."""
        plan, on_disk = self._plan, replace(self._plan, workspace=Workspace("folder"))
        yield "batch_size=1 (--batch-size 1)", plan.with_batch_size(1)
        yield "LadderPruner(offload='cpu') (--offload cpu)", replace(plan, workspace=Workspace("cpu"))
        yield "LadderPruner(offload=DIR) (--offload DIR)", on_disk
        on_disk, length = on_disk.with_batch_size(1), plan.length
        yield "LadderPruner(offload=DIR) and batch_size=1 (--offload DIR --batch-size 1)", on_disk
        while (length := length // 2) >= _SHORTEST_ADVISED:
            advice = f"LadderPruner(offload=DIR), batch_size=1 and sequences of {length} tokens"
            yield f"{advice} (--offload DIR --batch-size 1 --seq-len {length})", replace(on_disk, length=length)


def estimate_pruning(
    model: PreTrainedModel,
    config: LadderPruningConfig | None = None,
    calibration_data: DataSource | None = None,
    *,
    offload: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    dense_model: PreTrainedModel | None = None,
) -> Estimate:
    """Estimate the memory and time that pruning would take. With `device`, the model may be a skeleton on "meta"."""
    check_model(model)
    with with_offloaded_weights(model):
        setup = setup_for(calibration_data, dense_model, offload, device)
        return Estimate(plan_pruning(model, config or LadderPruningConfig(), setup))


def setup_for(
    data: DataSource | None,
    dense_model: PreTrainedModel | None,
    offload: str | os.PathLike[str] | None,
    device: str | torch.device | None,
) -> Setup:
    place = None if device is None else torch.device(device)
    return Setup(data, dense_model, Workspace(offload), place, Ranks(count=launched_count()))


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{max(1, round(seconds / 60))} min"
