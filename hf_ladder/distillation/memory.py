"""What a distillation will hold, worked out from shapes alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import PreTrainedModel

from hf_ladder.attachment import attached
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.distillation.choices import chosen_rungs, trained_names, trains_shared_values
from hf_ladder.distillation.student import gradient_dtype, training_dtype
from hf_ladder.distillation.teacher import teaching_dtypes
from hf_ladder.distillation.training_rows import batch_size
from hf_ladder.losses.cheap_heads import sampled_width
from hf_ladder.losses.comparison import logits_bytes
from hf_ladder.losses.heads import logit_cap
from hf_ladder.models.memory import (
    HOST,
    LIBRARY_BYTES,
    Peaks,
    channels_by_block,
    describe_peaks,
    saved_bytes_by_block,
)
from hf_ladder.models.modes import working_dtype
from hf_ladder.models.sharding import is_sharded
from hf_ladder.models.targets import Target, find_targets
from hf_ladder.runtime.size import held_bytes
from hf_ladder.utils.sizes import show_bytes

#: Float32 temporaries of one parameter, in the lean optimiser and in rounding a rung.
_UPDATE_COPIES = 4
#: A block's backward pass holds so many times what was saved for it. It is less than pruning's, which keeps its graph.
_BACKWARD_FACTOR = 1.3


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

    @property
    def checkpoint_bytes(self) -> int:
        """The last of a run, which has the best values of nearly every rung."""
        state = self.peaks()[self.args.device]
        return (state["student"] + state["optimiser"]) * self._shards + self._kept_bytes

    @property
    def family_bytes(self) -> int:
        """Of what the run will save."""
        others = held_bytes(self.students[0]) - self._own_bytes
        are_shared = len(self.students) == 1 and trains_shared_values(self.students, self.args)
        return len(self.students) * others + self._mask_bytes + (self._own_bytes if are_shared else self._built_bytes)

    def __str__(self) -> str:
        lines = [
            f"memory       {self.name}{', with activation checkpointing' * self.recomputes}",
            *describe_peaks(self.peaks()),
        ]
        checkpoints = f", each checkpoint {show_bytes(self.checkpoint_bytes)}" * (self.args.save_strategy != "no")
        return "\n".join([*lines, f"disk         family {show_bytes(self.family_bytes)}{checkpoints}"])

    @property
    def _shards(self) -> int:
        return self.args.world_size if is_sharded(self.args) else 1

    @cached_property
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
        shards, gradients = self._shards, 0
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
        weights = sum(target.size for target in targets)
        width = sampled_width(head, weights) if args.may_sample_vocabulary else len(head)
        logits = logits_bytes(self._tokens, width, args.device, logit_cap(self.students[0]))
        # A head that is trained runs on all the tokens, and so has all their gradients too.
        logits += 8 * width * self._tokens * args.train_embeddings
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
        is_rounded = not self.is_lean and self._targets[0].dtype != torch.float32
        validating = 3 * self._own_bytes * is_rounded
        parts[HOST]["rungs"] = self._kept_bytes + self._mask_bytes + max(self._built_bytes, validating)

    @property
    def _own_bytes(self) -> int:
        """Of the targets, in the family's dtype."""
        return sum(target.parameter.nbytes for target in self._targets)

    @property
    def _kept_bytes(self) -> int:
        if trains_shared_values(self.students, self.args):
            return self._own_bytes
        return int(self._own_bytes * sum(1 - rung for rung in chosen_rungs(self.students, self.args)))

    @property
    def _built_bytes(self) -> int:
        return int(self._own_bytes * sum(1 - rung for each in self.students for rung in each.ladder.sparsities))

    @property
    def _mask_bytes(self) -> int:
        rungs = sum(len(student.ladder.sparsities) for student in self.students)
        return sum(target.size for target in self._targets) * rungs // 8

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
        # Masked weights are made again where they would not fit, but autocast keeps its own copies of them.
        is_cast = self._value_bytes < working_dtype(student.dtype, self.args.device).itemsize
        are_remade = is_sharded(self.args) or (self.is_lean and not is_cast)
        masked = 0 if are_remade else sum(target.size for target in targets)
        return self._value_bytes * masked + sum(blocks) * self._tokens

    def _saved_by_block(self) -> list[int]:
        student, targets = self.students[0], self._targets
        saved = saved_bytes_by_block(student, targets, self._value_bytes, self.length, self.args.device)
        # Autocast passes over the experts' products, so in a full run their activations stay in float32.
        in_experts = max(channels_by_block(student, [target for target in targets if target.experts]), default=0)
        return [each + in_experts * (0 if self.is_lean else 4 - self._value_bytes) for each in saved]

    def _passing_bytes(self) -> int:
        """What the backward pass holds for the block that it is in."""
        targets = self._targets
        weights = sum(target.size for target in targets if target.block == targets[-1].block)
        return self._value_bytes * weights + int(_BACKWARD_FACTOR * max(self._saved_by_block()) * self._tokens)
