"""The memory that a run will need, worked out from shapes alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch

from hf_ladder.calibration.working_mode import changed_in_place
from hf_ladder.curvature.moments import output_blocks
from hf_ladder.data.self_written.author import SCORED_AT_ONCE
from hf_ladder.data.self_written.writer import CACHE_SHARE, sequences_at_once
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
from hf_ladder.pipeline.backup import backup_folder
from hf_ladder.pipeline.plan import Plan
from hf_ladder.pruning.allocation.fast import FastSearch
from hf_ladder.runtime.size import held_bytes
from hf_ladder.utils.linalg import block_size, has_fast_bfloat16

#: Float32 temporaries: of a matrix while it is solved or rounded, and of a block of H while it is factorised.
_SOLVE_COPIES, _ROUNDING_COPIES = 8, 11
_FACTOR_COPIES = 5
#: For each weight of a table that is decoded whole: its value in float32, and its place in the mask.
_DECODING_BYTES = 5
#: A block's backward pass holds so many times what was saved for it, since that is kept for a second pass.
_BACKWARD_FACTOR = 1.6
#: A pass that only goes forward frees its activations as it goes, and holds about this share of them at once.
_FORWARD_FACTOR = 0.5


def peak_memory(plan: Plan) -> Peaks:
    parts: Peaks = defaultdict(Counter)
    parts[HOST]["libraries"] = LIBRARY_BYTES["cpu"]
    _add_weights(plan, parts)
    _add_stores(plan, parts)
    for device in {target.device for target in plan.targets}:
        parts[device]["libraries"] = LIBRARY_BYTES[device.type]
        here = [target for target in plan.targets if target.device == device]
        parts[device]["working space"] = max(_working_space(each, here) for each in (plan, plan.rounding or plan))
    device = plan.targets[0].device
    if plan.workspace.offloads and device != HOST:
        parts[HOST]["working space"] = _block_input_bytes(plan)
    # Text is written before the stores fill, so only what it needs beyond them adds to the peak.
    later = parts[device].total() - parts[device]["weights"] - parts[device]["libraries"]
    parts[device]["writing text"] = max(0, _writing_bytes(plan, parts[device].total() - later) - later)
    return dict(parts)


def room_for_weights(plan: Plan, gpu_bytes: Sequence[int]) -> list[int] | None:
    """Find how much of each GPU a device map may fill with the model, and leave room for the run. None if none fits."""
    parts, model_bytes = peak_memory(plan)[plan.targets[0].device], held_bytes(plan.model)
    block = [target for target in plan.targets if target.block == plan.targets[-1].block]
    fixed, weights = parts["libraries"] + _working_space(plan, block), parts["weights"]
    # The blocks' stores and activations, which are where the blocks run.
    running = parts.total() - parts["writing text"] - fixed - weights
    shares = [max(0, (size - fixed) / (weights + running)) for size in gpu_bytes]
    if sum(shares) >= 1:
        return [int(share * model_bytes) for share in shares]
    # Blocks that fit nowhere wait on the CPU, and run on the first GPU.
    shares[0] = (gpu_bytes[0] - fixed - (1 - sum(shares[1:])) * running) / weights
    # A device map keeps room there for its largest layer. With no room for a second, it would leave that GPU unused.
    largest = max(plan.model.get_input_embeddings().weight.nbytes, sum(target.parameter.nbytes for target in block))
    return [int(share * model_bytes) for share in shares] if shares[0] * model_bytes > 2 * largest else None


def store_bytes(plan: Plan) -> dict[Target, Counter[str]]:
    """Count what the run keeps for each target between its steps."""
    own_inputs, held = set(distinct_inputs(plan)), {}
    for target in plan.targets:
        dtype = product_dtype(plan, target.device)
        parts = held[target] = Counter(masks=target.size // 8)
        if plan.allocation:
            parts["candidates"] = plan.allocation.candidate_bytes(target, dtype != torch.float32)
        else:
            parts["codes"] = target.size // 2
        factor_bytes = dtype.itemsize if plan.backend.follows_dtype else 4
        if plan.backend.needs_output_statistic:  # G's float32 sums, and its factors
            count, size = output_blocks(target.matrix.shape[-2])
            parts["statistics"] += len(target.parts) * count * size**2 * (4 + factor_bytes)
        if target in own_inputs and (_keeps_all_blocks(plan) or target.block == plan.targets[-1].block):
            parts["statistics"] += _moments(plan, target) * factor_bytes
    for target, parts in store_bytes(plan.rounding).items() if plan.rounding else ():
        held[target]["statistics"] += parts["statistics"]
    return held


def averaging_bytes(plan: Plan, target: Target) -> int:
    """Count the copy that each of several processes keeps in a repair, of the weights as they last averaged them."""
    if plan.ranks.count == 1 or not plan.repair_passes:
        return 0
    dtype = target.dtype if changed_in_place([target]) else working_dtype(target.dtype, target.device)
    return target.size * dtype.itemsize


def kept_bytes(plan: Plan, target: Target, rungs: Sequence[float]) -> int:
    survivor_bytes = target.size // 2 if plan.budgets else target.parameter.nbytes
    return int(sum((1 - share) * survivor_bytes + target.size // 8 for share in rungs))


def _writing_bytes(plan: Plan, held: int) -> int:
    device = plan.targets[0].device
    sequence_bytes = plan.length * cache_values(plan.model) * working_dtype(plan.model.dtype, device).itemsize
    wanted = min(plan.written, sequences_at_once(device)) * sequence_bytes
    room = capacity(device)
    # It takes as many sequences as there is room for, so a GPU that is not here need only hold one.
    return min(wanted, max(sequence_bytes, 0 if room is None else int(CACHE_SHARE * (room - held))))


def _add_weights(plan: Plan, parts: Peaks) -> None:
    stays = {target.name for target in changed_in_place(plan.targets)}
    for model in filter(None, (plan.model, plan.dense_model)):
        devices = execution_devices(model)
        for name, parameter in model.named_parameters():
            used_on = plan.device or devices[id(parameter)]
            held_on = plan.device or (HOST if parameter.is_meta else parameter.device)
            dtype = working_dtype(parameter.dtype, used_on)
            parts[held_on]["weights"] += parameter.nbytes
            if name not in stays and (used_on, dtype) != (held_on, parameter.dtype):
                parts[used_on]["weights"] += parameter.numel() * dtype.itemsize


def _add_stores(plan: Plan, parts: Peaks) -> None:
    workspace, sparsities = plan.workspace, list(plan.rungs.values())
    if workspace.folder:
        return
    in_place = changed_in_place(plan.targets)
    backed_up_here = set() if backup_folder(in_place, workspace) else set(in_place)
    # Fast search drops its candidates at the last rung. That rung and its repair's backup then take their place.
    makes_room = plan.allocation is FastSearch and (workspace.offloads or plan.targets[0].device == HOST)
    rungs = sparsities[:-1] if makes_room else sparsities
    for target, stores in store_bytes(plan).items():
        copies = 1 - min(rungs) if plan.repair_passes and rungs else 0  # of the survivors, to undo a repair
        if target in backed_up_here:  # in case the run fails
            copies += 1
        if plan.budgets and plan.allocation:  # for the next rung, which is pruned from the unrounded weights
            copies += 1
        parts[HOST].update(backups=int(copies * target.parameter.nbytes), rungs=kept_bytes(plan, target, rungs))
        home = parts[HOST if workspace.offloads else target.device]
        home.update(stores)
        home["averaging"] += averaging_bytes(plan, target)


def _working_space(plan: Plan, here: Sequence[Target]) -> int:
    """Count the temporaries on a device that runs the targets `here`."""
    device = here[0].device
    item_bytes = working_dtype(here[0].dtype, device).itemsize
    head = plan.model.get_output_embeddings().weight
    predictions = plan.tokens * head.shape[1] * item_bytes
    lasting = predictions
    if product_dtype(plan, device).itemsize < item_bytes:  # a bfloat16 copy of the head
        lasting += 2 * head.numel()
    solve = max(_solve_bytes(plan, target) for target in here)
    if plan.budgets:  # the rounded embeddings and head, and their codes
        ends = [end.size for end in find_ends(plan.model)]
        lasting += sum(ends) * (item_bytes + 1)
        solve = max(solve, _DECODING_BYTES * max(ends))
    factor = predictions  # as many activations, between two blocks
    if plan.backend.input_statistic == "full":
        block = sum(_moments(plan, target) for target in distinct_inputs(plan) if target.block == here[-1].block)
        factor += 4 * (block + _FACTOR_COPIES * max(factorised_size(plan, target) for target in here) ** 2)
    scoring, passes = logits_bytes(min(_batch_tokens(plan), SCORED_AT_ONCE), len(head), device), _pass_bytes(plan, here)
    if device == HOST:  # its allocator keeps the small blocks of a pass while the large ones of a solve come and go
        return lasting + passes + max(solve, factor)
    return lasting + max(passes, scoring, solve, factor)


def _solve_bytes(plan: Plan, target: Target) -> int:
    values = (_ROUNDING_COPIES if plan.budgets else _SOLVE_COPIES) * target.size // len(target.parts)
    if target.experts:  # one expert is solved at a time, between two copies of the whole stack
        values += 2 * target.size
    return 4 * values


def _pass_bytes(plan: Plan, targets: Sequence[Target]) -> int:
    """Count what one batch's passes hold. The logits are gone by the time that the backward pass begins."""
    device, head = targets[0].device, plan.model.get_output_embeddings().weight
    value_bytes = working_dtype(targets[0].dtype, device).itemsize
    blocks = saved_bytes_by_block(plan.model, targets, value_bytes, plan.length, device)
    sampled = sampled_vocabulary_size(head, sum(target.size for target in plan.targets))
    vocabulary = sampled if plan.config.allows_approximation else len(head)
    logits = logits_bytes(_batch_tokens(plan), vocabulary, device, logit_cap(plan.model))
    goes_backward = _keeps_all_blocks(plan) or plan.backend.needs_output_statistic
    if not goes_backward:
        return max(logits, int(_FORWARD_FACTOR * max(blocks) * _batch_tokens(plan)))
    if plan.workspace.offloads and device != HOST:
        return max(logits, int(_BACKWARD_FACTOR * max(blocks) * _batch_tokens(plan)))
    # What each candidate adds to the outputs is kept from the first backward pass for the second.
    shifts = sum(channels_by_block(plan.model, targets, inputs=False)) * product_dtype(plan, device).itemsize
    going_back = (shifts if plan.allocation is FastSearch else 0) + (_BACKWARD_FACTOR - 1) * max(blocks)
    return sum(blocks) * _batch_tokens(plan) + max(logits, int(going_back * _batch_tokens(plan)))


def product_dtype(plan: Plan, device: torch.device) -> torch.dtype:
    """Guess the dtype of the products that may be approximate. A GPU that is not here is taken to have bfloat16."""
    is_absent = device.type == "cuda" and not torch.cuda.is_available()
    in_bfloat16 = plan.config.allows_approximation and (is_absent or has_fast_bfloat16(device))
    return torch.bfloat16 if in_bfloat16 else torch.float32


def distinct_inputs(plan: Plan) -> list[Target]:
    """Guess a target for each H that is held whole, without a forward pass.

    Siblings with equally many inputs are taken to share them, unless the last closes the layer.
    """
    if plan.backend.input_statistic != "full":
        return []
    siblings = defaultdict(list)
    for target in plan.targets:
        siblings[target.name.removesuffix(".weight").rpartition(".")[0]].append(target)
    chosen = []
    for *others, last in siblings.values():
        one_of_each_size = {target.matrix.shape[-1]: target for target in others}
        chosen += [*one_of_each_size.values(), last]
    return chosen


def factorised_size(plan: Plan, target: Target) -> int:
    """Find the size of the blocks that the target's H is factorised in."""
    return block_size(target.matrix.shape[-1], plan.largest_block)


def _moments(plan: Plan, target: Target) -> int:
    """Count the values of its H that are kept."""
    return len(target.parts) * target.matrix.shape[-1] * factorised_size(plan, target)


def _keeps_all_blocks(plan: Plan) -> bool:
    return plan.allocation is None or plan.allocation.keeps_all_blocks


def _batch_tokens(plan: Plan) -> int:
    return min(plan.tokens, plan.batch_size * plan.length)


def _block_input_bytes(plan: Plan) -> int:
    """Count the inputs of all the blocks, for one batch."""
    embeddings, device = plan.model.get_input_embeddings().weight, plan.targets[0].device
    token_bytes = embeddings.shape[1] * working_dtype(embeddings.dtype, device).itemsize
    return (plan.targets[-1].block + 1) * _batch_tokens(plan) * token_bytes
