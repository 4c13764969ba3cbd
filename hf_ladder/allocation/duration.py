"""The time that a run will take: its arithmetic, counted from shapes, over this device's measured speed."""

import math
import time
from collections.abc import Callable
from functools import cache

import torch

from ..access.statistics import output_blocks
from ..linalg import matmul
from .fast import ACCEPTED_SHARE, SLICE_SHARE, SLICE_TOKENS, SWEEPS_PER_REFRESH
from .memory import Job

#: For each backend: the products with H's factors in one solve, and the passes over the weights.
_SOLVES = {"fisher": (20, 220), "admm": (12, 220), "sparsegpt": (1, 300), "wanda": (0, 150), "magnitude": (0, 60)}
#: What factorising costs, in products of two such matrices.
_FACTORISING = {"fisher": 8.0, "admm": 1.5, "sparsegpt": 1.0}


def expected_seconds(job: Job) -> float:
    """A rough figure, for one process."""
    config, device = job.config, job.targets[0].device
    assert config.step_fraction is not None and config.num_samples and config.seq_len
    narrow = torch.bfloat16 if job.product_bytes(device) == 2 else torch.float32
    wide, short, touch = _speeds(device, narrow)
    widths = [(len(target.parts), target.matrix.shape[-1]) for target in job.distinct_inputs()]
    weights = sum(target.size for target in job.targets)
    forward = 2 * sum(target.size // len(target.parts) for target in job.targets) * (short + wide) / 2

    products, passes = _SOLVES[config.backend]
    is_fisher = config.backend == "fisher"
    reach = sum(t.size * (t.matrix.shape[-1] + is_fisher * output_blocks(t.matrix.shape[-2])[1]) for t in job.targets)
    solves = 2 * products * reach * (short if is_fisher else wide) + passes * weights * touch
    refresh = job.tokens * forward
    if config.backend in _FACTORISING:
        refresh += wide * sum(
            job.tokens * n**2 + 2 * _FACTORISING[config.backend] * count * n**3 for count, n in widths
        )
    scoring = (
        config.num_samples * config.seq_len * (forward + 2 * wide * job.model.get_output_embeddings().weight.numel())
    )

    rungs, last = len(config.sparsities), config.sparsities[-1]
    if config.allocation != "ladder":
        return rungs * (refresh + solves + scoring * (1 + 2 * is_fisher))
    if job.is_exact:
        rounds = len(job.targets) * last / config.step_fraction
        return rounds * (refresh + solves + len(job.targets) * scoring) / 2
    sweeps = max(rungs, math.log1p(-last) / math.log1p(-min(ACCEPTED_SHARE * config.step_fraction, 0.99)))
    probe = 5 * forward * min(job.tokens, max(SLICE_SHARE * config.num_samples * config.seq_len, SLICE_TOKENS))
    steps = job.tokens / max(256, config.seq_len)
    repair = config.repair_passes * (3 * forward * job.tokens + 10 * steps * weights * touch)
    searching = solves + sweeps * (ACCEPTED_SHARE * solves + probe) + math.ceil(sweeps / SWEEPS_PER_REFRESH) * refresh
    return searching + (rungs + 4) * scoring + sum(share >= 0.5 for share in config.sparsities) * repair


@cache
def _speeds(device: torch.device, narrow: torch.dtype) -> tuple[float, float, float]:
    """Seconds for one operation of a float32 product and of a `narrow` one, and for one element of a pass."""
    side = 4096 if device.type == "cuda" else 1024
    wide, large = torch.ones(side, side, device=device), torch.ones(16, side, side, device=device)
    short = wide.to(narrow)
    return (
        _best_time(lambda: matmul(wide, wide)) / (2 * side**3),
        _best_time(lambda: matmul(short, short)) / (2 * side**3),
        _best_time(lambda: large.add_(large)) / large.numel(),
    )


def _best_time(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work().flatten()[0].item()  # reading a value waits for a GPU
        times.append(time.perf_counter() - began)
    return min(times)
