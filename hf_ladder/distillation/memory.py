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
from hf_ladder.distillation.student import gradient_dtype, training_dtype
from hf_ladder.distillation.teacher import teaching_dtypes
from hf_ladder.losses.cheap_heads import sampled_vocabulary_size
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
    """One way to train, and the memory and disk that it needs, which `print` shows."""

    students: Sequence[PreTrainedModel]
    teacher: PreTrainedModel
    args: LadderDistillationArguments
    #: The survivors of all the rungs to train, as a multiple of the targets' weights.
    kept_share: float
    shares_values: bool
    #: The names of the parameters that are trained.
    trained: set[str]
    #: Tokens in a sequence.
    length: int
    has_default_optimizer: bool
    is_lean: bool = False
    #: Whether the backward pass runs each block again.
    recomputes: bool = False

    @property
    def name(self) -> str:
        return "lean" if self.is_lean else "full"

    def peaks(self) -> Peaks:
        """The most that each device will hold, by what it is for."""
        parts: Peaks = defaultdict(Counter)
        for device in {HOST, self.args.device}:
            parts[device]["libraries"] = LIBRARY_BYTES[device.type]
        self._add_teacher(parts)
        self._add_student(parts)
        # The best values so far, and the new family that is made of them or else the copy that a validation holds.
        is_rounded = not self.is_lean and self._targets[0].dtype != torch.float32
        validating = 3 * self._own_bytes if is_rounded else 0
        parts[HOST]["rungs"] = self._kept_bytes + self._mask_bytes + max(self._built_bytes, validating)
        return dict(parts)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a run's last checkpoint, which has the best values of nearly every rung."""
        state = self.peaks()[self.args.device]
        return (state["student"] + state["optimiser"]) * self._shards + self._kept_bytes

    @property
    def family_bytes(self) -> int:
        """The size of the family that the run will save."""
        others = held_bytes(self.students[0]) - self._own_bytes
        are_shared = len(self.students) == 1 and self.shares_values
        return len(self.students) * others + self._mask_bytes + (self._own_bytes if are_shared else self._built_bytes)

    def __str__(self) -> str:
        way = f"{self.name}, with activation checkpointing" if self.recomputes else self.name
        disk = f"family {show_bytes(self.family_bytes)}"
        if self.args.save_strategy != "no":
            disk += f", each checkpoint {show_bytes(self.checkpoint_bytes)}"
        return "\n".join([f"memory       {way}", *describe_peaks(self.peaks()), f"disk         {disk}"])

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
        here, shards, gradients = parts[args.device], self._shards, 0
        parts[HOST]["family"] += sum(parameter.nbytes for each in self.students for parameter in each.parameters())
        for name, parameter in student.named_parameters():
            dtype = training_dtype(parameter.dtype, args.device, self.is_lean, name in shapes)
            size = parameter.numel() // shards
            if name in self.trained or (HOST, parameter.dtype) != (args.device, dtype):
                here["student"] += size * dtype.itemsize
            if name in self.trained:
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
        vocabulary = sampled_vocabulary_size(head, weights) if args.may_sample_vocabulary else len(head)
        logits = logits_bytes(self._tokens, vocabulary, args.device, logit_cap(self.students[0]))
        if args.train_embeddings:  # the head then runs on all the tokens, and has all their logits and gradients
            logits += 8 * vocabulary * self._tokens
        # Unless they add up over several passes, the gradients are made only as the saved activations are freed.
        not_yet_made = 0 if args.gradient_accumulation_steps > 1 or self.shares_values else gradients
        # The backward pass also holds the masked weights and the activations of the block that it is in.
        in_block = self._value_bytes * sum(target.size for target in targets if target.block == targets[-1].block)
        passing = in_block + int(_BACKWARD_FACTOR * max(self._saved_by_block()) * self._tokens)
        return max(
            self._saved_bytes() + max(logits, passing) - not_yet_made,
            passing,
            _UPDATE_COPIES * 4 * max(target.size for target in targets) if self.is_lean else 0,
            logits_bytes(args.per_device_eval_batch_size * self.length, len(head), args.device) - gradients,
        )

    @property
    def _own_bytes(self) -> int:
        """The size of the targets, in the family's dtype."""
        return sum(target.parameter.nbytes for target in self._targets)

    @property
    def _kept_bytes(self) -> int:
        return self._own_bytes if self.shares_values else int(self._own_bytes * self.kept_share)

    @property
    def _built_bytes(self) -> int:
        return int(self._own_bytes * sum(1 - rung for each in self.students for rung in each.ladder.sparsities))

    @property
    def _mask_bytes(self) -> int:
        rungs = sum(len(student.ladder.sparsities) for student in self.students)
        return sum(target.size for target in self._targets) * rungs // 8

    def _optimizer_bytes(self, dtype: torch.dtype) -> int:
        """The optimiser's state for one weight. A user's own counts as none, since a guess should refuse no run."""
        if self.is_lean:
            return 0 if dtype == torch.float32 else 1
        return 8 if self.has_default_optimizer else 0

    @property
    def _tokens(self) -> int:
        return self.args.batch_size(self.length) * self.length

    @property
    def _value_bytes(self) -> int:
        """The size of one activation."""
        if self.args.bf16 or self.args.fp16:
            return 2
        return working_dtype(self.students[0].dtype, self.args.device).itemsize if self.is_lean else 4

    def _saved_bytes(self) -> int:
        """What the forward pass leaves for the backward pass."""
        student, targets, blocks = self.students[0], self._targets, self._saved_by_block()
        if self.recomputes:
            hidden_size = student.get_input_embeddings().weight.shape[1]
            return len(blocks) * self._tokens * hidden_size * (self._value_bytes if self.is_lean else 4)
        # Masked weights are made again where they would not fit, but autocast keeps its own copies of them.
        is_cast = self._value_bytes < working_dtype(student.dtype, self.args.device).itemsize
        are_remade = is_sharded(self.args) or (self.is_lean and not is_cast)
        masked = 0 if are_remade else sum(target.size for target in targets)
        return self._value_bytes * masked + sum(blocks) * self._tokens

    def _saved_by_block(self) -> list[int]:
        """The bytes that each block saves for one token."""
        student, targets = self.students[0], self._targets
        saved = saved_bytes_by_block(student, targets, self._value_bytes, self.length, self.args.device)
        # Autocast passes over the experts' products, so in a full run their activations stay in float32.
        in_experts = max(channels_by_block(student, [target for target in targets if target.experts]), default=0)
        return [each + in_experts * (0 if self.is_lean else 4 - self._value_bytes) for each in saved]
