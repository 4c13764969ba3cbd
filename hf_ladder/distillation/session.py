"""One distillation: putting rungs into the student, running it, and validation what training made of it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from hf_ladder.data.rows import Kinds, Rows
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.distillation.best_values import BestValues
from hf_ladder.distillation.plan import Plan, Stage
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
from hf_ladder.models.modes import without_autocast
from hf_ladder.models.placement import input_device
from hf_ladder.models.sharding import assign, parameters_at_rest, whole
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.rounding import round_at_random
from hf_ladder.utils.seeds import keyed_generator


class TeacherOutputs(NamedTuple):
    """For one batch. An update may use cheaper stand-ins for both heads, which must then go together."""

    predictions: Predictions
    #: To run the student's hidden states through. None if its head has to run inside the model.
    student_head: Head | None


@dataclass
class TrainingLog:
    """What a checkpoint needs besides tensors. Losses are on the validation rows, keyed by `str(rung)`."""

    identity: dict[str, object] = field(default_factory=dict)
    teacher_loss: float = math.nan
    divergences: dict[str, float] = field(default_factory=dict)
    before: dict[str, float] = field(default_factory=dict)
    #: Of the values that are kept.
    after: dict[str, float] = field(default_factory=dict)
    validated_at: int = 0
    #: Whether activations are checkpointed.
    recomputes: bool = False


class Session:
    def __init__(
        self,
        student: PreTrainedModel,
        teacher: PreTrainedModel,
        best: BestValues,
        validation_rows: Rows,
        args: LadderDistillationArguments,
        ranks: Ranks,
        remakes_masked_weights: bool,
    ) -> None:
        """Call this before the student is wrapped or sharded."""
        self.best = best
        self.log = TrainingLog()
        #: None until the number of updates and each rung's KL are known.
        self.plan: Plan | None = None
        self._student = student
        self._teacher = teacher
        self._args = args
        self._ranks = ranks
        self._rows = validation_rows.to(args.device)
        self._masker = Masker(student, best.shapes, recomputes=remakes_masked_weights)
        self._trained = [name for name, parameter in student.named_parameters() if parameter.requires_grad]
        self._vectors = [name for name in self._trained if student.get_parameter(name).ndim < 2]
        with torch.no_grad(), self._masker.masking({}):  # which widens a lean student's targets
            head, self._teacher_head = find_head(student.eval()), find_head(teacher)
        if isinstance(self._teacher_head, LinearHead):  # a device map may have put it elsewhere
            self._teacher_head = self._teacher_head.to(args.device)
        is_fixed = not student.get_output_embeddings().weight.requires_grad
        #: Any other head has to run in the model, on all the tokens.
        self._head = head.to(args.device) if isinstance(head, LinearHead) and is_fixed else None
        self._cheap_heads: VocabularySampler | None = None
        #: Norms and biases that the rungs already have their own of. Shared training leaves them alone.
        self._own_vectors = [] if args.start == "dense" else [name for name in self._vectors if best.differs(name)]

    def input_losses(self) -> dict[float, float]:
        """Each rung's loss before any training. The first call measures it, along with the rung's KL."""
        if not self.log.before:
            self._measure_input()
        return {float(rung): loss for rung, loss in self.log.before.items()}

    @torch.no_grad()
    def _measure_input(self) -> None:
        log = self.log
        teacher_outputs = [self._run_teacher(rows.ids) for rows, _ in self._batches()]

        log.teacher_loss = _finite(self._mean_scores(teacher_outputs, None)[0], "the teacher")
        for rung in self.best.rungs:
            self._write_rung(rung)
            log.before[str(rung)], log.divergences[str(rung)] = self._measure(rung, teacher_outputs)
        log.after = dict(log.before)

    @torch.no_grad()
    def held_out_divergences(self, kinds: Kinds, rungs: Sequence[float]) -> dict[float, dict[str, float]]:
        """Each rung's KL from the teacher on each kind of text, with the values that are kept for it."""

        def predict(ids: Tensor) -> Predictions:
            return self._predict(self._student, ids, self._head)[0]

        tokens = self._args.per_device_eval_batch_size * self._rows.ids.shape[1]
        held_out = HeldOut(kinds, lambda ids: self._run_teacher(ids).hidden, tokens, self._ranks, self._args.device)
        found = {}
        for rung in rungs:
            self._write_rung(rung)
            with self._evaluating(rung):
                found[rung] = held_out.measure(predict, self._teacher_head)
        return found

    def enter(self, stage: Stage) -> None:
        """Give the student the weights that a stage starts from."""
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

    def frozen(self, stage: Stage) -> list[nn.Parameter]:
        parameters = self._parameters
        return [parameters[name] for name in set(self._trained) - set(self._trained_in(stage))]

    @contextmanager
    def standing_on(self, rung: float, stage: Stage) -> Iterator[None]:
        if stage.kind == "shared" and self._own_vectors:
            self._write({name: self.best.tensor(rung, name) for name in self._own_vectors})
        with self._masker.masking(self.best.bits(rung)):
            yield

    @torch.no_grad()
    def use_cheap_heads(self, rows: Tensor) -> None:
        """For training passes only. `rows` are some training rows, which show the tokens that matter."""
        if self._head is None or self._head.vocabulary_size < 2 * SAMPLED_VOCABULARY:
            return
        rows = rows.to(self._args.device)
        batches = rows.split(self._args.per_device_eval_batch_size)
        hidden = torch.cat([self._run_teacher(batch).hidden for batch in batches])
        head: Head = self._head
        teacher = Predictions(self._teacher_head, hidden)
        if isinstance(teacher.head, LinearHead) and head_survives_bfloat16(teacher, rows):
            head = in_bfloat16(head, hidden)
            teacher = Predictions(in_bfloat16(teacher.head, hidden), hidden)
        size = None
        if self._args.may_sample_vocabulary:
            size = sample_size(self._head.weight.numel(), sum(map(math.prod, self.best.shapes.values())))
        self._cheap_heads = VocabularySampler(Objective(head, rows, teacher), teacher, size, self._args.seed)

    def teacher_outputs(self, ids: Tensor, update: int) -> TeacherOutputs:
        predictions = self._run_teacher(ids)
        if self._cheap_heads is None:
            return TeacherOutputs(predictions, self._head)
        sample = self._cheap_heads.sample(update, self._ranks.index)
        assert sample.dense is not None
        return TeacherOutputs(replace(predictions, head=sample.dense.head), sample.head)

    def loss(self, wrapped: nn.Module, ids: Tensor, is_prompt: Tensor | None, teacher: TeacherOutputs) -> Tensor:
        predicted, anchor = self._predict(wrapped, ids, teacher.student_head)
        counted = None if is_prompt is None else counted_positions(is_prompt)
        return distillation_loss(predicted, teacher.predictions, self._args.temperature, counted) + anchor

    def validate(self, stage: Stage, update: int) -> dict[float, float]:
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

    def _write(self, tensors: Mapping[str, Tensor]) -> None:
        parameters = self._parameters
        for name, tensor in tensors.items():
            assign(parameters[name], tensor)

    def _write_rung(self, rung: float) -> None:
        for name in self._trained:
            self._write({name: self.best.tensor(rung, name)})

    def _rounded(self, name: str, tensor: Tensor, update: int) -> Tensor:
        dtype = self.best.dtypes[name]
        generator = keyed_generator(self._args.seed, "rounding", update, name, device=tensor.device)
        drawn, nearest = round_at_random(tensor, dtype, generator), tensor.to(dtype)
        return torch.where((nearest - tensor).abs() > 0, drawn, nearest)  # so NaN stays NaN

    def _run_teacher(self, ids: Tensor) -> Predictions:
        with torch.no_grad():
            hidden = run_to_head(self._teacher, ids.to(input_device(self._teacher))).hidden
        return Predictions(self._teacher_head, hidden.to(ids.device))

    def _predict(self, wrapped: nn.Module, ids: Tensor, head: Head | None) -> tuple[Predictions, Tensor | float]:
        """Also a zero to add to the loss: DDP and FSDP expect a gradient at the model's own output."""
        if head is None:
            all_logits = wrapped(input_ids=ids, use_cache=False)[0]
            return Predictions(NoHead(all_logits.shape[-1]), all_logits), 0.0
        hidden, logits = run_to_head(self._student, ids, wrapped=wrapped)
        assert logits is not None
        return Predictions(head, hidden), 0 * logits.flatten()[0]

    def _batches(self) -> Iterator[tuple[Rows, bool]]:
        """This process's validation rows, and whether they count."""
        batches = torch.arange(len(self._rows)).split(self._args.per_device_eval_batch_size)
        return ((self._rows[batches[index]], counts) for index, counts in self._ranks.equal_share(len(batches)))

    @contextmanager
    def _evaluating(self, rung: float) -> Iterator[None]:
        with self._masker.masking(self.best.bits(rung)), without_autocast(self._student.eval()):
            yield

    @torch.no_grad()
    def _measure(self, rung: float, teacher_outputs: Sequence[Predictions] | None = None) -> tuple[float, float]:
        """The loss and, given the teacher's predictions for each batch, the KL."""
        with self._evaluating(rung):
            predictions = (self._predict(self._student, rows.ids, self._head)[0] for rows, _ in self._batches())
            loss, divergence = self._mean_scores(predictions, teacher_outputs)
        return _finite(loss, f"rung {rung}"), divergence

    def _mean_scores(
        self, predictions: Iterable[Predictions], teacher_outputs: Sequence[Predictions] | None
    ) -> tuple[float, float]:
        sums = torch.zeros(2, dtype=torch.float64, device=self._args.device)
        for index, ((rows, counts), predicted) in enumerate(zip(self._batches(), predictions, strict=True)):
            scores = score_positions(predicted, rows, teacher_outputs[index] if teacher_outputs else None)
            if counts:
                sums += torch.stack([scores.loss.sum(), scores.kl.sum()])
        loss, divergence = (self._ranks.sum(sums) / counted_positions(self._rows.is_prompt).sum()).tolist()
        return loss, divergence


def _finite(loss: float, whose: str) -> float:
    if not math.isfinite(loss):
        raise LadderError(f"The held-out loss of {whose} is not finite. The family is as it was.")
    return loss
