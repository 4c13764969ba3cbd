"""One distillation: putting rungs into the student, running it, and judging what training made of it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_ladder.data.rows import Kinds, Rows
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.distillation.best_values import Results
from hf_ladder.distillation.plan import Stage
from hf_ladder.distillation.student import Masker
from hf_ladder.errors import LadderError
from hf_ladder.losses.cheap_heads import CheapHeads
from hf_ladder.losses.distillation import distillation_loss
from hf_ladder.losses.heads import LinearHead, find_head, run_to_head
from hf_ladder.losses.held_out import HeldOut, Predictions, counted_positions, score_positions
from hf_ladder.losses.objective import SAMPLED_VOCABULARY, Reference, head_is_costly
from hf_ladder.models.modes import without_autocast
from hf_ladder.models.placement import input_device
from hf_ladder.models.sharding import assign, parameters_at_rest, whole
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.rounding import round_at_random
from hf_ladder.utils.seeds import keyed_generator

#: The head to run the student's hidden states through, if not its own, and the teacher's predictions.
Lesson = tuple[LinearHead | None, Reference]


@dataclass
class Ledger:
    """What a checkpoint needs besides tensors. Losses are on the judged rows, keyed by `str(rung)`."""

    identity: dict[str, Any] = field(default_factory=dict)
    teacher_loss: float = math.nan
    divergences: dict[str, float] = field(default_factory=dict)
    before: dict[str, float] = field(default_factory=dict)
    #: Of the values that are kept.
    after: dict[str, float] = field(default_factory=dict)
    judged_at: int = 0


class Session:
    def __init__(
        self,
        student: PreTrainedModel,
        teacher: PreTrainedModel,
        results: Results,
        judged_rows: Rows,
        args: LadderDistillationArguments,
        ranks: Ranks,
        sharded: bool,
    ) -> None:
        """Call this before the student is wrapped or sharded."""
        self.results, self.ledger = results, Ledger()
        self._student, self._teacher, self._args, self._ranks = student, teacher, args, ranks
        self._rows = judged_rows.to(args.device)
        self._masker = Masker(student, results.shapes, recomputes=sharded)
        self._trained = [name for name, parameter in student.named_parameters() if parameter.requires_grad]
        self._vectors = [name for name in self._trained if student.get_parameter(name).ndim < 2]
        with torch.no_grad():
            head, self._teacher_head = find_head(student.eval()), find_head(teacher)
        if isinstance(self._teacher_head, LinearHead):  # a device map may have put it elsewhere
            self._teacher_head = self._teacher_head.to(args.device)
        is_fixed = not student.get_output_embeddings().weight.requires_grad
        #: Any other head has to run in the model, on all the tokens.
        self._head = head.to(args.device) if isinstance(head, LinearHead) and is_fixed else None
        self._cheap: CheapHeads | None = None
        #: Norms and biases that the rungs already have their own of. Shared training leaves them alone.
        self._own_vectors = [] if args.start == "dense" else [name for name in self._vectors if results.differs(name)]

    @torch.no_grad()
    def measure_input(self) -> None:
        ledger = self.ledger
        lessons = [self._teach(rows.ids) for rows, _ in self._batches()]
        predictions = (Predictions(lesson.head, lesson.hidden) for lesson in lessons)
        ledger.teacher_loss = _finite(self._mean_scores(predictions, None)[0], "the teacher")
        for rung in self.results.rungs:
            self._write_rung(rung)
            ledger.before[str(rung)], ledger.divergences[str(rung)] = self._measure(rung, lessons)
        ledger.after = dict(ledger.before)

    @torch.no_grad()
    def held_out_divergences(self, kinds: Kinds, rungs: Sequence[float]) -> dict[float, dict[str, float]]:
        """Each rung's KL from the teacher on each kind of text, with the values that are kept for it."""
        tokens = self._args.per_device_eval_batch_size * self._rows.ids.shape[1]
        held_out, found = (
            HeldOut(kinds, lambda ids: self._teach(ids).hidden, tokens, self._ranks, self._args.device),
            {},
        )
        for rung in rungs:
            self._write_rung(rung)
            with self._evaluating(rung):
                found[rung] = held_out.measure(
                    lambda ids: self._predict(self._student, ids, self._head)[0], self._teacher_head
                )
        return found

    def enter(self, stage: Stage) -> None:
        """Give the student the weights that a stage starts from."""
        dense = dict(self._teacher.named_parameters()) if self._args.start == "dense" else {}
        parameters = self._parameters
        for name in self._trained:
            if dense and stage.kind != "vectors":
                value = dense[name].detach()
            else:
                value = (
                    self.results.merged(name) if stage.kind == "shared" else self.results.tensor(stage.rungs[0], name)
                )
            assign(parameters[name], value)

    def frozen(self, stage: Stage) -> list[nn.Parameter]:
        parameters = self._parameters
        return [parameters[name] for name in set(self._trained) - set(self._trained_in(stage))]

    @contextmanager
    def standing_on(self, rung: float, stage: Stage) -> Iterator[None]:
        if stage.kind == "shared" and self._own_vectors:
            self._write({name: self.results.tensor(rung, name) for name in self._own_vectors})
        with self._masker.masking(self.results.bits(rung)):
            yield

    @torch.no_grad()
    def take_shortcuts(self, rows: Tensor) -> None:
        """`rows` are some training rows."""
        if self._head is None or self._head.width < 2 * SAMPLED_VOCABULARY:
            return
        rows, targets = rows.to(self._args.device), sum(map(math.prod, self.results.shapes.values()))
        hidden = torch.cat([self._teach(batch).hidden for batch in rows.split(self._args.per_device_eval_batch_size)])
        # The sample's weights are right for the softmax as it is, and not for a heated one.
        samples = self._args.temperature == 1 and head_is_costly(self._head.weight.numel(), targets)
        self._cheap = CheapHeads(self._head, Reference(self._teacher_head, hidden), rows, samples, self._args.seed)

    @torch.no_grad()
    def teach(self, ids: Tensor, update: int) -> Lesson:
        heads = self._cheap.draw(update, self._ranks.index) if self._cheap else (self._head, self._teacher_head)
        return heads[0], Reference(heads[1], self._teach(ids).hidden)

    def loss(self, wrapped: nn.Module, ids: Tensor, is_prompt: Tensor | None, lesson: Lesson) -> Tensor:
        predicted, anchor = self._predict(wrapped, ids, lesson[0])
        counted = None if is_prompt is None else counted_positions(is_prompt)
        return distillation_loss(predicted, lesson[1], self._args.temperature, counted) + anchor

    def judge(self, stage: Stage, update: int) -> dict[float, float]:
        """Measure the stage's rungs as they would be saved, and keep their values if they are good enough."""
        names, ledger = self._trained_in(stage), self.ledger
        parameters = self._parameters
        exact = {name: whole(parameters[name]).to("cpu", copy=True) for name in names}
        rounded = {name: self._rounded(name, tensor, update) for name, tensor in exact.items()}
        self._write(rounded)
        losses = {}
        for rung in self.results.rungs if stage.kind == "shared" else stage.rungs:
            self._write({name: self.results.tensor(rung, name) for name in self._trained if name not in rounded})
            losses[rung] = self._measure(rung)[0]
        self._write(exact)
        if stage.kind == "shared":
            is_good = all(loss <= ledger.before[str(rung)] for rung, loss in losses.items())
        else:
            is_good = all(loss < ledger.after[str(rung)] for rung, loss in losses.items())
        if is_good or not self._args.keep_best:
            self.results.keep(None if stage.kind == "shared" else stage.rungs[0], rounded)
            ledger.after |= {str(rung): loss for rung, loss in losses.items()}
        ledger.judged_at = update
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
            self._write({name: self.results.tensor(rung, name)})

    def _rounded(self, name: str, tensor: Tensor, update: int) -> Tensor:
        dtype = self.results.dtypes[name]
        if dtype == tensor.dtype:
            return tensor
        drawn = round_at_random(tensor, dtype, keyed_generator(self._args.seed, "rounding", update, name))
        return torch.where(tensor.to(dtype) == tensor, tensor.to(dtype), drawn)

    def _teach(self, ids: Tensor) -> Reference:
        with torch.no_grad():
            hidden = run_to_head(self._teacher, ids.to(input_device(self._teacher)))[0]
        return Reference(self._teacher_head, hidden.to(ids.device))

    def _predict(self, wrapped: nn.Module, ids: Tensor, head: LinearHead | None) -> tuple[Predictions, Tensor | float]:
        """Also a zero to add to the loss: DDP and FSDP expect a gradient at the model's own output."""
        if head is None:
            return Predictions(None, wrapped(input_ids=ids, use_cache=False)[0]), 0.0
        hidden, logits = run_to_head(self._student, ids, wrapped)
        return Predictions(head, hidden), 0 * logits.flatten()[0]

    def _batches(self) -> Iterator[tuple[Rows, bool]]:
        """This process's judged rows, and whether they count."""
        batches = torch.arange(len(self._rows)).split(self._args.per_device_eval_batch_size)
        return ((self._rows[batches[index]], counts) for index, counts in self._ranks.equal_share(len(batches)))

    @contextmanager
    def _evaluating(self, rung: float) -> Iterator[None]:
        with self._masker.masking(self.results.bits(rung)), without_autocast(self._student.eval()):
            yield

    @torch.no_grad()
    def _measure(self, rung: float, lessons: Sequence[Reference] | None = None) -> tuple[float, float]:
        """The loss and, given the teacher's predictions for each batch, the KL."""
        with self._evaluating(rung):
            predictions = (self._predict(self._student, rows.ids, self._head)[0] for rows, _ in self._batches())
            loss, divergence = self._mean_scores(predictions, lessons)
        return _finite(loss, f"rung {rung}"), divergence

    def _mean_scores(
        self, predictions: Iterator[Predictions], lessons: Sequence[Reference] | None
    ) -> tuple[float, float]:
        sums = torch.zeros(2, dtype=torch.float64, device=self._args.device)
        for index, ((rows, counts), predicted) in enumerate(zip(self._batches(), predictions, strict=True)):
            scores = score_positions(predicted, rows, lessons[index] if lessons else None)
            if counts:
                sums += torch.stack([scores.loss.sum(), scores.kl.sum()])
        loss, divergence = (self._ranks.sum(sums) / counted_positions(self._rows.is_prompt).sum()).tolist()
        return loss, divergence


def _finite(loss: float, whose: str) -> float:
    if not math.isfinite(loss):
        raise LadderError(f"The held-out loss of {whose} is not finite. The family is as it was.")
    return loss
