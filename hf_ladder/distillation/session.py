"""One distillation: putting rungs into the student, running it, and validating what training made of it."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig, PreTrainedModel, TrainerCallback, TrainerControl, TrainerState

from hf_ladder.data.sequences import Sequences
from hf_ladder.distillation.best_values import BestValues
from hf_ladder.distillation.checkpoints import CHECKPOINT_FOLDER, INDEX_FILE, read_index
from hf_ladder.distillation.plan import DistillationPlan
from hf_ladder.distillation.schedule import Schedule, Stage
from hf_ladder.distillation.splitting import Batch
from hf_ladder.errors import LadderError
from hf_ladder.losses.cheap_heads import (
    SAMPLED_VOCABULARY,
    VocabularySampler,
    head_survives_bfloat16,
    in_bfloat16,
    sample_size,
)
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.distillation import distillation_loss
from hf_ladder.losses.heads import Head, LinearHead, NoHead, find_head
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.objective import Objective
from hf_ladder.losses.scores import counted_positions, score_positions
from hf_ladder.models.forward import run_to_head
from hf_ladder.models.masking import Masker
from hf_ladder.models.modes import swapped_generation_config, without_autocast
from hf_ladder.models.placement import input_device
from hf_ladder.models.sharding import assign, parameters_at_rest, whole
from hf_ladder.rung_names import RungName
from hf_ladder.utils.rounding import round_at_random
from hf_ladder.utils.seeds import keyed_generator
from hf_ladder.utils.tensor_store import Tensors

#: The tokens that show which of the vocabulary matters. More would show it better, but all go through the teacher.
_TRIAL_TOKENS = 8192


@dataclass
class TrainingLog:
    """What a checkpoint needs besides tensors. Losses are on the validation sequences, keyed by `str(rung)`."""

    identity: dict[str, object]
    #: Whether activations are checkpointed.
    recomputes: bool
    teacher_loss: float = math.nan
    divergences: dict[str, float] = field(default_factory=dict)
    before: dict[str, float] = field(default_factory=dict)
    #: Of the values that are kept.
    after: dict[str, float] = field(default_factory=dict)
    validated_at: int = 0


class Session(TrainerCallback):
    """The state of a run, while the student holds its training copy. As a callback, it starts and ends the stages."""

    #: Set by `make_schedule`.
    schedule: Schedule

    def __init__(
        self, plan: DistillationPlan, student: PreTrainedModel, own: Tensors, log: TrainingLog, is_sharded: bool
    ) -> None:
        """`student` must not yet be wrapped or sharded. `own` has the tensors that it held before the copy."""
        self._plan, self._student, self.log, self._is_sharded = plan, student, log, is_sharded
        self._args, self._teacher, self._ranks = plan.args, plan.teacher, plan.ranks
        args = plan.args
        self.best = best = BestValues(plan.students, list(plan.sparsities), own, args.device)
        self._validation = plan.data.validation.to(args.device)
        self._masker = Masker(student, best.shapes, recomputes=is_sharded or plan.footprint.is_lean)
        self._trained = [name for name, parameter in student.named_parameters() if parameter.requires_grad]
        self._vectors = [name for name in self._trained if student.get_parameter(name).ndim < 2]
        with torch.no_grad(), self._masker.masking({}):  # which widens a lean student's targets
            head, self._teacher_head = find_head(student.eval()), find_head(plan.teacher)
        if isinstance(self._teacher_head, LinearHead):  # a device map may have put it elsewhere
            self._teacher_head = self._teacher_head.to(args.device)
        is_fixed = not student.get_output_embeddings().weight.requires_grad
        #: Any other head has to run in the model, on all the tokens.
        self._head = head.to(args.device) if isinstance(head, LinearHead) and is_fixed else None
        self._cheap_heads: VocabularySampler | None = None
        #: Norms and biases that the rungs already have their own of. Shared training leaves them alone.
        self._own_vectors = [] if args.start == "dense" else [name for name in self._vectors if best.differs(name)]

    def save(self, checkpoint: Path) -> None:
        """Write into a checkpoint the teacher's text, the best values, the log, and the student's weights."""
        self._plan.data.save(checkpoint / CHECKPOINT_FOLDER)
        index = {"log": asdict(self.log), "files": self.best.save(checkpoint / CHECKPOINT_FOLDER)}
        (checkpoint / INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")
        if not self._is_sharded:  # or Trainer saves them along with the optimiser
            with swapped_generation_config(self._student, GenerationConfig()):
                self._student.save_pretrained(checkpoint, save_original_format=False)  # the names that resuming needs

    def restore(self, checkpoint: str) -> None:
        index = read_index(checkpoint)
        self.log = TrainingLog(**index["log"])
        self.best.restore(Path(checkpoint, CHECKPOINT_FOLDER), index["files"])

    def make_schedule(self, updates: int) -> None:
        """Share the updates among the rungs by their KL, which is measured now unless a checkpoint gave it."""
        if not self.log.before:
            self.measure_input()
        plan = self._plan
        divergences = {rung: self.log.divergences[str(rung)] for rung in plan.rungs}
        self.schedule = Schedule(plan.args, plan.shares_values, divergences, updates, plan.scales_rate)

    @torch.no_grad()
    def measure_input(self) -> None:
        """Log the teacher's loss, and each rung's loss and KL before any training."""
        log = self.log
        teacher_outputs = [self._run_teacher(batch.ids) for batch, _ in self._batches()]
        log.teacher_loss = _finite(self._mean_scores(teacher_outputs, None)[0], "the teacher")
        for rung in self.best.rungs:
            self._write_rung(rung)
            log.before[str(rung)], log.divergences[str(rung)] = self._measure(rung, teacher_outputs)
        log.after = dict(log.before)

    @torch.no_grad()
    def held_out_divergences(self, rungs: Sequence[RungName]) -> dict[RungName, dict[str, float]]:
        """Each rung's KL from the teacher on each kind of text, with the values that are kept for it."""

        def predict(ids: Tensor) -> Predictions:
            return self._predict(self._student, ids, self._head)[0]

        kinds = self._plan.data.held_out or {}
        tokens = self._args.per_device_eval_batch_size * self._validation.ids.shape[1]
        held_out = HeldOut(kinds, lambda ids: self._run_teacher(ids).hidden, tokens, self._ranks, self._args.device)
        found = {}
        for rung in rungs:
            self._write_rung(rung)
            with self._evaluating(rung):
                found[rung] = held_out.measure(predict, self._teacher_head)
        return found

    def on_step_begin(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """At the start of a stage, give the student the weights that it starts from, and reset the optimiser."""
        if (stage := self.schedule.stage(state.global_step)).start != state.global_step:
            return
        kwargs["optimizer"].state.clear()
        self.freeze_for(stage)
        dense = dict(self._teacher.named_parameters()) if self._args.start == "dense" else {}
        parameters = self._parameters
        for name in self._trained:
            if dense and stage.kind != "vectors":
                value = dense[name].detach()
            elif stage.kind == "shared":
                value = self.best.merged(name)
            else:
                value = self.best.tensor(stage.rungs[0], name)
            assign(parameters[name], value)

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        control.should_evaluate |= self.schedule.is_validated_after(state.global_step - 1)

    def freezes_matrices(self, stage: Stage) -> bool:
        """Whether only norms and biases get gradients. A model that has none still needs a backward pass."""
        return stage.kind == "vectors" and bool(self._vectors)

    def freeze_for(self, stage: Stage) -> None:
        """Spare the backward pass the matrices' gradients, in a stage that does not train them."""
        parameters = self._parameters
        for name in set(self._trained) - set(self._vectors):
            parameters[name].requires_grad_(not self.freezes_matrices(stage))

    def zero_untrained_gradients(self, stage: Stage) -> None:
        """Zero the gradients that the stage does not use but DDP waits for, such as those of a rung's own norms."""
        parameters = self._parameters
        for name in set(self._trained) - set(self._trained_in(stage)):
            if (gradient := parameters[name].grad) is not None:
                gradient.zero_()

    def average_vector_gradients(self) -> None:
        """Average the gradients of norms and biases over the processes, as DDP would if no matrix were frozen."""
        for parameter in map(self._parameters.__getitem__, self._vectors):
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self._ranks.sum(own / self._ranks.count)

    @contextmanager
    def standing_on(self, rung: RungName, stage: Stage) -> Iterator[None]:
        """Have the student run as a rung, for a training pass."""
        if stage.kind == "shared" and self._own_vectors:
            self._write({name: self.best.tensor(rung, name) for name in self._own_vectors})
        with self._masker.masking(self.best.bits(rung)):
            yield

    @torch.no_grad()
    def use_cheap_heads(self) -> None:
        """Have training passes use a sample of a large vocabulary, and bfloat16 heads if the teacher's allows it."""
        if self._head is None or self._head.vocabulary_size < 2 * SAMPLED_VOCABULARY:
            return
        # They come from all over the data, since the teacher writes one kind of text after another.
        ids = self._plan.data.training.ids
        count = min(len(ids), max(1, _TRIAL_TOKENS // ids.shape[1]))
        ids = ids[torch.linspace(0, len(ids) - 1, count).long()].to(self._args.device)
        batches = ids.split(self._args.per_device_eval_batch_size)
        hidden = torch.cat([self._run_teacher(batch).hidden for batch in batches])
        head: Head = self._head
        teacher = Predictions(self._teacher_head, hidden)
        if isinstance(teacher.head, LinearHead) and head_survives_bfloat16(teacher, ids):
            head = in_bfloat16(head, hidden)
            teacher = Predictions(in_bfloat16(teacher.head, hidden), hidden)
        size = None
        if self._args.may_sample_vocabulary:
            size = sample_size(self._head.weight.numel(), sum(map(math.prod, self.best.shapes.values())))
        self._cheap_heads = VocabularySampler(Objective(head, ids, teacher), teacher, size, self._args.seed)

    def teach(self, ids: Tensor, update: int) -> tuple[Predictions, Head | None]:
        """The teacher's predictions, and the student's head to go with them: both may be cheaper stand-ins."""
        predictions = self._run_teacher(ids)
        if self._cheap_heads is None:
            return predictions, self._head
        sample = self._cheap_heads.sample(update, self._ranks.index)
        assert sample.dense is not None
        return replace(predictions, head=sample.dense.head), sample.head

    def loss(self, wrapped: nn.Module, batch: Batch, teacher: Predictions, head: Head | None) -> Tensor:
        ids, is_prompt = batch
        predicted, anchor = self._predict(wrapped, ids, head)
        counted = None if is_prompt is None else counted_positions(is_prompt)
        return distillation_loss(predicted, teacher, self._args.temperature, counted) + anchor

    def validate(self, stage: Stage, update: int) -> dict[RungName, float]:
        """Measure the stage's rungs as they would be saved, and keep their values if they are good enough."""
        names, log = self._trained_in(stage), self.log
        parameters = self._parameters
        exact, rounded = {}, {}
        for name in names:  # one at a time on the device, where rounding is quick but room is short
            tensor = rounded[name] = whole(parameters[name])
            if tensor.dtype != self.best.dtypes[name]:
                exact[name] = tensor.to("cpu", copy=True)
                rounded[name] = self._rounded(name, tensor, update).cpu()
                self._write({name: rounded[name]})
            elif isinstance(parameters[name], DTensor):  # whole, they would not fit
                rounded[name] = tensor.cpu()
        losses = {}
        affected = self.best.rungs if stage.kind == "shared" else stage.rungs
        for rung in affected:
            self._write({name: self.best.tensor(rung, name) for name in self._trained if name not in rounded})
            losses[rung] = self._measure(rung)[0]
        self._write(exact)
        if stage.kind == "shared":
            is_good = all(loss <= log.before[str(rung)] for rung, loss in losses.items())
        else:
            is_good = all(loss < log.after[str(rung)] for rung, loss in losses.items())
        if is_good or not self._args.keep_best:
            self.best.keep(None if stage.kind == "shared" else stage.rungs[0], rounded)
            log.after |= {str(rung): loss for rung, loss in losses.items()}
        log.validated_at = update
        return losses

    @property
    def _parameters(self) -> dict[str, nn.Parameter]:
        return parameters_at_rest(self._student)

    def _trained_in(self, stage: Stage) -> Sequence[str]:
        if stage.kind == "shared":
            return [name for name in self._trained if name not in self._own_vectors]
        return self._vectors if stage.kind == "vectors" else self._trained

    def _write(self, tensors: Tensors) -> None:
        parameters = self._parameters
        for name, tensor in tensors.items():
            assign(parameters[name], tensor)

    def _write_rung(self, rung: RungName) -> None:
        for name in self._trained:
            self._write({name: self.best.tensor(rung, name)})

    def _rounded(self, name: str, tensor: Tensor, update: int) -> Tensor:
        """A tensor in the family's dtype, rounded at random so that small updates count on average."""
        dtype = self.best.dtypes[name]
        generator = keyed_generator(self._args.seed, "rounding", update, name, device=tensor.device)
        drawn, nearest = round_at_random(tensor, dtype, generator), tensor.to(dtype)
        return torch.where((nearest - tensor).abs() > 0, drawn, nearest)  # so NaN stays NaN

    @torch.no_grad()
    def _run_teacher(self, ids: Tensor) -> Predictions:
        hidden = run_to_head(self._teacher, ids.to(input_device(self._teacher))).hidden
        return Predictions(self._teacher_head, hidden.to(ids.device))

    def _predict(self, wrapped: nn.Module, ids: Tensor, head: Head | None) -> tuple[Predictions, Tensor | float]:
        """The student's predictions, and a zero to add to the loss: DDP and FSDP expect a gradient at its output."""
        if head is None:
            all_logits = wrapped(input_ids=ids, use_cache=False)[0]
            return Predictions(NoHead(all_logits.shape[-1]), all_logits), 0.0
        hidden, logits = run_to_head(self._student, ids, wrapped=wrapped)
        assert logits is not None
        return Predictions(head, hidden), 0 * logits.flatten()[0]

    def _batches(self) -> Iterator[tuple[Sequences, bool]]:
        """This process's validation sequences, and whether they count."""
        batches = torch.arange(len(self._validation)).split(self._args.per_device_eval_batch_size)
        return ((self._validation[batches[index]], counts) for index, counts in self._ranks.equal_share(len(batches)))

    @contextmanager
    def _evaluating(self, rung: RungName) -> Iterator[None]:
        with self._masker.masking(self.best.bits(rung)), without_autocast(self._student.eval()):
            yield

    @torch.no_grad()
    def _measure(self, rung: RungName, teacher_outputs: Sequence[Predictions] | None = None) -> tuple[float, float]:
        """The loss and, given the teacher's predictions for each batch, the KL."""
        with self._evaluating(rung):
            predictions = (self._predict(self._student, batch.ids, self._head)[0] for batch, _ in self._batches())
            loss, divergence = self._mean_scores(predictions, teacher_outputs)
        return _finite(loss, f"rung {rung}"), divergence

    def _mean_scores(
        self, predictions: Iterable[Predictions], teacher_outputs: Sequence[Predictions] | None
    ) -> tuple[float, float]:
        sums = torch.zeros(2, dtype=torch.float64, device=self._args.device)
        for index, ((batch, counts), predicted) in enumerate(zip(self._batches(), predictions, strict=True)):
            scores = score_positions(predicted, batch, teacher_outputs[index] if teacher_outputs else None)
            if counts:
                sums += torch.stack([scores.loss.sum(), scores.kl.sum()])
        loss, divergence = (self._ranks.sum(sums) / counted_positions(self._validation.is_prompt).sum()).tolist()
        return loss, divergence


def _finite(loss: float, whose: str) -> float:
    if not math.isfinite(loss):
        raise LadderError(f"The held-out loss of {whose} is not finite. The family is as it was.")
    return loss
