"""Sharing work among the processes that a launcher started. One process alone is the trivial case."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from accelerate import PartialState
from torch import Tensor, distributed

from hf_ladder.errors import LadderError
from hf_ladder.utils.tensor_store import Tensors

Job = TypeVar("Job")

#: Results wait to be sent until each process has done about this many jobs. More would even out the work better.
_JOBS_PER_WAVE = 12
#: One process may write a checkpoint, or factorise a large matrix, while the others wait.
_PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    """Every method but `share`, `equal_share` and `deal` must be called by all the processes, in the same order."""

    index: int = 0
    count: int = 1
    device: torch.device | None = None

    @classmethod
    def launched(cls, on_cpu: bool) -> Self:
        if not distributed.is_initialized():
            if int(os.environ.get("WORLD_SIZE", "1")) == 1:
                return cls()
            PartialState(cpu=on_cpu, timeout=_PATIENCE)
        if not distributed.is_initialized():
            raise LadderError("The launched processes are not connected. On a CPU, set ACCELERATE_USE_CPU=1.")
        is_cuda = "nccl" in distributed.get_backend()
        device = torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")
        return cls(distributed.get_rank(), distributed.get_world_size(), device)

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def share(self, numbers: Tensor) -> Tensor:
        return numbers[self.index :: self.count]

    def equal_share(self, jobs: int) -> Iterator[tuple[int, bool]]:
        """This process's jobs by number, and whether each counts: under FSDP, all must make as many passes."""
        for first in range(0, jobs, self.count):
            yield (first + self.index) % jobs, first + self.index < jobs

    def deal(self, costs: Mapping[Job, float]) -> dict[Job, int]:
        """Give each job, the costliest first, to the process that has least to do."""
        loads, owners = [0.0] * self.count, {}
        for job in sorted(costs, key=lambda job: -costs[job]):
            owners[job] = loads.index(min(loads))
            loads[owners[job]] += costs[job]
        return owners

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            total = tensor.to(self.device).contiguous()
            distributed.all_reduce(total)
            tensor.copy_(total)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def require_same(self, value: Any, what: str) -> None:
        if any(other != value for other in self.gather(value)):
            raise LadderError(
                f"The processes work together, but differ in {what}. To let each prune by itself, use "
                "LadderPruner(distributed=False)."
            )

    def send(self, tensors: Tensors | None, owner: int) -> Tensors:
        """Give every process the owner's tensors."""
        if self.count == 1:
            assert tensors is not None
            return tensors
        layouts = self.gather(tensors and {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()})
        received = {}
        for key, (shape, dtype) in layouts[owner].items():
            if tensors is not None and owner == self.index:
                received[key] = tensors[key].to(self.device).contiguous()
            else:
                received[key] = torch.empty(shape, dtype=dtype, device=self.device)
            distributed.broadcast(received[key].view(-1).view(torch.uint8), owner)
        return received

    def compute(self, costs: Mapping[Job, float], work: Callable[[Job], Tensors]) -> Iterator[tuple[Job, Tensors]]:
        """Have each job done by one process, and its result given to all."""
        jobs, size = list(costs), 1 if self.count == 1 else _JOBS_PER_WAVE * self.count
        for start in range(0, len(jobs), size):
            owners = self.deal({job: costs[job] for job in jobs[start : start + size]})
            done = {job: work(job) for job, owner in owners.items() if owner == self.index}
            for job, owner in owners.items():
                yield job, self.send(done.pop(job, None), owner)


ALONE = Ranks()
