"""The memory that a run will need, worked out from shapes alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from hf_ladder.data.self_written.author import SCORED_AT_ONCE
from hf_ladder.data.self_written.writer import CACHE_SHARE, rows_at_once
from hf_ladder.losses.cheap_heads import sampled_vocabulary_size
from hf_ladder.losses.comparison import logits_bytes
from hf_ladder.losses.heads import logit_cap
from hf_ladder.models.memory import (
    HOST,
    LIBRARY_BYTES,
    Peaks,
    cache_values,
    capacity,
    channels_by_block,
    saved_bytes_by_block,
)
from hf_ladder.models.modes import working_dtype
from hf_ladder.models.placement import execution_devices
from hf_ladder.models.targets import Target, find_ends
from hf_ladder.pruning.backup import backup_folder
from hf_ladder.pruning.cost.workload import Workload
from hf_ladder.pruning.passes.statistics import output_blocks
from hf_ladder.pruning.passes.working_mode import changed_in_place

#: Float32 temporaries: of a matrix while it is solved or rounded, and of a block of H while it is factorised.
_SOLVE_COPIES, _ROUNDING_COPIES = 8, 11
_FACTOR_COPIES = 5
#: For each weight of a table that is decoded whole: its value in float32, and its place in the mask.
_DECODING_BYTES = 5
#: A block's backward pass holds so many times what was saved for it, since that is kept for a second pass.
_BACKWARD_FACTOR = 1.6


def peak_memory(run: Workload) -> Peaks:
    parts: Peaks = defaultdict(Counter)
    parts[HOST]["libraries"] = LIBRARY_BYTES["cpu"]
    _add_weights(run, parts)
    _add_stores(run, parts)
    for device in {target.device for target in run.targets}:
        parts[device]["libraries"] = LIBRARY_BYTES[device.type]
        parts[device]["working space"] = working_space(
            run, [target for target in run.targets if target.device == device]
        )
    device = run.targets[0].device
    if run.workspace.offloads and device != HOST:
        parts[HOST]["working space"] = run.block_input_bytes
    # Text is written before the stores fill, so only what it needs beyond them adds to the peak.
    later = parts[device].total() - parts[device]["weights"] - parts[device]["libraries"]
    parts[device]["writing text"] = max(0, _writing_bytes(run, parts[device].total() - later) - later)
    return dict(parts)


def store_bytes(run: Workload, target: Target) -> Counter[str]:
    """What the search keeps for a target between its steps."""
    settings, mask_bytes = run.settings, target.size // 8
    held = Counter(masks=mask_bytes)
    if not run.prunes:  # codes take the candidates' place
        held["codes"] = target.size // 2
    elif settings.uses_fast_search:
        experts, outputs, inputs = target.stack_shape
        in_bytes = run.matmul_dtype(target.device) != torch.float32
        held["candidates"] = mask_bytes + (
            target.size + 4 * experts * (outputs + inputs) if in_bytes else 4 * target.size
        )
    elif settings.uses_exact_search:
        held["candidates"] = mask_bytes + target.parameter.nbytes
    factor_bytes = run.factor_dtype(target.device).itemsize
    if run.backend.needs_output_statistic:  # G's float32 sums, and its factors
        count, width = output_blocks(target.matrix.shape[-2])
        held["statistics"] += len(target.parts) * count * width**2 * (4 + factor_bytes)
    if target in run.distinct_inputs and (settings.uses_fast_search or target.block == run.targets[-1].block):
        held["statistics"] += _moments(run, target) * factor_bytes
    return held


def averaging_bytes(run: Workload, target: Target) -> int:
    """During a repair, each of several processes keeps the weights as they were when they last averaged them."""
    if run.processes == 1 or not run.settings.repair_passes:
        return 0
    dtype = target.dtype if changed_in_place([target]) else working_dtype(target.dtype, target.device)
    return target.size * dtype.itemsize


def rung_bytes(run: Workload, target: Target, rungs: Sequence[float]) -> int:
    survivor_bytes = target.size // 2 if run.quantizes else target.parameter.nbytes
    return int(sum((1 - share) * survivor_bytes + target.size // 8 for share in rungs))


def _writing_bytes(run: Workload, held: int) -> int:
    device = run.targets[0].device
    rows = run.settings.seeded_rows + run.settings.num_samples * run.is_self_calibrated
    row_bytes = run.settings.seq_len * cache_values(run.model) * working_dtype(run.model.dtype, device).itemsize
    wanted = min(rows, rows_at_once(device)) * row_bytes
    room = capacity(device)
    # It takes as many rows as there is room for, so a GPU that is not here need only hold one.
    return min(wanted, max(row_bytes, 0 if room is None else int(CACHE_SHARE * (room - held))))


def _add_weights(run: Workload, parts: Peaks) -> None:
    stays = {target.name for target in changed_in_place(run.targets)}
    for model in filter(None, (run.model, run.dense_model)):
        devices = execution_devices(model)
        for name, parameter in model.named_parameters():
            used_on = run.device or devices[id(parameter)]
            held_on = run.device or (HOST if parameter.is_meta else parameter.device)
            dtype = working_dtype(parameter.dtype, used_on)
            parts[held_on]["weights"] += parameter.nbytes
            if name not in stays and (used_on, dtype) != (held_on, parameter.dtype):
                parts[used_on]["weights"] += parameter.numel() * dtype.itemsize


def _add_stores(run: Workload, parts: Peaks) -> None:
    settings, workspace = run.settings, run.workspace
    if workspace.folder:
        return
    in_place = changed_in_place(run.targets)
    backed_up_here = set() if backup_folder(in_place, workspace) else set(in_place)
    # Fast search drops its candidates at the last rung. That rung and its repair's backup then take their place.
    makes_room = settings.uses_fast_search and run.prunes and (workspace.offloads or run.targets[0].device == HOST)
    rungs = settings.sparsities[:-1] if makes_room else settings.sparsities
    for target in run.targets:
        # For a repair, for a failure, and of the weights that the next rung is pruned from.
        for_repair = 1 - min(rungs) if settings.repair_passes and rungs else 0
        backups = for_repair, target in backed_up_here, run.quantizes and run.prunes
        parts[HOST].update(backups=int(sum(backups) * target.parameter.nbytes), rungs=rung_bytes(run, target, rungs))
        home = parts[HOST if workspace.offloads else target.device]
        home.update(store_bytes(run, target))
        home["averaging"] += averaging_bytes(run, target)


def working_space(run: Workload, here: Sequence[Target]) -> int:
    """On a device that runs the targets `here`."""
    device = here[0].device
    item_bytes = working_dtype(here[0].dtype, device).itemsize
    head = run.model.get_output_embeddings().weight
    predictions = run.tokens * head.shape[1] * item_bytes
    lasting = predictions
    if run.matmul_dtype(device).itemsize < item_bytes:  # a bfloat16 copy of the head
        lasting += 2 * head.numel()
    solve = max(_solve_bytes(run, target) for target in here)
    if run.quantizes:  # the rounded embeddings and head, and their codes
        ends = [end.size for end in find_ends(run.model)]
        lasting += sum(ends) * (item_bytes + 1)
        solve = max(solve, _DECODING_BYTES * max(ends))
    factor = predictions  # as many activations, between two blocks
    if run.backend.input_statistic == "full":
        block = sum(_moments(run, target) for target in run.distinct_inputs if target.block == here[-1].block)
        factor += 4 * (block + _FACTOR_COPIES * max(map(run.factorised_width, here)) ** 2)
    scoring, passes = logits_bytes(min(run.batch_tokens, SCORED_AT_ONCE), len(head), device), _pass_bytes(run, here)
    if device == HOST:  # its allocator keeps the small blocks of a pass while the large ones of a solve come and go
        return lasting + passes + max(solve, factor)
    return lasting + max(passes, scoring, solve, factor)


def _solve_bytes(run: Workload, target: Target) -> int:
    values = (_ROUNDING_COPIES if run.quantizes else _SOLVE_COPIES) * target.size // len(target.parts)
    if target.experts:  # one expert is solved at a time, between two copies of the whole stack
        values += 2 * target.size
    return 4 * values


def _pass_bytes(run: Workload, targets: Sequence[Target]) -> int:
    """For one batch. The logits are gone by the time that the backward pass begins."""
    settings, device, head = run.settings, targets[0].device, run.model.get_output_embeddings().weight
    value_bytes = working_dtype(targets[0].dtype, device).itemsize
    blocks = saved_bytes_by_block(run.model, targets, value_bytes, settings.seq_len, device)
    sampled = sampled_vocabulary_size(head, sum(target.size for target in run.targets))
    width = sampled if settings.allows_approximation else len(head)
    logits = logits_bytes(run.batch_tokens, width, device, logit_cap(run.model))
    goes_backward = settings.uses_fast_search or run.backend.needs_output_statistic
    if not goes_backward or (run.workspace.offloads and device != HOST):
        return max(logits, int(_BACKWARD_FACTOR * max(blocks) * run.batch_tokens))
    # What each candidate adds to the outputs is kept from the first backward pass for the second.
    shifts = sum(channels_by_block(run.model, targets, inputs=False)) * run.matmul_dtype(device).itemsize
    going_back = shifts * (settings.uses_fast_search and run.prunes) + (_BACKWARD_FACTOR - 1) * max(blocks)
    return sum(blocks) * run.batch_tokens + max(logits, int(going_back * run.batch_tokens))


def _moments(run: Workload, target: Target) -> int:
    """The values of its H that are kept."""
    return len(target.parts) * target.matrix.shape[-1] * run.factorised_width(target)
