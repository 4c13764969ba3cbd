"""The time that a run will take, coarsely: a count of its arithmetic, over this device's measured speed."""

import math
import time
from functools import cache, cached_property
from itertools import pairwise

import torch

from hf_ladder.calibration.text import SCORED_TOKENS
from hf_ladder.curvature.moments import output_blocks
from hf_ladder.data.self_written.author import HELD_OUT_TOKENS
from hf_ladder.data.self_written.writer import sequences_at_once
from hf_ladder.pipeline.cost.memory import distinct_inputs, factorised_size, product_dtype, store_bytes
from hf_ladder.pipeline.plan import Plan
from hf_ladder.pruning.backends.fisher import Fisher
from hf_ladder.quantization.ends import HEAD_ITERATIONS
from hf_ladder.quantization.quantizer import ITERATIONS, TRIAL_ITERATIONS
from hf_ladder.quantization.scales import REPAIR_PASSES
from hf_ladder.rung_names import Rungs
from hf_ladder.utils.linalg import matmul
from hf_ladder.utils.progress import Step

#: Typical seconds for one element of a pass over a large tensor.
_ELEMENT_SECONDS = {"cpu": 2e-10, "cuda": 6e-12}
#: Typical seconds that Python takes to run one matrix, with what surrounds it, however little there is to compute.
_CALL_SECONDS = 1e-4
#: Typical of a copy between a GPU and ordinary host memory, and of a solid-state disk.
_HOST_BYTES_A_SECOND, _DISK_BYTES_A_SECOND = 6e9, 1.5e9
#: A pass forward and back, with an update of the weights, in passes forward.
_TRAINING_PASSES = 3
#: Products are timed on ever larger matrices, until one takes this long. Shorter times would be mostly overhead.
_TIMED_SECONDS, _TIMED_SIDES = 2e-3, (256, 512, 1024, 2048, 4096)


def written_tokens(plan: Plan) -> int:
    return plan.written * plan.length + HELD_OUT_TOKENS


def planned_steps(plan: Plan, start: float, rungs: Rungs) -> list[Step]:
    """List the steps of a run that makes `rungs` from the sparsity `start`, with the seconds that one process takes."""
    prices, rounding_prices = _Prices(plan), _Prices(plan.rounding or plan)
    config, tokens = plan.config, plan.tokens
    dense_tokens = tokens * (2 if plan.dense_model else 1) + HELD_OUT_TOKENS
    steps = [Step("Writing text", prices.writing()), Step("Gathering statistics", prices.forward(dense_tokens))]
    scored = min(tokens, SCORED_TOKENS) if config.uses_fast_search else tokens
    for name, (before, after) in zip(rungs, pairwise([start, *rungs.values()]), strict=True):
        if plan.allocation and after > before:
            work = plan.allocation.work(config, len(plan.targets), before, after, before == start)
            seconds = prices.forward(work.passes * tokens) + work.solves * prices.solving()
            steps.append(Step("Pruning", seconds + work.refreshes * prices.refreshing(), name))
            if plan.repair_passes:
                # A repair's length follows the KL, which is not known yet. Small models' grows like this.
                passes = min(plan.repair_passes, 2 * after**2)
                steps.append(Step("Repairing", prices.forward(_TRAINING_PASSES * passes * tokens), name))
        if name in plan.budgets:
            solves = (ITERATIONS + TRIAL_ITERATIONS) / Fisher.schedule.iterations
            seconds = rounding_prices.refreshing() + solves * rounding_prices.solving() + prices.rounding_the_head()
            steps.append(Step("Quantizing", seconds + prices.forward(_TRAINING_PASSES * REPAIR_PASSES * tokens), name))
        steps.append(Step("Scoring", prices.forward(scored + 2 * HELD_OUT_TOKENS, with_head=True), name))
    return steps


class _Prices:
    """Seconds for each kind of work on a plan's model and device."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._device = plan, plan.targets[0].device
        self._exact = _operation_seconds(self._device, torch.float32)
        self._approximate = _operation_seconds(self._device, product_dtype(plan, self._device))
        self._element = _ELEMENT_SECONDS[self._device.type]
        #: The weights that one token meets, which with experts are not all.
        self._active = sum(target.size // len(target.parts) for target in plan.targets)
        self._head = plan.model.get_output_embeddings().weight.numel()
        # A weight takes two operations. A CPU computes about half of a pass in float32, whatever the model's dtype.
        is_narrow = self._device.type == "cuda" and plan.targets[0].dtype.itemsize == 2
        self._per_weight = self._approximate + (self._approximate if is_narrow else self._exact)

    def forward(self, tokens: float, with_head: bool = False) -> float:
        """Price running the model on so many tokens. Most passes take only a sample of the head."""
        plan, weights = self._plan, self._active + (self._head if with_head else 0)
        batches = tokens / (plan.batch_size * plan.length)
        return tokens * weights * self._per_weight + batches * (len(plan.targets) * _CALL_SECONDS + self._fetching)

    def writing(self) -> float:
        """Price the model's writing, a token at a time for many sequences at once. Each step reads all the weights."""
        plan, weights = self._plan, self._active + self._head
        steps = plan.length * math.ceil(1 + plan.written / sequences_at_once(self._device))
        a_step = len(plan.targets) * _CALL_SECONDS + weights * self._element
        return written_tokens(plan) * weights * self._per_weight + steps * a_step

    def refreshing(self) -> float:
        """Price measuring and factorising every H."""
        if (backend := self._plan.backend).input_statistic == "none":
            return 0
        seconds = self.forward(self._plan.tokens)
        for target in distinct_inputs(self._plan):
            inputs, size = target.matrix.shape[-1], factorised_size(self._plan, target)
            factorising = 2 * backend.costs.factorising * len(target.parts) * inputs * size**2
            seconds += self._plan.tokens * inputs * size * self._per_weight / 2 + factorising * self._exact
        return seconds

    def solving(self) -> float:
        """Price solving every matrix once."""
        backend, seconds = self._plan.backend, 0.0
        costs = backend.costs
        operation = self._approximate if backend.follows_dtype else self._exact
        for target in self._plan.targets:
            size = factorised_size(self._plan, target)
            size += output_blocks(target.matrix.shape[-2])[1] if backend.needs_output_statistic else 0
            seconds += target.size * (2 * costs.matmuls * size * operation + costs.passes * self._element)
        return seconds + len(self._plan.targets) * costs.passes * _CALL_SECONDS / 10

    def rounding_the_head(self) -> float:
        """Price quantizing the head at one width. Each iteration is one product in float32."""
        hidden_size = self._plan.model.get_output_embeddings().weight.shape[1]
        return HEAD_ITERATIONS * self._head * 2 * hidden_size * self._exact

    @cached_property
    def _fetching(self) -> float:
        """One batch's share of moving offloaded state to and fro."""
        workspace = self._plan.workspace
        if not (workspace.folder or (workspace.offloads and self._device.type == "cuda")):
            return 0
        held = sum(parts.total() for parts in store_bytes(self._plan).values())
        return held / _TRAINING_PASSES / (_DISK_BYTES_A_SECOND if workspace.folder else _HOST_BYTES_A_SECOND)


@cache
def _operation_seconds(device: torch.device, dtype: torch.dtype) -> float:
    """Time one operation of a large matrix product."""
    for side in _TIMED_SIDES:
        matrix, times = torch.ones(side, side, device=device, dtype=dtype), []
        for _ in range(3):
            began = time.perf_counter()
            matmul(matrix, matrix)[0, 0].item()  # reading a value waits for a GPU
            times.append(time.perf_counter() - began)
        if min(times) > _TIMED_SECONDS:
            break
    return min(times) / (2 * side**3)
