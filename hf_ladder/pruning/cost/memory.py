"""The memory that a run will need, worked out from shapes alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from hf_ladder.data.generated.writer import CACHE_SHARE, ROWS_AT_ONCE
from hf_ladder.models.memory import cache_values, capacity
from hf_ladder.models.modes import working_dtype
from hf_ladder.models.placement import execution_devices
from hf_ladder.models.targets import Target, find_ends
from hf_ladder.pruning.cost.workload import HOST, Workload
from hf_ladder.pruning.passes.statistics import output_blocks
from hf_ladder.pruning.passes.working_mode import is_worked_on_a_copy

_LIBRARIES = {"cpu": 0.55e9, "cuda": 0.6e9}
#: Float32 temporaries: of a matrix while it is solved, and of an H while it is factorised.
_SOLVE_COPIES = 11
_FACTOR_COPIES = 5
#: What a backward pass needs for each token, in values for each input and output of a target.
_SAVED_PER_CHANNEL = 1.1


def peak_memory(run: Workload) -> dict[torch.device, Counter[str]]:
    """For each device, the bytes of each part of its peak."""
    parts: dict[torch.device, Counter[str]] = defaultdict(Counter)
    parts[HOST]["libraries"] = int(_LIBRARIES["cpu"])
    _add_weights(run, parts)
    _add_stores(run, parts)
    for device in {target.device for target in run.targets}:
        parts[device]["libraries"] = int(_LIBRARIES[device.type])
        parts[device]["working space"] = _working_space(run, device)
    if run.workspace.offloads and run.targets[0].device != HOST:
        parts[HOST]["working space"] = _saved_activations(run, run.targets)
    device = run.targets[0].device
    # Text is written before the stores fill, so only what it needs beyond them adds to the peak.
    later = parts[device].total() - parts[device]["weights"] - parts[device]["libraries"]
    parts[device]["writing text"] = max(0, _writing_bytes(run, parts[device].total() - later) - later)
    return dict(parts)


def _writing_bytes(run: Workload, held: int) -> int:
    device = run.targets[0].device
    rows = run.settings.seeded_rows + run.settings.num_samples * run.is_self_calibrated
    row_bytes = run.settings.seq_len * cache_values(run.model) * working_dtype(run.model.dtype, device).itemsize
    wanted = min(rows, ROWS_AT_ONCE) * row_bytes
    room = capacity(device)
    return wanted if room is None else min(wanted, max(row_bytes, int(CACHE_SHARE * (room - held))))


def _add_weights(run: Workload, parts: dict[torch.device, Counter[str]]) -> None:
    stays = {id(target.parameter) for target in run.targets if not is_worked_on_a_copy(target)}
    for model in filter(None, (run.model, run.dense_model)):
        devices = execution_devices(model)
        for parameter in model.parameters():
            used_on = run.device or devices[id(parameter)]
            held_on = run.device or (HOST if parameter.is_meta else parameter.device)
            dtype = working_dtype(parameter.dtype, used_on)
            parts[held_on]["weights"] += parameter.nbytes
            if id(parameter) not in stays and (used_on, dtype) != (held_on, parameter.dtype):
                parts[used_on]["weights"] += parameter.numel() * dtype.itemsize


def _add_stores(run: Workload, parts: dict[torch.device, Counter[str]]) -> None:
    settings, workspace = run.settings, run.workspace
    if workspace.is_on_disk:
        return

    def home(target: Target) -> Counter[str]:
        return parts[HOST if workspace.offloads else target.device]

    # Fast search drops its candidates at the last rung. That rung and its repair's backup then take their place.
    makes_room = settings.uses_fast_search and run.prunes and (workspace.offloads or run.targets[0].device == HOST)
    rungs = settings.sparsities[:-1] if makes_room else settings.sparsities
    for target in run.targets:
        own_bytes, mask_bytes = target.size * target.dtype.itemsize, target.size // 8
        if settings.repair_passes and rungs:
            parts[HOST]["backups"] += own_bytes
        if not is_worked_on_a_copy(target):
            parts[HOST]["backups"] += own_bytes
        survivor_bytes = target.size // 2 if run.quantizes else own_bytes
        parts[HOST]["rungs"] += int(sum((1 - share) * survivor_bytes + mask_bytes for share in rungs))
        home(target)["masks"] += mask_bytes
        if run.quantizes and run.prunes:  # the weights that the next rung is pruned from
            parts[HOST]["backups"] += own_bytes
        if not run.prunes:  # codes take the candidates' place
            home(target)["codes"] += survivor_bytes
        elif settings.uses_fast_search:
            home(target)["candidates"] += mask_bytes + target.size * run.matmul_dtype(target.device).itemsize
        elif settings.uses_exact_search:
            home(target)["candidates"] += mask_bytes + own_bytes
        if run.backend.needs_output_statistic:  # G's float32 sums, and its factors
            count, width = output_blocks(target.matrix.shape[-2])
            item_bytes = 4 + run.factor_dtype(target.device).itemsize
            home(target)["statistics"] += len(target.parts) * count * width**2 * item_bytes
    for target in run.distinct_inputs():
        if settings.uses_fast_search or target.block == run.targets[-1].block:
            home(target)["statistics"] += _factors(run, target) * run.factor_dtype(target.device).itemsize


def _working_space(run: Workload, device: torch.device) -> int:
    here = [target for target in run.targets if target.device == device]
    last_block = [target for target in here if target.block == here[-1].block]
    item_bytes = working_dtype(here[0].dtype, device).itemsize
    head = run.model.get_output_embeddings().weight
    # The dense model's predictions, and the activations between two blocks.
    lasting = 2 * run.tokens * head.shape[1] * item_bytes
    if run.matmul_dtype(device).itemsize < item_bytes:  # a bfloat16 copy of the head
        lasting += 2 * head.numel()
    if run.quantizes:  # the rounded embeddings and head, and their codes
        lasting += sum(end.size for end in find_ends(run.model)) * (item_bytes + 1)
    solve = max(map(_solve_bytes, here))
    factor = 0
    if run.backend.input_statistic == "full":
        block = sum(_moments(target) for target in run.distinct_inputs() if target.block == here[-1].block)
        factor = 4 * (block + _FACTOR_COPIES * max(map(run.factorised_width, here)) ** 2)
    is_parked = run.workspace.offloads and device != HOST
    passes = _saved_activations(run, last_block if is_parked else here)
    if device == HOST:  # its allocator keeps the small blocks of a pass while the large ones of a solve come and go
        return lasting + passes + max(solve, factor)
    return lasting + max(passes, solve, factor)


def _solve_bytes(target: Target) -> int:
    values = _SOLVE_COPIES * target.size // len(target.parts)
    if target.experts:  # one expert is solved at a time, between two copies of the whole stack
        values += 2 * target.size
    return 4 * values


def _saved_activations(run: Workload, targets: Sequence[Target]) -> int:
    settings, device = run.settings, targets[0].device
    if not (settings.uses_fast_search or run.backend.needs_output_statistic):  # then no pass goes backward
        targets = [target for target in targets if target.block == targets[-1].block]
    experts_per_token = getattr(run.model.config.get_text_config(), "num_experts_per_tok", None)
    item_bytes = working_dtype(targets[0].dtype, device).itemsize
    per_token = 0.0
    for target in targets:
        outputs, inputs = target.matrix.shape[-2:]
        saved = _SAVED_PER_CHANNEL * item_bytes * (inputs + outputs)
        if settings.uses_fast_search:  # what each candidate adds to the outputs
            saved += outputs * run.matmul_dtype(device).itemsize
        per_token += min(len(target.parts), experts_per_token or len(target.parts)) * saved
    return int(per_token * run.batch_tokens)


def _factors(run: Workload, target: Target) -> int:
    return len(target.parts) * target.matrix.shape[-1] * run.factorised_width(target)


def _moments(target: Target) -> int:
    return len(target.parts) * target.matrix.shape[-1] ** 2
