"""Sharing work among the processes that a launcher started. One process alone is the trivial case."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Self, TypeVar, cast

import torch
from accelerate import PartialState
from torch import Tensor, distributed

from hf_ladder.errors import LadderError
from hf_ladder.utils.tensor_store import Bundle, as_tensors

Task = TypeVar("Task")
Value = TypeVar("Value")

#: Results wait to be sent until each process has done about this many tasks. More would even out the work better.
_TASKS_PER_WAVE = 12
#: How long processes wait for one that writes a checkpoint or factorises a matrix. Less shows a hang sooner.
_PATIENCE = timedelta(hours=2)


def launched_count() -> int:
    """How many processes there are, whether or not they have connected yet."""
    return distributed.get_world_size() if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that share a run.

    Every method but `share`, `equal_share` and `deal` must be called by all the processes, in the same order.
    """

    index: int = 0
    count: int = 1
    device: torch.device | None = None

    @classmethod
    def launched(cls, on_cpu: bool) -> Self:
        if not distributed.is_initialized():
            if launched_count() == 1:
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

    def equal_share(self, tasks: int) -> Iterator[tuple[int, bool]]:
        """This process's tasks by number, and whether each counts: under FSDP, all must make as many passes."""
        for first in range(0, tasks, self.count):
            yield (first + self.index) % tasks, first + self.index < tasks

    def deal(self, costs: Mapping[Task, float]) -> dict[Task, int]:
        """Give each task, the costliest first, to the process that has least to do."""
        loads, owners = [0.0] * self.count, {}
        for task in sorted(costs, key=lambda task: -costs[task]):
            owners[task] = loads.index(min(loads))
            loads[owners[task]] += costs[task]
        return owners

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the processes, in place."""
        if self.count > 1:
            total = tensor.to(self.device).contiguous()
            distributed.all_reduce(total)
            tensor.copy_(total)
        return tensor

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def require_same(self, value: object, what: str) -> None:
        if any(other != value for other in self.gather(value)):
            raise LadderError(
                f"The processes work together, but differ in {what}. To let each prune by itself, use "
                "LadderPruner(distributed=False)."
            )

    def send(self, bundle: Bundle | None, owner: int) -> Bundle:
        """Give every process the owner's bundle of tensors."""
        if self.count == 1:
            assert bundle is not None
            return bundle
        tensors = as_tensors(bundle or {})
        layouts = self.gather({key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()})
        received = {}
        for key, (shape, dtype) in layouts[owner].items():
            if owner == self.index:
                received[key] = tensors[key].to(self.device).contiguous()
            else:
                received[key] = torch.empty(shape, dtype=dtype, device=self.device)
            distributed.broadcast(received[key].view(-1).view(torch.uint8), owner)
        return cast(Bundle, received)

    def compute(self, costs: Mapping[Task, float], work: Callable[[Task], Bundle]) -> Iterator[tuple[Task, Bundle]]:
        """Have each task done by one process, and its result given to all."""
        tasks = list(costs)
        size = 1 if self.count == 1 else _TASKS_PER_WAVE * self.count
        for start in range(0, len(tasks), size):
            owners = self.deal({task: costs[task] for task in tasks[start : start + size]})
            done = {task: work(task) for task, owner in owners.items() if owner == self.index}
            for task, owner in owners.items():
                yield task, self.send(done.pop(task, None), owner)


ALONE = Ranks()
