"""The time that a run will take: its arithmetic, counted from shapes, over this device's measured speed."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch

from hf_ladder.data.self_written.author import HELD_OUT_TOKENS
from hf_ladder.data.self_written.mixture import SCAN_SHARE
from hf_ladder.data.self_written.writer import rows_at_once
from hf_ladder.pruning.allocation.fast import ACCEPTED_SHARE, FACTORISE_AT_SHARE, REFRESH_AT_SHARE
from hf_ladder.pruning.backends.base import AnyBackend
from hf_ladder.pruning.backends.fisher import Fisher
from hf_ladder.pruning.cost.memory import store_bytes
from hf_ladder.pruning.cost.workload import Workload
from hf_ladder.pruning.curvature.slices import FIRST_SHARE, FIRST_TOKENS, SLICE_SHARE, SLICE_TOKENS, UPDATE_SHARE
from hf_ladder.pruning.passes.statistics import output_blocks
from hf_ladder.pruning.prepare import SCORED_TOKENS
from hf_ladder.pruning.quantization.ends import HEAD_ITERATIONS
from hf_ladder.pruning.quantization.rung import ITERATIONS, TRIAL_ITERATIONS
from hf_ladder.pruning.quantization.trial import TRIAL_TOKENS
from hf_ladder.pruning.repair import rows_per_step
from hf_ladder.pruning.state import solve_cost
from hf_ladder.utils.linalg import matmul
from hf_ladder.utils.progress import Meter


class Speeds(NamedTuple):
    """In seconds."""

    #: For one operation of a product in float32, and of one that may be in bfloat16.
    exact: float
    approximate: float
    #: For one element of a pass over a tensor.
    element: float


#: Units of each kind of work, as a `Meter` counts them.
Work = Counter[str]

#: A progress bar needs only the ratios, so it goes by these and times nothing.
_TYPICAL_SPEEDS = {"cpu": Speeds(7e-12, 3.5e-12, 2e-10), "cuda": Speeds(3e-14, 3e-15, 6e-12)}
#: Typical of a copy between a GPU and ordinary host memory, and of a solid-state disk.
_HOST_BYTES_A_SECOND, _DISK_BYTES_A_SECOND = 6e9, 1.5e9


def expected_seconds(run: Workload) -> float:
    """A rough figure, for one process."""
    device = run.targets[0].device
    costs = _unit_costs(run, _speeds(device, run.matmul_dtype(device)))
    return sum(_cost(work, costs) for work in _stages(run, 0.0, run.settings.sparsities))


def planned_meter(run: Workload, start: float, rungs: Sequence[float]) -> Meter:
    """With a stage for all that comes before the search, and one for each rung from the sparsity `start` on."""
    device = run.targets[0].device
    speeds = _TYPICAL_SPEEDS[device.type]
    if run.matmul_dtype(device) == torch.float32:
        speeds = speeds._replace(approximate=speeds.exact)
    costs = _unit_costs(run, speeds)
    return Meter([_cost(work, costs) for work in _stages(run, start, rungs)], costs)


def _cost(work: Work, costs: dict[str, float]) -> float:
    return sum(units * costs[kind] for kind, units in work.items())


def _unit_costs(run: Workload, speeds: Speeds) -> dict[str, float]:
    """Seconds for one token, but for a solve's unit of `solve_cost`, a factorisation's n³, and a removed weight."""
    settings = run.settings
    weights = sum(target.size for target in run.targets)
    active = sum(target.size // len(target.parts) for target in run.targets)
    head = run.model.get_output_embeddings().weight.numel()
    # A weight takes two operations in a pass, of which about half may be approximate.
    per_weight = speeds.exact + speeds.approximate
    forward = active * per_weight
    grams = sum(target.matrix.shape[-1] * run.factorised_width(target) for target in run.distinct_inputs)
    solves = _solve_seconds(run, speeds, run.backend)
    step_tokens = rows_per_step(settings, weights // 3) * settings.seq_len
    costs = {
        "write": (active + head) * (2 * speeds.exact + speeds.element / rows_at_once(run.targets[0].device)),
        "scan": 2 * active * speeds.exact,
        "predict": 2 * active * speeds.exact,
        "inputs": forward + grams * speeds.exact,
        "outputs": 3 * forward,
        "factor": 2 * run.backend.costs.factorising * speeds.exact,
        "solve": solves / sum(map(solve_cost, run.targets)),
        "round": _solve_seconds(run, speeds, Fisher) / weights / Fisher.schedule.iterations,
        "sweep": 4 * forward,
        "repair": 2.5 * forward + 8 * weights * speeds.element / step_tokens,
        "score": forward + head * per_weight,
    }
    for kind, seconds in _offloading_costs(run, forward, step_tokens).items():
        costs[kind] += seconds
    refresh = run.tokens * costs["inputs"] + _factor_units(run) * costs["factor"]
    if settings.uses_exact_search:  # on average, a round's passes start half-way up the model
        a_round = (refresh + solves + len(run.targets) * run.tokens * costs["score"]) / 2
        return costs | {"remove": a_round * len(run.targets) / settings.step_fraction / weights}
    a_rung = refresh + solves
    return costs | {"remove": a_rung * len(settings.sparsities) / max(1.0, settings.sparsities[-1] * weights)}


def _offloading_costs(run: Workload, forward: float, step_tokens: int) -> dict[str, float]:
    """What `_unit_costs` gain from moving state to and fro, and from running each block again."""
    on_gpu = run.targets[0].device.type == "cuda"
    if not (run.workspace.folder or (run.workspace.offloads and on_gpu)):
        return {}
    per_byte = 1 / _DISK_BYTES_A_SECOND if run.workspace.folder else 1 / _HOST_BYTES_A_SECOND
    held: Counter[str] = sum((store_bytes(run, target) for target in run.targets), Counter())
    inputs = run.block_input_bytes / run.batch_tokens / _HOST_BYTES_A_SECOND
    again = (forward + 2 * inputs) * on_gpu
    return {
        "solve": per_byte * held.total() / sum(map(solve_cost, run.targets)),
        "outputs": again + per_byte * held["statistics"] / run.batch_tokens,
        "sweep": 2 * again + per_byte * ((1 + on_gpu) * held["candidates"] + held["statistics"]) / run.batch_tokens,
        "repair": again + per_byte * held["masks"] / step_tokens,
    }


def _solve_seconds(run: Workload, speeds: Speeds, backend: type[AnyBackend]) -> float:
    """For solving every matrix once."""
    costs, seconds = backend.costs, 0.0
    operation = speeds.approximate if costs.follows_dtype else speeds.exact
    for target in run.targets:
        outputs, width = target.matrix.shape[-2], run.factorised_width(target)
        if backend.needs_output_statistic:
            width += output_blocks(outputs)[1]
        seconds += target.size * (2 * costs.matmuls * width * operation + costs.passes * speeds.element)
    return seconds


def _stages(run: Workload, start: float, rungs: Sequence[float]) -> list[Work]:
    settings = run.settings
    given = settings.num_samples * settings.seq_len
    vocabulary = run.model.get_input_embeddings().weight.shape[0]
    before = Counter(
        write=run.tokens - (0 if run.is_self_calibrated else given) + HELD_OUT_TOKENS,
        scan=min(vocabulary, round(SCAN_SHARE * run.tokens)) if settings.seeded_rows else 0,
        predict=run.tokens + HELD_OUT_TOKENS,
    )
    if run.dense_model is not None:
        before["predict"] += run.tokens
    scoring = Counter(score=(min(given, SCORED_TOKENS) if settings.uses_fast_search else given) + 2 * HELD_OUT_TOKENS)
    plan = _fast_search(run, start, rungs) if settings.uses_fast_search else _other_search(run, start, rungs)
    repairs = [Counter(repair=round(_repair_passes(run, rung) * run.tokens)) for rung in rungs]
    pruning = [search + repair if run.prunes else Counter() for search, repair in zip(plan, repairs, strict=True)]
    return [before, *(work + _quantizing(run) + scoring for work in pruning)]


def _quantizing(run: Workload) -> Work:
    """For one rung."""
    if not run.quantizes:
        return Counter()
    weights, head = sum(target.size for target in run.targets), run.model.get_output_embeddings().weight.numel()
    return Counter(
        outputs=0 if run.prunes else round(min(run.tokens, max(FIRST_SHARE * run.tokens, FIRST_TOKENS))),
        inputs=run.tokens,
        factor=_factor_units(run),
        round=weights * (ITERATIONS + TRIAL_ITERATIONS) + head * HEAD_ITERATIONS // 4,
        sweep=min(run.tokens, TRIAL_TOKENS),
        repair=round(run.settings.scale_repair_passes * run.tokens),
    )


def _repair_passes(run: Workload, sparsity: float) -> float:
    """A repair's length follows the KL, which is not known yet. This curve is fitted to runs on small models."""
    return min(run.settings.repair_passes, 1.8 * sparsity / (1.5 - sparsity)) if sparsity >= 0.35 else 0


def _other_search(run: Workload, start: float, rungs: Sequence[float]) -> list[Work]:
    weights = sum(target.size for target in run.targets)
    outputs = run.tokens if run.backend.needs_output_statistic and not run.settings.uses_exact_search else 0
    return [Counter(remove=round((then - now) * weights), outputs=outputs) for now, then in pairwise([start, *rungs])]


def _fast_search(run: Workload, start: float, rungs: Sequence[float]) -> list[Work]:
    settings, plan = run.settings, []
    shrink = 1 - min(ACCEPTED_SHARE * settings.step_fraction, 0.99)
    solves = sum(map(solve_cost, run.targets))
    refreshed_at = factorised_at = math.inf
    for now, then in pairwise([start, *rungs]):
        work: Work = Counter()
        left = (1 - then) / (1 - now)
        sweeps = max(1, round(math.log(left, shrink))) if then > now else 0
        for sweep in range(sweeps):
            if refreshed_at == math.inf:
                work["solve"] += round((1 - ACCEPTED_SHARE) * solves)
                if run.backend.needs_output_statistic:
                    work["outputs"] += round(min(run.tokens, max(FIRST_SHARE * run.tokens, FIRST_TOKENS)))
            if (density := (1 - now) * left ** (sweep / sweeps)) <= REFRESH_AT_SHARE * refreshed_at:
                refreshed_at = density
                if run.backend.updates_factors and density > FACTORISE_AT_SHARE * factorised_at:
                    work.update(inputs=round(min(run.tokens, max(UPDATE_SHARE * run.tokens, FIRST_TOKENS))))
                else:
                    factorised_at = density
                    work.update(inputs=run.tokens, factor=_factor_units(run))
            work["solve"] += round(ACCEPTED_SHARE * solves)
            work["sweep"] += round(min(run.tokens, max(SLICE_SHARE * run.tokens, SLICE_TOKENS)))

        plan.append(work)
    return plan


def _factor_units(run: Workload) -> int:
    inputs = run.distinct_inputs
    return sum(len(target.parts) * target.matrix.shape[-1] * run.factorised_width(target) ** 2 for target in inputs)


@cache
def _speeds(device: torch.device, matmul_dtype: torch.dtype) -> Speeds:
    side = 4096 if device.type == "cuda" else 1024
    exact, large = torch.ones(side, side, device=device), torch.ones(16, side, side, device=device)
    approximate = exact.to(matmul_dtype)
    return Speeds(
        exact=_best_time(lambda: matmul(exact, exact)) / (2 * side**3),
        approximate=_best_time(lambda: matmul(approximate, approximate)) / (2 * side**3),
        element=_best_time(lambda: large.add_(large)) / large.numel(),
    )


def _best_time(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work().flatten()[0].item()  # reading a value waits for a GPU
        times.append(time.perf_counter() - began)
    return min(times)
