"""What a distillation will do: its models and data, checked, and all that its arguments leave open, decided."""

import copy
import hashlib
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.attachment import attached
from hf_ladder.distillation.arguments import DEFAULT_UPDATES, PAPER, LadderDistillationArguments
from hf_ladder.distillation.checkpoints import CHECKPOINT_FOLDER, read_index
from hf_ladder.distillation.memory import Footprint
from hf_ladder.distillation.schedule import DEFAULT_RATE
from hf_ladder.distillation.student import check_students, trained_names
from hf_ladder.distillation.teacher import find_teacher, teacher_mode
from hf_ladder.distillation.training_data import TrainingData
from hf_ladder.errors import LadderError, require_same_run
from hf_ladder.models.identity import identity_of
from hf_ladder.models.memory import shortage
from hf_ladder.models.sharding import is_sharded
from hf_ladder.rung_names import find_rungs, show_rungs
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.hub_source import Name

logger = logging.getLogger(__name__)

#: The most passes that a run makes by default. With more over a small set, a rung fits its text and not the teacher.
#: The teacher's own text gets fewer, since a longer run can have new text instead.
_MOST_EPOCHS, _MOST_EPOCHS_OF_OWN_TEXT = 5, 2
#: The settings that decide the result, besides the data. The report has them, and a run resumes only with the same.
_RECORDED = (
    *(name for name in PAPER if name not in ("data", "num_samples", "activation_checkpointing")),
    *("sparsities", "max_steps", "gradient_accumulation_steps", "weight_decay", "optim", "mixed_precision"),
)


class DistillationPlan:
    """A run's teacher, data, rungs and way to train, which `print` shows. Making one runs no model."""

    def __init__(
        self,
        students: Sequence[PreTrainedModel],
        teacher: PreTrainedModel | Name | None,
        args: LadderDistillationArguments,
        train: object = None,
        validation: object = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        has_own_optimizer: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        check_students(students)
        first, family = students[0], attached(students[0]).family
        self.students = students
        #: `args` is for Trainer. It is a copy of the given arguments, with what they leave open filled in.
        self._given, self.args = copy.copy(args), copy.copy(args)
        self.most_checkpoints = args.save_total_limit
        #: Whether the learning rate follows each stage's KL and length, as it does unless the user sets one.
        self.scales_rate = args.learning_rate is None
        self.ranks = Ranks.launched(on_cpu=args.device.type == "cpu")
        rungs = [rung for student in students for rung in attached(student).family.rungs.items()]
        #: Of all the rungs by name, the densest first. `rungs` names those to train.
        self.sparsities = dict(sorted(rungs, key=lambda rung: rung[1]))
        self.rungs = find_rungs(args.sparsities, self.sparsities)
        came_shared = len(students) > 1 or (family.shared_values and len(family.rungs) > 1)
        self.shares_values = came_shared if args.values == "auto" else args.values == "shared"
        if args.train_embeddings and not self.shares_values:
            raise LadderError("train_embeddings needs values='shared': each rung would need embeddings of its own.")
        self.teacher = find_teacher(teacher, first, trust_remote_code)
        self.trained = trained_names(first, self.teacher, args)
        tokenizer = first.ladder.tokenizer if tokenizer is None else tokenizer
        self.data = TrainingData(self.teacher, tokenizer, self._given, train, validation, self.ranks)
        has_default_optimizer = args.has_default_optimizer and not has_own_optimizer
        kept_share = sum(1 - self.sparsities[rung] for rung in self.rungs)
        work = kept_share, self.shares_values, self.trained, self.data.length, has_default_optimizer
        self._ways = _allowed_ways(Footprint(students, self.teacher, self.args, *work))
        # The processes must agree, so the one with the least memory decides.
        self.footprint = self._ways[max(self.ranks.gather(_first_that_fits(self._ways)))]
        #: Whether only a shortage of memory makes the run lean.
        self.falls_back = self.footprint.is_lean and args.memory == "auto"
        self._checkpoint: str | None = None
        self._fill_in_args()

    def __str__(self) -> str:
        args = self.args
        values = "one set of values" if self.shares_values else "values of their own"
        data = "text that it writes" if self.data.source == "self" else self.data.source
        length = f"{args.max_steps} updates" if args.max_steps > 0 else f"up to {DEFAULT_UPDATES} updates"
        if args.max_steps < 0 and self._given.num_train_epochs:
            length = f"{args.num_train_epochs:g} passes"
        resuming = f" It would go on from {self._checkpoint}." if self._checkpoint else ""
        return (
            f"Would train the rungs {show_rungs(self.rungs)}, with {values}, to imitate "
            f"{self.teacher.config.name_or_path} on {data}, for {length} on {args.device}.{resuming}\n{self.footprint}"
        )

    def go_on_from(self, checkpoint: str) -> None:
        """Take over a checkpoint's way to train, whatever is free now, unless the arguments name another."""
        self._checkpoint, log = checkpoint, read_index(checkpoint)["log"]
        self.footprint = max(
            self._ways, key=lambda way: (way.name == log["identity"]["memory"], way.recomputes == log["recomputes"])
        )
        self._fill_in_args()
        require_same_run(log["identity"], self.identity(), checkpoint)

    def complete_data(self, checkpoint: str | None = None) -> None:
        """Take the teacher's text from a checkpoint, or else have it written, once."""
        if checkpoint:
            self.data.restore(Path(checkpoint, CHECKPOINT_FOLDER))
        elif self.data.held_out is None:
            with teacher_mode(self.teacher, self.args.device, self.footprint.is_lean):
                self.data.write()
        self._fill_in_args()

    def settings(self) -> dict[str, object]:
        """What the report records of the arguments."""
        settings = {name: getattr(self.args, name) for name in _RECORDED}
        if self.scales_rate:
            settings["learning_rate"] = None
        return {name: getattr(value, "value", value) for name, value in settings.items()}

    def identity(self) -> dict[str, object]:
        """What a checkpoint's run must share with this one. It is known before the teacher has written anything."""
        made = [[model.ladder.report[key] for key in ("rungs", "distillations")] for model in self.students]
        return self.settings() | {
            "max_steps": self._given.max_steps,
            "data": self.data.identity,
            "teacher": identity_of(self.teacher),
            "family": hashlib.sha256(json.dumps(made).encode()).hexdigest(),
            "number of processes": self.ranks.count,
        }

    def _fill_in_args(self) -> None:
        """Put into `args` all that is decided so far. The default number of updates waits for the teacher's text."""
        args, given, way, count = self.args, self._given, self.footprint, len(self.data.training)
        args.per_device_train_batch_size = args.batch_size(self.data.length)
        if args.dataloader_drop_last and 0 < count < args.per_device_train_batch_size * args.world_size:
            raise LadderError(f"{count} sequences do not fill one batch, and dataloader_drop_last would drop them all.")
        if given.num_train_epochs is None:
            epochs = args.num_train_epochs = _MOST_EPOCHS_OF_OWN_TEXT if self.data.source == "self" else _MOST_EPOCHS
            if args.max_steps < 0 and count:
                updates_per_epoch = math.ceil(count / args.sequences_per_update(self.data.length))
                args.max_steps = min(DEFAULT_UPDATES, epochs * updates_per_epoch)
        args.learning_rate = DEFAULT_RATE if args.learning_rate is None else args.learning_rate
        args.memory, args.optim = way.name, "adafactor" if way.is_lean else given.optim
        args.activation_checkpointing = args.gradient_checkpointing = way.recomputes
        if args.ddp_find_unused_parameters is None and args.leaves_checkpointing_open:
            args.ddp_find_unused_parameters = True  # Trainer's default, which our choice of a way must not change
        args.save_total_limit = None  # Trainer would delete an old checkpoint before the new one is whole
        args.use_cache = getattr(self.students[0].config, "use_cache", True)  # Trainer writes it into that config
        if args.n_gpu > 1:
            logger.warning("Only one GPU is used. To use them all, start with accelerate launch or torchrun.")
            args._n_gpu = 1


def _allowed_ways(wanted: Footprint) -> list[Footprint]:
    """The ways to train that the arguments allow, the best first."""
    args, obstacle = wanted.args, _why_not_lean(wanted)
    if args.memory == "lean" and obstacle:
        raise LadderError(f"memory='lean' cannot be used {obstacle}.")
    leanness = {"full": [False], "lean": [True], "auto": [False] if obstacle else [False, True]}[args.memory]
    recomputing = [bool(args.activation_checkpointing)]
    if args.leaves_checkpointing_open and not is_sharded(args) and wanted.students[0].supports_gradient_checkpointing:
        recomputing.append(True)
    return [replace(wanted, is_lean=lean, recomputes=again) for lean, again in product(leanness, recomputing)]


def _first_that_fits(ways: list[Footprint]) -> int:
    """The place of the first way that is expected to fit in memory. If none is, that is an error."""
    last = ways[-1]
    for place, way in enumerate(ways):
        if not shortage(way.peaks()) or (way is last and not way.args.check_memory):
            return place
    advice = "Try fewer tokens in a batch, fewer rungs at a time, or FSDP2 over more GPUs."
    if last.students[0].dtype == torch.float32:
        advice += " Loading the family and the teacher in bfloat16 would halve their memory."
    if not last.is_lean:
        obstacle = _why_not_lean(last)
        advice += f" A lean run would need less, but cannot be made {obstacle}." if obstacle else " Or memory='auto'."
    raise LadderError(
        f"{shortage(last.peaks())} {advice} To try all the same, use check_memory=False (--no-memory-check)."
    )


def _why_not_lean(way: Footprint) -> str | None:
    if not way.has_default_optimizer:
        return "with an optimiser of your choice, since it has its own"
    if is_sharded(way.args):
        return "under FSDP, which shards the full state instead"
    if way.args.fp16:
        return "with fp16=True, whose loss scaling needs float32 gradients"
    if way.students[0].dtype == torch.float16 and way.args.world_size > 1:
        return (
            "on a float16 family in several processes, whose gradients DDP would send as float16: load it in bfloat16"
        )
    return None
