"""The time that a run will take: its arithmetic, counted from shapes, over this device's measured speed."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import torch

from hf_ladder.data.generated.author import HELD_OUT_TOKENS
from hf_ladder.data.generated.mixture import SCAN_SHARE
from hf_ladder.data.generated.writer import ROWS_AT_ONCE
from hf_ladder.pruning.allocation.fast import ACCEPTED_SHARE, REFRESH_AT_SHARE, SLICE_SHARE, SLICE_TOKENS
from hf_ladder.pruning.allocation.sensitivity import FIRST_SHARE, FIRST_TOKENS
from hf_ladder.pruning.cost.memory import Job
from hf_ladder.pruning.passes.statistics import output_blocks
from hf_ladder.pruning.prepare import SCORED_TOKENS
from hf_ladder.pruning.state import solve_cost
from hf_ladder.utils.linalg import matmul
from hf_ladder.utils.progress import Meter

#: Seconds for one operation of a float32 product and of a narrow one, and for one element of a pass.
Speeds = tuple[float, float, float]
#: Units of each kind of work, as a `Meter` counts them.
Work = Counter[str]

#: For each backend: the products with H's factors in one solve, and the passes over the weights.
_SOLVES = {"fisher": (20, 220), "admm": (12, 220), "sparsegpt": (1, 300), "wanda": (0, 150), "magnitude": (0, 60)}
#: What factorising costs, in products of two such matrices.
_FACTORISING = {"fisher": 8.0, "admm": 1.5, "sparsegpt": 1.0}
#: A progress bar needs only the ratios, so it goes by these and times nothing.
_TYPICAL_SPEEDS = {"cpu": (7e-12, 3.5e-12, 2e-10), "cuda": (3e-14, 3e-15, 6e-12)}


def expected_seconds(job: Job) -> float:
    """A rough figure, for one process."""
    device = job.targets[0].device
    costs = _unit_costs(job, _speeds(device, torch.bfloat16 if job.product_bytes(device) == 2 else torch.float32))
    return sum(_cost(work, costs) for work in _stages(job, 0.0, job.config.sparsities))


def planned_meter(job: Job, start: float, rungs: Sequence[float]) -> Meter:
    """With a stage for all that comes before the search, and one for each rung from the sparsity `start` on."""
    device = job.targets[0].device
    wide, short, touch = _TYPICAL_SPEEDS[device.type]
    costs = _unit_costs(job, (wide, short if job.product_bytes(device) == 2 else wide, touch))
    return Meter([_cost(work, costs) for work in _stages(job, start, rungs)], costs)


def _cost(work: Work, costs: dict[str, float]) -> float:
    return sum(units * costs[kind] for kind, units in work.items())


def _unit_costs(job: Job, speeds: Speeds) -> dict[str, float]:
    """Seconds for one token, but for a solve's unit of `solve_cost`, a factorisation's n³, and a removed weight."""
    config, (wide, short, touch) = job.config, speeds
    assert config.step_fraction and config.seq_len
    weights = sum(target.size for target in job.targets)
    active = sum(target.size // len(target.parts) for target in job.targets)
    head = job.model.get_output_embeddings().weight.numel()
    forward = active * (short + wide)
    products, passes = _SOLVES[config.backend]
    is_fisher = config.backend == "fisher"
    reach = sum(t.size * (t.matrix.shape[-1] + is_fisher * output_blocks(t.matrix.shape[-2])[1]) for t in job.targets)
    solves = 2 * products * reach * (short if is_fisher else wide) + passes * weights * touch
    grams = (
        sum(target.matrix.shape[-1] ** 2 for target in job.distinct_inputs()) if config.backend in _FACTORISING else 0
    )
    costs = {
        "write": (active + head) * (2 * wide + touch / ROWS_AT_ONCE),
        "scan": 2 * active * wide,
        "predict": 2 * active * wide,
        "inputs": forward + grams * wide,
        "outputs": 3 * forward,
        "factor": 2 * _FACTORISING.get(config.backend, 0) * wide,
        "solve": solves / sum(map(solve_cost, job.targets)),
        "probe": 4 * forward,
        "repair": 2.5 * forward + 8 * weights * touch / max(256, config.seq_len),
        "score": forward + head * (short + wide),
    }
    refresh = job.tokens * costs["inputs"] + _factor_units(job) * costs["factor"]
    if job.is_exact:
        a_round = (refresh + solves + len(job.targets) * job.tokens * costs["score"]) / 2
        return costs | {"remove": a_round * len(job.targets) / config.step_fraction / weights}
    a_rung = refresh + solves
    return costs | {"remove": a_rung * len(config.sparsities) / max(1.0, config.sparsities[-1] * weights)}


def _stages(job: Job, start: float, rungs: Sequence[float]) -> list[Work]:
    config = job.config
    assert config.num_samples and config.seq_len
    given = config.num_samples * config.seq_len
    vocabulary = job.model.get_input_embeddings().weight.shape[0]
    before = Counter(
        write=job.tokens - (0 if job.is_self_calibrated else given) + HELD_OUT_TOKENS,
        scan=min(vocabulary, round(SCAN_SHARE * job.tokens)) if config.seeded_rows else 0,
        predict=job.tokens * (1 if job.dense_model is None else 2) + HELD_OUT_TOKENS,
    )
    scoring = Counter(score=(min(given, SCORED_TOKENS) if config.uses_fast_search else given) + 2 * HELD_OUT_TOKENS)
    plan = _fast_search(job, start, rungs) if config.uses_fast_search else _other_search(job, start, rungs)
    return [before, *(work + scoring for work in plan)]


def _other_search(job: Job, start: float, rungs: Sequence[float]) -> list[Work]:
    weights = sum(target.size for target in job.targets)
    outputs = job.tokens if job.config.backend == "fisher" and not job.is_exact else 0
    return [Counter(remove=round((then - now) * weights), outputs=outputs) for now, then in pairwise([start, *rungs])]


def _fast_search(job: Job, start: float, rungs: Sequence[float]) -> list[Work]:
    config, plan = job.config, []
    assert config.step_fraction is not None
    shrink = 1 - min(ACCEPTED_SHARE * config.step_fraction, 0.99)
    solves = sum(map(solve_cost, job.targets))
    refreshed_at = math.inf
    for now, then in pairwise([start, *rungs]):
        work: Work = Counter()
        left = (1 - then) / (1 - now)
        sweeps = max(1, round(math.log(left, shrink))) if then > now else 0
        for sweep in range(sweeps):
            if refreshed_at == math.inf:
                work["solve"] += round((1 - ACCEPTED_SHARE) * solves)
                if config.backend == "fisher":
                    work["outputs"] += round(min(job.tokens, max(FIRST_SHARE * job.tokens, FIRST_TOKENS)))
            if (density := (1 - now) * left ** (sweep / sweeps)) <= REFRESH_AT_SHARE * refreshed_at:
                refreshed_at = density
                work.update(inputs=job.tokens, factor=_factor_units(job))
            work["solve"] += round(ACCEPTED_SHARE * solves)
            work["probe"] += round(min(job.tokens, max(SLICE_SHARE * job.tokens, SLICE_TOKENS)))
        # A repair's length follows the KL, which is not known yet. This is how it grows on small models.
        passes = min(config.repair_passes, 1.8 * then / (1.5 - then)) if then >= 0.35 else 0
        work["repair"] += round(passes * job.tokens)
        plan.append(work)
    return plan


def _factor_units(job: Job) -> int:
    return sum(len(target.parts) * target.matrix.shape[-1] ** 3 for target in job.distinct_inputs())


@cache
def _speeds(device: torch.device, narrow: torch.dtype) -> Speeds:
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
