"""What a distillation will hold, worked out from shapes, and the best way to train that fits."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from hf_ladder.data.given import row_length
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.distillation.choices import chosen_rungs, trained_names, trains_shared_values
from hf_ladder.distillation.student import gradient_dtype, training_dtype
from hf_ladder.distillation.teacher import teaching_dtypes
from hf_ladder.distillation.training_rows import batch_size
from hf_ladder.errors import LadderError
from hf_ladder.losses.cheap_heads import sampled_width
from hf_ladder.losses.comparison import logits_bytes
from hf_ladder.models.memory import (
    BACKWARD_FACTOR,
    HOST,
    LIBRARY_BYTES,
    Peaks,
    describe_peaks,
    gigabytes,
    saved_bytes_by_block,
    shortage,
)
from hf_ladder.models.modes import working_dtype
from hf_ladder.models.sharding import is_sharded
from hf_ladder.models.targets import Target, find_targets
from hf_ladder.runtime.attachment import attached

logger = logging.getLogger(__name__)

#: Float32 temporaries of one parameter, in the lean optimiser and in rounding a rung.
_UPDATE_COPIES = 4


@dataclass(frozen=True)
class Footprint:
    """One way to train. `print` shows what it needs."""

    students: Sequence[PreTrainedModel]
    teacher: PreTrainedModel
    args: LadderDistillationArguments
    #: Tokens in a row.
    length: int
    has_default_optimizer: bool
    is_lean: bool = False
    #: Whether the backward pass runs each block again.
    recomputes: bool = False

    @property
    def name(self) -> str:
        return "lean" if self.is_lean else "full"

    def peaks(self) -> Peaks:
        parts: Peaks = defaultdict(Counter)
        for device in {HOST, self.args.device}:
            parts[device]["libraries"] = LIBRARY_BYTES[device.type]
        self._add_teacher(parts)
        self._add_student(parts)
        self._add_rungs(parts)
        return dict(parts)

    def __str__(self) -> str:
        state = self.peaks()[self.args.device]
        checkpoints = (state["student"] + state["optimiser"]) * ((self.args.save_total_limit or 1) + 1)
        lines = [
            f"memory       {self.name}{', with activation checkpointing' * self.recomputes}",
            *describe_peaks(self.peaks()),
        ]
        if self.args.save_strategy != "no":
            lines.append(f"disk         about {gigabytes(checkpoints)} of checkpoints, beside the family")
        return "\n".join(lines)

    @property
    def _targets(self) -> list[Target]:
        shapes = attached(self.students[0]).family.shapes
        return [target for target in find_targets(self.students[0]) if target.name in shapes]

    def _add_teacher(self, parts: Peaks) -> None:
        device, dtypes = self.args.device, teaching_dtypes(self.teacher, self.args.device, self.is_lean)
        for name, parameter in self.teacher.named_parameters():
            parts[HOST if parameter.is_meta else parameter.device]["teacher"] += parameter.nbytes
            if name in dtypes and (device, dtypes[name]) != (parameter.device, parameter.dtype):
                parts[device]["teacher"] += parameter.numel() * dtypes[name].itemsize

    def _add_student(self, parts: Peaks) -> None:
        student, args, shapes = self.students[0], self.args, attached(self.students[0]).family.shapes
        here, trained = parts[args.device], trained_names(student, self.teacher, args)
        shards, gradients = args.world_size if is_sharded(args) else 1, 0
        parts[HOST]["family"] += sum(parameter.nbytes for each in self.students for parameter in each.parameters())
        for name, parameter in student.named_parameters():
            dtype = training_dtype(parameter.dtype, args.device, self.is_lean, name in shapes)
            size = parameter.numel() // shards
            if name in trained or (HOST, parameter.dtype) != (args.device, dtype):
                here["student"] += size * dtype.itemsize
            if name in trained:
                gradients += size * gradient_dtype(dtype).itemsize
                here["optimiser"] += size * self._optimizer_bytes(dtype)
        here["masks"] = sum(map(math.prod, shapes.values())) // 8
        if args.world_size > 1 and shards == 1:
            here["gradients to send"] = gradients

        here["gradients"], here["working space"] = gradients, self._working_bytes(gradients)

    def _working_bytes(self, gradients: int) -> int:
        """The most that any part of an update or a validation holds, beyond the `gradients`' bytes."""
        args, head, targets = self.args, self.students[0].get_output_embeddings().weight, self._targets
        is_sampled = args.precision == "auto" and args.temperature == 1 and not args.train_embeddings
        width = sampled_width(head, sum(target.size for target in targets)) if is_sampled else len(head)
        # A head that is trained runs on all the tokens, and so has all their gradients too.
        logits = logits_bytes(self._tokens, width, args.device) + 8 * width * self._tokens * args.train_embeddings
        # Unless they add up over several passes, the gradients are made as the saved activations are freed.
        adds_up = args.gradient_accumulation_steps > 1 or trains_shared_values(self.students, args)
        saved, passing = self._saved_bytes(), self._passing_bytes()
        return max(
            saved + max(logits, passing) - gradients * (not adds_up),
            passing,
            _UPDATE_COPIES * 4 * max(target.size for target in targets) * self.is_lean,
            logits_bytes(args.per_device_eval_batch_size * self.length, len(head), args.device) - gradients,
        )

    def _add_rungs(self, parts: Peaks) -> None:
        """The best values so far, the new family that is made of them, and the copy that a validation holds."""
        targets, rungs = self._targets, chosen_rungs(self.students, self.args)
        own_bytes = sum(target.parameter.nbytes for target in targets)
        all_rungs = [rung for student in self.students for rung in student.ladder.sparsities]
        kept = own_bytes * (1 if trains_shared_values(self.students, self.args) else sum(1 - rung for rung in rungs))
        built = own_bytes * sum(1 - rung for rung in all_rungs)
        is_rounded = not self.is_lean and targets[0].dtype != torch.float32
        validating = 3 * own_bytes * is_rounded
        masks = sum(target.size for target in targets) * len(all_rungs) // 8
        parts[HOST]["rungs"] = int(kept + masks + max(built, validating))

    def _optimizer_bytes(self, dtype: torch.dtype) -> int:
        """For a weight. Another optimiser's are not known, and a guess should refuse no run."""
        if self.is_lean:
            return int(dtype != torch.float32)
        return 8 if self.has_default_optimizer else 0

    @property
    def _tokens(self) -> int:
        return batch_size(self.args, self.length) * self.length

    @property
    def _value_bytes(self) -> int:
        """Of an activation."""
        if self.args.bf16 or self.args.fp16:
            return 2
        return working_dtype(self.students[0].dtype, self.args.device).itemsize if self.is_lean else 4

    def _saved_bytes(self) -> int:
        """What the forward pass leaves for the backward pass."""
        student, targets = self.students[0], self._targets
        blocks = self._saved_by_block()
        if self.recomputes:
            width = student.get_input_embeddings().weight.shape[1]
            return len(blocks) * self._tokens * width * (self._value_bytes if self.is_lean else 4)
        masked = 0 if self.is_lean or is_sharded(self.args) else sum(target.size for target in targets)
        return self._value_bytes * masked + sum(blocks) * self._tokens

    def _saved_by_block(self) -> list[int]:
        return saved_bytes_by_block(self.students[0], self._targets, self._value_bytes, self.length, self.args.device)

    def _passing_bytes(self) -> int:
        """What the backward pass holds for the block that it is in."""
        targets = self._targets
        weights = sum(target.size for target in targets if target.block == targets[-1].block)
        return self._value_bytes * weights + int(BACKWARD_FACTOR * max(self._saved_by_block()) * self._tokens)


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
    if not ways[-1].is_lean and _why_not_lean(wanted) is None:
        advice += " memory='auto' would allow a lean run."
    raise LadderError(
        f"{shortage(ways[-1].peaks())} {advice} To try all the same, use check_memory=False (--no-check-memory)."
    )


def settle_memory(args: LadderDistillationArguments, chosen: Footprint) -> None:
    if chosen.is_lean and args.memory == "auto":
        logger.warning("Adam in float32 would not fit, so this run is lean: it trains in 16 bits, with Adafactor.")
    args.memory = chosen.name
    args.activation_checkpointing = args.gradient_checkpointing = chosen.recomputes


def _ways(wanted: Footprint) -> Iterator[Footprint]:
    """The best first."""
    args, obstacle = wanted.args, _why_not_lean(wanted)
    if args.memory == "lean" and obstacle:
        raise LadderError(f"memory='lean' cannot be used {obstacle}.")
    leanness = {"full": [False], "lean": [True], "auto": [False] if obstacle else [False, True]}[args.memory]
    recomputing = [bool(args.activation_checkpointing or args.gradient_checkpointing)]
    can_choose = args.activation_checkpointing is None and not is_sharded(args)
    if can_choose and not recomputing[0] and wanted.students[0].supports_gradient_checkpointing:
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
    return None
