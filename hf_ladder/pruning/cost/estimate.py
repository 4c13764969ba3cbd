"""What a run will cost, and whether it fits, before any work is done."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.names import DataSource, SourceKind, kind_of
from hf_ladder.errors import LadderError
from hf_ladder.models.checks import check_model
from hf_ladder.models.memory import capacity, describe_peaks, gigabytes, shortage
from hf_ladder.models.placement import head_device, with_offloaded_weights
from hf_ladder.pruning.cost.device_map import room_for_weights
from hf_ladder.pruning.cost.disk import DiskSpace, disk_space, require_room
from hf_ladder.pruning.cost.duration import expected_seconds, planned_meter
from hf_ladder.pruning.cost.memory import peak_memory
from hf_ladder.pruning.cost.workload import Workload
from hf_ladder.pruning.plan import Plan, pruning_plan
from hf_ladder.pruning.quantization.budgets import Budget, Counts
from hf_ladder.pruning.settings import calibration_size, resolve
from hf_ladder.rung_names import show_rung
from hf_ladder.sparsity import percent
from hf_ladder.utils.distributed import launched_count
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.sizes import show_bytes
from hf_ladder.utils.tensor_store import Workspace


@dataclass(frozen=True)
class Estimate:
    """The expected cost of pruning. `print` shows it."""

    _run: Workload
    _plan: Plan

    @property
    def memory(self) -> dict[str, int]:
        """The peak in bytes, on each device."""
        return {str(device): parts.total() for device, parts in peak_memory(self._run).items()}

    @property
    def disk(self) -> DiskSpace:
        """The bytes of the family, of the checkpoints at their peak, and of what is offloaded to a folder."""
        return disk_space(self._run)

    @property
    def seconds(self) -> float | None:
        """Rough, and for one process. None if the device is not here to be timed."""
        return expected_seconds(self._run) if capacity(self._run.targets[0].device) else None

    @property
    def batch_size(self) -> int:
        return self._run.settings.batch_size

    def room_for_weights(self, gpu_bytes: Sequence[int]) -> list[int]:
        """The most of the model that a device map may put on each GPU. The error names settings that would fit."""
        if room := room_for_weights(self._run, gpu_bytes):
            return room
        sizes = " and ".join(map(gigabytes, gpu_bytes))
        advice = self._advice(lambda run: room_for_weights(run, gpu_bytes) is not None)
        raise LadderError(f"No device map leaves room for the run in {sizes} of GPU memory. {advice}")

    def require_fit(self) -> None:
        """Raise an error that names the settings that would fit, unless these do."""
        if folder := self._run.workspace.folder:
            require_room(folder, self.disk.offloaded, "offloading")
        if not (short := _shortage(self._run)):
            return
        advice = self._advice(lambda run: not _shortage(run))
        raise LadderError(
            f"{short} {advice} To try all the same, use LadderPruner(check_memory=False) (--no-memory-check)."
        )

    def __str__(self) -> str:
        config, targets = self._run.settings, self._run.targets
        lines = [
            f"targets      {sum(target.size for target in targets):,} weights in {len(targets)} tensors",
            f"calibration  {config.num_samples} × {config.seq_len} tokens, and {config.seeded_rows} seeded rows",
        ]
        for rung, budget in self._plan.budgets.items():
            lines.append(f"{'rung ' + show_rung(rung):12} {self._size(self._plan.rungs[rung], budget)}")
        lines += describe_peaks(peak_memory(self._run))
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

    def _advice(self, fits: Callable[[Workload], bool]) -> str:
        fix = next((advice for advice, run in self._alternatives() if fits(run)), None)
        return f"It would fit with {fix}." if fix else "No setting would fit: spread the model over more devices."

    def _alternatives(self) -> Iterator[tuple[str, Workload]]:
        """The least costly first."""
        run = self._run
        count, length = run.settings.num_samples, run.settings.seq_len
        offloading = replace(run, settings=resolve(self._plan.config, run.targets, count, length, offloads=True))
        on_disk, one_row = replace(offloading, workspace=Workspace("folder")), replace(run.settings, batch_size=1)
        yield "batch_size=1 (--batch-size 1)", replace(run, settings=one_row)
        yield "LadderPruner(offload='cpu') (--offload cpu)", replace(offloading, workspace=Workspace("cpu"))
        yield "LadderPruner(offload=DIR) (--offload DIR)", on_disk
        advice = "LadderPruner(offload=DIR) and batch_size=1 (--offload DIR --batch-size 1)"
        yield advice, replace(on_disk, settings=one_row)
        while (length := length // 2) >= 64:
            settings = resolve(replace(self._plan.config, batch_size=1), run.targets, count, length)
            advice = f"LadderPruner(offload=DIR), batch_size=1 and rows of {length} tokens"
            yield f"{advice} (--offload DIR --batch-size 1 --seq-len {length})", replace(on_disk, settings=settings)


def estimate_pruning(
    model: PreTrainedModel,
    config: LadderPruningConfig | None = None,
    calibration_data: DataSource | None = None,
    *,
    offload: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    dense_model: PreTrainedModel | None = None,
) -> Estimate:
    """The memory and time that pruning would take. With `device`, the model may be a skeleton on "meta"."""
    check_model(model)
    with with_offloaded_weights(model):
        plan = pruning_plan(model, config or LadderPruningConfig())
        return estimate_plan(model, plan, calibration_data, offload, device, dense_model)


def estimate_plan(
    model: PreTrainedModel,
    plan: Plan,
    data: DataSource | None,
    offload: str | os.PathLike[str] | None,
    device: str | torch.device | None,
    dense_model: PreTrainedModel | None,
    distributed: bool = True,
) -> Estimate:
    config, place = plan.config, None if device is None else torch.device(device)
    used_on = place or head_device(model)
    if used_on.type not in ("cpu", "cuda"):
        raise LadderError(f"The model is on {used_on}: say with device= whether it would run on 'cpu' or 'cuda'.")
    targets = [replace(target, device=place or target.device) for target in plan.layout.targets]
    run = Workload(
        model=model,
        targets=targets,
        settings=resolve(
            config, targets, *calibration_size(model, used_on, config, data), offloads=offload is not None
        ),
        workspace=Workspace(offload),
        device=place,
        dense_model=dense_model,
        is_self_calibrated=kind_of(config.calibration if data is None else data) is SourceKind.SELF,
        prunes=plan.prunes,
        quantizes=bool(plan.budgets),
        processes=launched_count() if distributed else 1,
    )
    return Estimate(run, plan)


def meter_for(estimate: Estimate, start: float, rungs: Sequence[float]) -> Meter:
    return planned_meter(estimate._run, start, rungs)


def _shortage(run: Workload) -> str | None:
    return shortage(peak_memory(run))


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{max(1, round(seconds / 60))} min"
