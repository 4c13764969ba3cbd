"""Choosing the best way to train that fits in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from hf_ladder.data.given import row_length
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.distillation.memory import Footprint
from hf_ladder.errors import LadderError
from hf_ladder.models.memory import shortage
from hf_ladder.models.sharding import is_sharded


def wanted_footprint(
    students: Sequence[PreTrainedModel],
    teacher: PreTrainedModel,
    args: LadderDistillationArguments,
    data: object = None,
    has_own_optimizer: bool = False,
) -> Footprint:
    length = row_length(teacher.config, args.device, args.seq_len, data)
    return Footprint(students, teacher, args, length, args.has_default_optimizer and not has_own_optimizer)


def choose_footprint(wanted: Footprint) -> Footprint:
    """The first way that the arguments allow and that is expected to fit. If none is, that is an error."""
    ways = list(_ways(wanted))
    fitting = next((way for way in ways if not shortage(way.peaks())), None)
    if fitting is not None or not wanted.args.check_memory:
        return fitting or ways[-1]
    advice = "Try fewer tokens in a batch, fewer rungs at a time, or FSDP2 over more GPUs."
    if wanted.students[0].dtype == torch.float32:
        advice += " Loading the family and the teacher in bfloat16 would halve their memory."
    if not ways[-1].is_lean:
        obstacle = _why_not_lean(wanted)
        advice += f" A lean run would need less, but cannot be made {obstacle}." if obstacle else " Or memory='auto'."
    raise LadderError(
        f"{shortage(ways[-1].peaks())} {advice} To try all the same, use check_memory=False (--no-memory-check)."
    )


def as_before(chosen: Footprint, was_lean: bool, recomputed: bool) -> Footprint:
    """A run that resumes keeps its way, whatever is free now, unless the arguments name another."""
    ways = list(_ways(chosen))
    return max(ways, key=lambda way: (way.is_lean == was_lean, way.recomputes == recomputed))


def _ways(wanted: Footprint) -> Iterator[Footprint]:
    """The best first."""
    args, obstacle = wanted.args, _why_not_lean(wanted)
    if args.memory == "lean" and obstacle:
        raise LadderError(f"memory='lean' cannot be used {obstacle}.")
    leanness = {"full": [False], "lean": [True], "auto": [False] if obstacle else [False, True]}[args.memory]
    recomputing = [bool(args.activation_checkpointing)]
    if args.leaves_checkpointing_open and not is_sharded(args) and wanted.students[0].supports_gradient_checkpointing:
        recomputing.append(True)
    for is_lean in leanness:
        for recomputes in recomputing:
            yield replace(wanted, is_lean=is_lean, recomputes=recomputes)


def _why_not_lean(wanted: Footprint) -> str | None:
    if not wanted.has_default_optimizer:
        return "with an optimiser of your choice, since it has its own"
    if is_sharded(wanted.args):
        return "under FSDP, which shards the full state instead"
    if wanted.args.fp16:
        return "with fp16=True, whose loss scaling needs float32 gradients"
    if wanted.students[0].dtype == torch.float16 and wanted.args.world_size > 1:
        return (
            "on a float16 family in several processes, whose gradients DDP would send as float16: load it in bfloat16"
        )
    return None
