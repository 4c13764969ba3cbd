"""`LadderDistiller`: a Trainer that distils a family's rungs from the dense model."""

import copy
import hashlib
import json
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import (
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    default_data_collator,
)
from transformers.trainer_utils import TrainOutput

from hf_ladder.attachment import attached
from hf_ladder.data.names import DataSource
from hf_ladder.distillation import checkpoints
from hf_ladder.distillation.arguments import PAPER, LadderDistillationArguments
from hf_ladder.distillation.best_values import BestValues
from hf_ladder.distillation.choices import chosen_rungs, settle_length, trained_names, trains_shared_values
from hf_ladder.distillation.memory import Footprint
from hf_ladder.distillation.optimizer import LeanAdafactor
from hf_ladder.distillation.plan import DEFAULT_RATE, Plan
from hf_ladder.distillation.resuming import (
    find_checkpoint,
    recorded_way,
    require_no_unfinished_run,
    require_own_checkpoint,
)
from hf_ladder.distillation.session import Session, TrainingLog
from hf_ladder.distillation.splitting import Batch, BatchSplitter
from hf_ladder.distillation.student import check_students, detached_copy, training_copy
from hf_ladder.distillation.teacher import find_teacher, teacher_mode
from hf_ladder.distillation.training_rows import RowsDataset, prepare_data
from hf_ladder.distillation.ways import as_before, choose_footprint, wanted_footprint
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import DistillationEntry, DistilledRung
from hf_ladder.family.manifest import MANIFEST_FILE
from hf_ladder.family.report import with_distillation, with_held_out_kl
from hf_ladder.losses.scores import IGNORED
from hf_ladder.models.identity import identity_of
from hf_ladder.models.modes import swapped_generation_config
from hf_ladder.models.origin import is_dense_origin
from hf_ladder.models.sharding import check_strategy
from hf_ladder.publishing.save import check_destination
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.linalg import fast_matmuls
from hf_ladder.utils.tensor_store import Tensors

logger = logging.getLogger(__name__)

#: The settings that decide the result, besides the data. A run resumes only with the same ones.
_RECORDED = (
    *(name for name in PAPER if name not in ("data", "num_samples", "activation_checkpointing")),
    *("sparsities", "max_steps", "gradient_accumulation_steps", "weight_decay", "optim", "mixed_precision"),
)
_TRIAL_TOKENS = 8192
_ONE_REPO_EACH = "Several families need a repo each: push them afterwards, one by one."
_UNSUPPORTED = ("model_init", "compute_loss_func", "compute_metrics")


class LadderDistiller(Trainer):
    """After `train`, `model.ladder` is the distilled family, with the same masks. After an error, it is as it was.

    Args:
        model: a model with a family, or a list of one-rung families of one base model.
        teacher: a model, or its name. By default, the family's base model.
        train_dataset: anything that `apply_ladder` takes as calibration data. By default, `args.data`.
        eval_dataset: the text that validates each rung. By default, rows held out from `train_dataset`.
    """

    model: PreTrainedModel
    optimizer: torch.optim.Optimizer | None
    lr_scheduler: LRScheduler | None
    control: TrainerControl

    def __init__(
        self,
        model: PreTrainedModel | Sequence[PreTrainedModel],
        teacher: PreTrainedModel | str | os.PathLike[str] | None = None,
        args: LadderDistillationArguments | None = None,
        train_dataset: DataSource | None = None,
        eval_dataset: DataSource | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        **kwargs: object,
    ) -> None:
        self.models: list[PreTrainedModel] = list(model) if isinstance(model, list | tuple) else [model]
        check_students(self.models)
        if args is not None and not isinstance(args, LadderDistillationArguments):
            raise LadderError(f"args must be LadderDistillationArguments, got {type(args).__name__}.")
        if refused := [name for name in _UNSUPPORTED if kwargs.get(name) is not None]:
            raise LadderError(f"LadderDistiller takes no {refused[0]}: its loss and its validation are its own.")
        args = copy.copy(args) if args else LadderDistillationArguments()
        if args.push_to_hub and len(self.models) > 1:
            raise LadderError(_ONE_REPO_EACH)
        first = self.models[0]
        if args.save_strategy != "no":
            checkpoints.require_no_foreign_checkpoints(Path(args.output_dir))
        self._ranks = Ranks.launched(on_cpu=args.device.type == "cpu")
        self._rungs = chosen_rungs(self.models, args)
        self._shared = trains_shared_values(self.models, args)
        self.teacher = find_teacher(teacher, first)
        self._are_bfloat16 = first.dtype == self.teacher.dtype == torch.bfloat16
        self._trained = trained_names(first, self.teacher, args)
        tokenizer = first.ladder.tokenizer if processing_class is None else processing_class
        has_optimizer = kwargs.get("optimizer_cls_and_kwargs") or kwargs.get("optimizers", (None, None)) != (None, None)
        wanted = wanted_footprint(self.models, self.teacher, copy.copy(args), train_dataset, bool(has_optimizer))
        footprint = self._choose_footprint(wanted)
        with teacher_mode(self.teacher, args.device, footprint.is_lean), torch.no_grad():
            self._data = prepare_data(self.teacher, tokenizer, args, train_dataset, eval_dataset, self._ranks)
        if (length := self._data.training.ids.shape[1]) != wanted.length:  # a data set of token ids has its own
            footprint = self._choose_footprint(replace(wanted, length=length))
        settle_length(args, self._data)
        self._scales_rate = args.learning_rate is None
        args.learning_rate = DEFAULT_RATE if self._scales_rate else args.learning_rate
        if args.n_gpu > 1:
            logger.warning("Only one GPU is used. To use them all, start with accelerate launch or torchrun.")
            args._n_gpu = 1
        args.use_cache = getattr(first.config, "use_cache", True)  # Trainer writes this into the model's config
        kwargs.setdefault("data_collator", default_data_collator)
        super().__init__(
            first,
            args,
            train_dataset=RowsDataset(self._data.training),
            eval_dataset=RowsDataset(self._data.validation),
            **kwargs,
        )
        check_strategy(self.accelerator.state)
        self._adopt(footprint)
        self.add_callback(_Stages(self))
        self._session: Session | None = None
        self._has_trained = False
        self._saved_to: set[Path] = set()

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: object) -> TrainOutput:
        began, first = time.monotonic(), self.models[0]
        checkpoint = find_checkpoint(resume_from_checkpoint or self.args.resume_from_checkpoint, self.args.output_dir)
        self._check_output()
        if checkpoint:
            self._adopt(as_before(self._footprint, *recorded_way(checkpoint)))
            require_own_checkpoint(checkpoint, self._identity())
            self._data = self._data.restored(checkpoint)
            self.train_dataset = RowsDataset(self._data.training)
        elif self.args.save_strategy != "no" and not self._has_trained:
            require_no_unfinished_run(Path(self.args.output_dir), self._identity())
        if self._footprint.is_lean and self._footprint.args.memory == "auto" and not checkpoint:
            logger.warning("Adam in float32 would not fit, so this run is lean: it trains in 16 bits, with Adafactor.")
        self._has_trained = True
        self._last_checkpoint = Path(checkpoint).resolve() if checkpoint else None
        # Read now: while the model holds its training copy, the report takes that for fine-tuning.
        entries = [rung for model in self.models for rung in model.ladder.report["rungs"]]
        with self._in_session(sharded=self.is_fsdp_enabled) as session:
            if checkpoint:
                session.log = TrainingLog(**session.best.restore(checkpoint))
            if self.args.precision == "auto":
                session.use_cheap_heads(_spread_sample(self._data.training.ids))
            self._divergences: dict[float, list[Tensor]] = defaultdict(list)
            # With several processes, the others would be left waiting in the middle of a sum.
            self._splitter = BatchSplitter(may_split=self._ranks.count == 1 and not self.is_fsdp_enabled)
            output = super().train(checkpoint, **kwargs)
            if session.log.validated_at != self.state.global_step:  # a callback stopped it early
                self.evaluate()
            changed = session.best.changed_rungs()
            stale = [rung["sparsity"] for rung in entries if rung["sparsity"] in changed or not rung.get("held_out_kl")]
            worth = session.held_out_divergences(self._data.kinds, stale)
        self._finish(session, worth, self._ranks.gather(time.monotonic() - began)[0])
        logger.info("Distilled.\n%s", first.ladder)
        return output

    def training_step(self, model: nn.Module, inputs: Tensors, num_items_in_batch: object = None) -> Tensor:
        session, update = self._active, self.state.global_step
        stage, weights = self._plan.stage(update), self._plan.weights(update)
        inputs = self._prepare_inputs(inputs)
        ids, is_prompt = inputs["input_ids"], None
        if not self.args.train_on_prompts and "labels" in inputs:
            is_prompt = inputs["labels"] == IGNORED
        losses = self._splitter.run(update, (ids, is_prompt), partial(self._backward, model), model.zero_grad)
        total = torch.zeros((), device=self.args.device)
        for rung, loss in losses.items():
            self._divergences[rung].append(loss)
            total += loss * weights[rung] / self.current_gradient_accumulation_steps
        if not self._ranks.sum(total.clone()).isfinite():
            raise LadderError(
                f"The loss is not finite at update {update + 1}. The family is as it was. Lower learning_rate, "
                "or use bf16 or float32 in place of fp16."
            )
        for parameter in session.frozen(stage):
            if parameter.grad is not None:
                parameter.grad.zero_()
        return total

    def _backward(self, model: nn.Module, batch: Batch, share: float) -> dict[float, Tensor]:
        """A backward pass for each rung, finished before the next mask goes on: checkpointing runs the blocks again."""
        session, update, (ids, is_prompt) = self._active, self.state.global_step, batch
        stage, weights = self._plan.stage(update), self._plan.weights(update)
        with self._bfloat16_products(forward=True):
            teacher = session.teacher_outputs(ids, update)
        losses = {}
        model.train()
        for index, (rung, weight) in enumerate(weights.items(), 1):
            # FSDP would hold whole gradients until it syncs.
            waits = index < len(weights) and not self.is_fsdp_enabled
            with session.standing_on(rung, stage), self.accelerator.no_sync(model) if waits else nullcontext():
                with self._bfloat16_products(forward=True):
                    loss = session.loss(model, ids, is_prompt, teacher)
                with self._bfloat16_products(forward=False):
                    self.accelerator.backward(loss * (weight * share) / self.current_gradient_accumulation_steps)
            losses[rung] = loss.detach()
        return losses

    def evaluate(
        self, eval_dataset: object = None, ignore_keys: object = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The held-out loss of each rung: during training, of those being trained."""
        if eval_dataset is not None:
            raise LadderError("Give eval_dataset to LadderDistiller itself, or score other text with evaluate_ladder.")
        if self._session is None:
            with self._in_session(sharded=False) as session:
                losses = session.input_losses()
        elif update := self.state.global_step:
            losses = self._session.validate(self._plan.stage(update - 1), update)
        else:
            losses = self._session.input_losses()
        metrics = {f"{metric_key_prefix}_loss_{rung}": loss for rung, loss in losses.items()}
        metrics[f"{metric_key_prefix}_loss"] = sum(losses.values()) / len(losses)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        if "loss" in logs:
            for rung, losses in sorted(self._divergences.items()):
                logs[f"loss_{rung}"] = self._ranks.sum(torch.stack(losses).mean()).item() / self._ranks.count
            self._divergences.clear()
        super().log(logs, *args, **kwargs)

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        """Norms and biases get a rate of their own, unless the optimiser is the user's."""
        if self.optimizer is not None:
            return self.optimizer
        optimizer = super().create_optimizer(*args, **kwargs)
        for group in list(optimizer.param_groups):
            vectors = [parameter for parameter in group["params"] if parameter.ndim < 2]
            group["params"] = [parameter for parameter in group["params"] if parameter.ndim >= 2]
            optimizer.add_param_group(group | {"params": vectors, "lr": group["lr"] * self.args.vector_rate_factor})
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        self._total_updates = num_training_steps
        if self.lr_scheduler is None:
            plan = self._plan
            # A function, since a scheduler saves the state of any other callable in each checkpoint.
            self.lr_scheduler = LambdaLR(optimizer or self.create_optimizer(), lambda update: plan.rate(update))
        return self.lr_scheduler

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the family. Several families each go into a folder that is named after the rung."""
        folder = Path(output_dir or self.args.output_dir).expanduser()
        if _internal_call:
            if self.args.should_save:
                self._active.best.save(folder, asdict(self._active.log))
                self._data.save(folder)
            super().save_model(output_dir, _internal_call=True)
            return
        for model, place in zip(self.models, family_folders(self.models, folder), strict=True):
            if self.args.should_save:
                model.ladder.save_pretrained(place, overwrite=self.args.overwrite or place in self._saved_to)
            self._saved_to.add(place)
        if self.args.push_to_hub:
            self.push_to_hub()

    def push_to_hub(self, commit_message: str | None = None, **kwargs: object) -> CommitInfo | None:
        """`model.ladder.push_to_hub`, with the repo, token, revision and privacy that `args` give."""
        if len(self.models) > 1:
            raise LadderError(_ONE_REPO_EACH)
        args = self.args
        kwargs.pop("blocking", None)
        options = {"token": args.hub_token, "revision": args.hub_revision, "private": args.hub_private_repo} | kwargs
        if self.is_world_process_zero():
            repo = args.hub_model_id or Path(args.output_dir).absolute().name
            return self.models[0].ladder.push_to_hub(repo, commit_message=commit_message, **options)
        return None

    def _save_checkpoint(self, *args: object, **kwargs: object) -> None:
        """Write a checkpoint, and delete an old one only once every process has written its part of this one."""
        output, limit = Path(self.args.output_dir), self.args.save_total_limit
        folder = output / f"checkpoint-{self.state.global_step}"
        if folder.resolve() == self._last_checkpoint:  # Trainer asks twice if the last update also ends an epoch
            return

        def in_first_process(step: Callable[[], object]) -> bool:
            return self._write_together(folder, step if self.args.should_save else lambda: None)

        def tidy() -> None:
            checkpoints.keep_newest(output, limit, self.state.best_model_checkpoint)

        write = partial(super()._save_checkpoint, *args, **kwargs)
        self.args.save_total_limit = None  # or Trainer would delete the old ones itself, too early
        try:
            is_begun = in_first_process(tidy) and in_first_process(partial(checkpoints.begin, folder))
            is_written = is_begun and self._write_together(folder, write)
            if is_written and in_first_process(partial(checkpoints.complete, folder)):
                self._last_checkpoint = folder.resolve()
            in_first_process(tidy)
        finally:
            self.args.save_total_limit = limit

    def _write_together(self, folder: Path, write: Callable[[], object]) -> bool:
        """Whether `write` worked in every process. A full disk does not end the run, which is worth more."""
        has_worked = True
        try:
            with checkpoints.failed_writes(folder):
                write()
        except OSError as error:
            if self.is_fsdp_enabled:  # the other processes may be waiting for this one's shards
                raise
            logger.warning("No checkpoint could be written to %s; the run goes on: %s", folder, error)
            has_worked = False
        return all(self._ranks.gather(has_worked))

    def _save(self, output_dir: str | None = None, state_dict: Tensors | None = None) -> None:
        """A checkpoint's weights, under the names that resuming looks for. Trainer would also pickle the Hub token."""
        if self.args.should_save:
            with swapped_generation_config(self.model, GenerationConfig()):
                self.model.save_pretrained(output_dir, state_dict=state_dict, save_original_format=False)

    def _choose_footprint(self, wanted: Footprint) -> Footprint:
        """The processes must agree, and the one with the least memory decides."""
        chosen = choose_footprint(wanted)
        is_lean, recomputes = max(self._ranks.gather((chosen.is_lean, chosen.recomputes)))
        return replace(chosen, is_lean=is_lean, recomputes=recomputes)

    def _adopt(self, footprint: Footprint) -> None:
        """The footprint keeps the arguments as they were given."""
        self._footprint, args = footprint, self.args
        args.memory, args.optim = footprint.name, "adafactor" if footprint.is_lean else footprint.args.optim
        args.activation_checkpointing = args.gradient_checkpointing = footprint.recomputes
        if footprint.has_default_optimizer:
            self.optimizer_cls_and_kwargs = (LeanAdafactor, {"lr": args.learning_rate}) if footprint.is_lean else None

    def _bfloat16_products(self, forward: bool) -> AbstractContextManager[object]:
        """Speed up a pass on a CPU. Any model survives bfloat16 going back, but only a bfloat16 one going forward."""
        is_safe = self._are_bfloat16 or not (forward or self._recomputes_blocks())
        is_allowed = self.args.precision == "auto" and not (self.is_fsdp_enabled or self.args.torch_compile)
        return fast_matmuls(self.args.device, in_bfloat16=True) if is_safe and is_allowed else nullcontext()

    def _recomputes_blocks(self) -> bool:
        """Whether the backward pass runs them forward again."""
        return any(getattr(module, "gradient_checkpointing", False) for module in self.model.modules())

    @property
    def _plan(self) -> Plan:
        """It needs each rung's KL. That is measured on first use, when the model is wrapped as it will run."""
        session = self._active
        if session.plan is None:
            session.input_losses()
            divergences = {rung: session.log.divergences[str(rung)] for rung in self._rungs}
            session.plan = Plan(self.args, self._shared, divergences, self._total_updates, self._scales_rate)
        return session.plan

    @property
    def _active(self) -> Session:
        assert self._session is not None
        return self._session

    @contextmanager
    def _in_session(self, sharded: bool) -> Iterator[Session]:
        first, args = self.models[0], self.args
        check_students(self.models)
        identity = self._identity()
        student, home = (detached_copy(first), first.device) if sharded else (first, args.device)
        given = self.optimizer, self.lr_scheduler
        speed_up = nullcontext() if sharded or args.torch_compile else fast_matmuls(args.device)
        is_lean, rows = self._footprint.is_lean, self._data.validation
        training = training_copy(student, self._trained, attached(first).family.shapes, home, is_lean)
        try:
            with training as own, teacher_mode(self.teacher, args.device, is_lean), speed_up:
                self.model = self.model_wrapped = student
                best = BestValues(self.models, own, args.device)
                self._session = Session(student, self.teacher, best, rows, args, self._ranks, sharded or is_lean)
                self._session.log.identity, self._session.log.recomputes = identity, self._footprint.recomputes
                yield self._session
        finally:
            self._session, self.model, self.model_wrapped = None, first, first
            self.optimizer, self.lr_scheduler = given

    def _check_output(self) -> None:
        """Only a warning where the folder holds other things, since `save_model` may be given another."""
        for folder in family_folders(self.models, Path(self.args.output_dir)):
            try:
                check_destination(folder, self.args.overwrite or folder in self._saved_to)
            except LadderError as error:
                if (folder / MANIFEST_FILE).exists():
                    raise
                logger.warning("save_model will need another folder. %s", error)

    def _identity(self) -> dict[str, object]:
        settings = {name: getattr(self.args, name) for name in _RECORDED}
        settings["learning_rate"] = None if self._scales_rate else self.args.learning_rate
        made = [[model.ladder.report[key] for key in ("rungs", "distillations")] for model in self.models]
        return {name: getattr(value, "value", value) for name, value in settings.items()} | {
            "data": self._data.identity,
            "teacher": identity_of(self.teacher),
            "family": hashlib.sha256(json.dumps(made).encode()).hexdigest(),
            "number of processes": self._ranks.count,
        }

    def _finish(self, session: Session, worth: dict[float, dict[str, float]], seconds: float) -> None:
        log, best = session.log, session.best
        if self._shared and not best.has_shared_values:
            logger.warning(
                "Every state of the shared values left some rung worse, so the family keeps the values that it had. "
                "Try values='per_rung', more updates or a lower learning_rate, or accept it with keep_best=False."
            )
        built = [best.family(model.ladder.sparsities) for model in self.models]
        for model, (family, shared) in zip(self.models, built, strict=True):
            report = model.ladder.report
            from_dense = is_dense_origin(self.teacher, report, model)
            entry = DistillationEntry(
                settings={name: log.identity[name] for name in _RECORDED},
                data=self._data.entry,
                updates=self.state.global_step,
                seconds=round(seconds, 1),
                held_out=self._data.is_held_out,
                teacher_loss=log.teacher_loss,
                from_dense=from_dense,
                rungs=[
                    DistilledRung(rung=name, sparsity=rung, before=log.before[str(rung)], after=log.after[str(rung)])
                    for name, rung in family.rungs.items()
                ],
            )
            report = with_distillation(report, entry, [best.names[rung] for rung in best.changed_rungs()])
            by_name = {best.names[rung]: kinds for rung, kinds in worth.items()}
            report = with_held_out_kl(report, by_name, "dense" if from_dense else "teacher")
            attached(model).replace_family(family, report, shared)


class _Stages(TrainerCallback):
    """Starts each stage, and has Trainer evaluate when the plan wants it validated."""

    def __init__(self, distiller: LadderDistiller) -> None:
        self._distiller = distiller

    def on_step_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        optimizer: Any = None,
        **kwargs: object,
    ) -> None:
        if (stage := self._distiller._plan.stage(state.global_step)).start == state.global_step:
            self._distiller._active.enter(stage)
            optimizer.state.clear()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        control.should_evaluate |= self._distiller._plan.is_validated_after(state.global_step - 1)


def _spread_sample(ids: Tensor) -> Tensor:
    """From all over the rows, since the teacher writes one kind of text after another."""
    count = min(len(ids), max(1, _TRIAL_TOKENS // ids.shape[1]))
    return ids[torch.linspace(0, len(ids) - 1, count).long()]


def family_folders(models: Sequence[PreTrainedModel], folder: Path) -> list[Path]:
    return [folder] if len(models) == 1 else [folder / f"sparsity-{model.ladder.sparsity}" for model in models]
