"""`LadderDistiller`: a Trainer that distils a family's rungs from the dense model."""

import copy
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainerControl
from transformers.trainer_utils import TrainOutput

from hf_ladder.attachment import attached
from hf_ladder.data.names import DataSource
from hf_ladder.distillation import checkpoints
from hf_ladder.distillation.arguments import LadderDistillationArguments
from hf_ladder.distillation.optimizer import LeanAdafactor
from hf_ladder.distillation.plan import DistillationPlan
from hf_ladder.distillation.session import Session, TrainingLog
from hf_ladder.distillation.splitting import Batch, BatchSplitter, Losses
from hf_ladder.distillation.student import check_students, training_copy
from hf_ladder.distillation.teacher import teacher_mode
from hf_ladder.distillation.training_data import as_dataset
from hf_ladder.errors import LadderError, require_same_run
from hf_ladder.family.entries import DistillationEntry, DistilledRung
from hf_ladder.family.manifest import MANIFEST_FILE
from hf_ladder.family.report import with_distillation, with_held_out_kl
from hf_ladder.losses.scores import IGNORED
from hf_ladder.models.origin import is_dense_origin
from hf_ladder.models.sharding import check_strategy
from hf_ladder.publishing.save import check_destination
from hf_ladder.rung_names import RungName
from hf_ladder.utils.linalg import fast_matmuls
from hf_ladder.utils.tensor_store import Tensors

logger = logging.getLogger(__name__)

_ONE_REPO_EACH = "Several families need a repo each: push them afterwards, one by one."
_UNSUPPORTED = ("model_init", "compute_loss_func", "compute_metrics")


class LadderDistiller(Trainer):
    """Trains a family's rungs to imitate a teacher.

    Making one only checks the models and reads the data. `train` has the teacher write whatever text is needed. After
    it, `model.ladder` is the distilled family, with the same masks. After an error, it is as it was.

    Args:
        model: a model with a family, or a list of one-rung families of one base model. Or a `DistillationPlan`,
            which has the teacher, the arguments and the data in it.
        teacher: a model, or its name. By default, the family's base model.
        train_dataset: anything that `apply_ladder` takes as calibration data. By default, `args.data`.
        eval_dataset: the text that validates each rung. By default, sequences held out from `train_dataset`.
    """

    args: LadderDistillationArguments
    model: PreTrainedModel
    optimizer: torch.optim.Optimizer | None
    lr_scheduler: LRScheduler | None
    control: TrainerControl

    def __init__(
        self,
        model: PreTrainedModel | Sequence[PreTrainedModel] | DistillationPlan,
        teacher: PreTrainedModel | str | os.PathLike[str] | None = None,
        args: LadderDistillationArguments | None = None,
        train_dataset: DataSource | None = None,
        eval_dataset: DataSource | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        **kwargs: object,
    ) -> None:
        if args is not None and not isinstance(args, LadderDistillationArguments):
            raise LadderError(f"args must be LadderDistillationArguments, got {type(args).__name__}.")
        if refused := [name for name in _UNSUPPORTED if kwargs.get(name) is not None]:
            raise LadderError(f"LadderDistiller takes no {refused[0]}: its loss and its validation are its own.")
        if isinstance(model, DistillationPlan):
            plan = model
        else:
            models = list(model) if isinstance(model, list | tuple) else [model]
            own = kwargs.get("optimizer_cls_and_kwargs") or kwargs.get("optimizers", (None, None)) != (None, None)
            args = args or LadderDistillationArguments()
            plan = DistillationPlan(models, teacher, args, train_dataset, eval_dataset, processing_class, bool(own))
        self.plan, self.models, self.teacher = plan, plan.students, plan.teacher
        if plan.args.push_to_hub and len(self.models) > 1:
            raise LadderError(_ONE_REPO_EACH)
        if plan.args.save_strategy != "no":
            checkpoints.require_no_foreign_checkpoints(Path(plan.args.output_dir))
        training, validation = as_dataset(plan.data.training), as_dataset(plan.data.validation)
        super().__init__(self.models[0], plan.args, train_dataset=training, eval_dataset=validation, **kwargs)
        check_strategy(self.accelerator.state)
        self._are_bfloat16 = self.models[0].dtype == self.teacher.dtype == torch.bfloat16
        self._session: Session | None = None
        self._has_trained = False
        self._saved_to: set[Path] = set()

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: object) -> TrainOutput:
        """Distil the family. With `resume_from_checkpoint=True`, go on from the newest whole checkpoint, if any."""
        began, plan, first = time.monotonic(), self.plan, self.models[0]
        wanted = resume_from_checkpoint or self.args.resume_from_checkpoint
        checkpoint = checkpoints.find_checkpoint(wanted, self.args.output_dir)
        self._check_output()
        if checkpoint:
            plan.go_on_from(checkpoint)
        elif plan.falls_back:
            logger.warning("Adam in float32 would not fit, so this run is lean: it trains in 16 bits, with Adafactor.")
        # A new run's checkpoints would replace those of another that is unfinished.
        is_new = not checkpoint and not self._has_trained and self.args.save_strategy != "no"
        if is_new and (other := checkpoints.unfinished_checkpoint(Path(self.args.output_dir))):
            require_same_run(checkpoints.read_index(other)["log"]["identity"], plan.identity(), other)
        plan.complete_data(checkpoint)
        self.train_dataset, self.eval_dataset = as_dataset(plan.data.training), as_dataset(plan.data.validation)
        self._has_trained = True
        self._last_checkpoint = Path(checkpoint).resolve() if checkpoint else None
        # Read now: while the model holds its training copy, the report takes that for fine-tuning.
        entries = [rung for model in self.models for rung in model.ladder.report["rungs"]]
        with self._in_session(sharded=self.is_fsdp_enabled) as session:
            if checkpoint:
                session.restore(checkpoint)
            if self.args.precision == "auto":
                session.use_cheap_heads()
            self._divergences: dict[RungName, list[Tensor]] = defaultdict(list)
            # With several processes, the others would be left waiting in the middle of a sum.
            self._splitter = BatchSplitter(may_split=plan.ranks.count == 1 and not self.is_fsdp_enabled)
            output = super().train(checkpoint, **kwargs)
            if session.log.validated_at != self.state.global_step:  # a callback stopped it early
                self.evaluate()
            changed = session.best.changed_rungs()
            stale = [rung["rung"] for rung in entries if rung["rung"] in changed or not rung.get("held_out_kl")]
            worth = session.held_out_divergences(stale)
        self._finish(session, worth, plan.ranks.gather(time.monotonic() - began)[0])
        logger.info("Distilled.\n%s", first.ladder)
        return output

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple[list[Tensors], object]:
        """Give no batch after the last update. Resuming from that one's checkpoint, Trainer would make another."""
        if self.state.global_step >= self.state.max_steps:
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Tensors, num_items_in_batch: object = None) -> Tensor:
        """Add one batch's gradients for the update's rungs, and return the weighted sum of their losses."""
        session, update = self._active, self.state.global_step
        stage, weights = session.schedule.stage(update), session.schedule.weights(update)
        ids, is_prompt = inputs["input_ids"].to(self.args.device), None
        if not self.args.train_on_prompts and "labels" in inputs:
            is_prompt = inputs["labels"].to(self.args.device) == IGNORED
        # DDP would wait for the gradients of frozen matrices, so it is left out while there are any.
        bypasses_ddp = session.freezes_matrices(stage) and self.plan.ranks.count > 1 and not self.is_fsdp_enabled
        with self.accelerator.no_sync(model) if bypasses_ddp else nullcontext():
            losses = self._splitter.run(update, (ids, is_prompt), partial(self._backward, model), model.zero_grad)
        if bypasses_ddp and self.accelerator.sync_gradients:
            session.average_vector_gradients()
        session.zero_untrained_gradients(stage)
        total = torch.zeros((), device=self.args.device)
        for rung, loss in losses.items():
            self._divergences[rung].append(loss)
            total += loss * weights[rung] / self.current_gradient_accumulation_steps
        if not self.plan.ranks.sum(total.clone()).isfinite():
            raise LadderError(
                f"The loss is not finite at update {update + 1}. The family is as it was. Lower learning_rate, "
                "or use bf16 or float32 in place of fp16."
            )
        return total

    def _backward(self, model: nn.Module, batch: Batch, share: float) -> Losses:
        """Run each rung forward and back before the next mask goes on, since checkpointing runs the blocks again."""
        session, update = self._active, self.state.global_step
        stage, weights = session.schedule.stage(update), session.schedule.weights(update)
        with self._bfloat16_products(forward=True):
            teacher, head = session.teach(batch[0], update)
        losses = {}
        model.train()
        for index, (rung, weight) in enumerate(weights.items(), 1):
            # FSDP would hold whole gradients until it syncs.
            waits = index < len(weights) and not self.is_fsdp_enabled
            with session.standing_on(rung, stage), self.accelerator.no_sync(model) if waits else nullcontext():
                with self._bfloat16_products(forward=True):
                    loss = session.loss(model, batch, teacher, head)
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
        if (session := self._session) is None:
            self.plan.complete_data()
            with self._in_session(sharded=False) as session:
                session.measure_input()
        if self._session is not None and (update := self.state.global_step):
            losses = session.validate(session.schedule.stage(update - 1), update)
        else:
            losses = {rung: session.log.before[str(rung)] for rung in self.plan.sparsities}
        metrics = {f"{metric_key_prefix}_loss_{self.plan.sparsities[rung]}": loss for rung, loss in losses.items()}
        metrics[f"{metric_key_prefix}_loss"] = sum(losses.values()) / len(losses)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        """Add each rung's own training loss."""
        if "loss" in logs:
            for rung, sparsity in self.plan.sparsities.items():
                if losses := self._divergences[rung]:
                    total = self.plan.ranks.sum(torch.stack(losses).mean()).item()
                    logs[f"loss_{sparsity}"] = total / self.plan.ranks.count
            self._divergences.clear()
        super().log(logs, *args, **kwargs)

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        """Make the optimiser, with a rate of their own for norms and biases, unless the user gave one."""
        if self.optimizer is not None:
            return self.optimizer
        if (way := self.plan.footprint).has_default_optimizer:
            self.optimizer_cls_and_kwargs = (LeanAdafactor, {"lr": self.args.learning_rate}) if way.is_lean else None
        optimizer = super().create_optimizer(*args, **kwargs)
        for group in list(optimizer.param_groups):
            vectors = [parameter for parameter in group["params"] if parameter.ndim < 2]
            group["params"] = [parameter for parameter in group["params"] if parameter.ndim >= 2]
            optimizer.add_param_group(group | {"params": vectors, "lr": group["lr"] * self.args.vector_rate_factor})
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        """Measure the rungs, lay out the stages, and give each its own schedule, unless the scheduler is the user's.

        Trainer calls this once it knows the number of updates and has wrapped the model as it will run.
        """
        session = self._active
        session.make_schedule(num_training_steps)
        # The optimiser's state that a checkpoint is about to give back is for the stage of its last update.
        session.freeze_for(session.schedule.stage(max(0, self.state.global_step - 1)))
        if self.lr_scheduler is None:
            # A function, since a scheduler saves the state of any other callable in each checkpoint.
            self.lr_scheduler = LambdaLR(optimizer or self.create_optimizer(), lambda at: session.schedule.rate(at))
        return self.lr_scheduler

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the family. Several families each go into a folder that is named after the rung."""
        folder = Path(output_dir or self.args.output_dir).expanduser()
        if _internal_call:  # For a checkpoint. Trainer's own saving would pickle the Hub token too.
            if self.args.should_save:
                self._active.save(folder)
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
        """Write Trainer's checkpoint whole or not at all. No callback could: none is told of a write that fails."""
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        if folder.resolve() == self._last_checkpoint:  # Trainer asks twice if the last update also ends an epoch
            return
        write = partial(super()._save_checkpoint, *args, **kwargs)

        def tidy() -> None:
            checkpoints.keep_newest(folder.parent, self.plan.most_checkpoints, self.state.best_model_checkpoint)

        if checkpoints.write_whole(folder, write, tidy, self.plan.ranks, self.args.should_save, self.is_fsdp_enabled):
            self._last_checkpoint = folder.resolve()

    def _bfloat16_products(self, forward: bool) -> AbstractContextManager[object]:
        """Speed up a pass on a CPU. Any model survives bfloat16 going back, but only a bfloat16 one going forward."""
        recomputes = any(getattr(module, "gradient_checkpointing", False) for module in self.model.modules())
        is_safe = self._are_bfloat16 or not (forward or recomputes)
        is_allowed = self.args.precision == "auto" and not (self.is_fsdp_enabled or self.args.torch_compile)
        return fast_matmuls(self.args.device, in_bfloat16=True) if is_safe and is_allowed else nullcontext()

    @property
    def _active(self) -> Session:
        assert self._session is not None
        return self._session

    @contextmanager
    def _in_session(self, sharded: bool) -> Iterator[Session]:
        """Have the student hold its training copy, and the teacher its place. Afterwards, all is as it was."""
        first, args, is_lean = self.models[0], self.args, self.plan.footprint.is_lean
        check_students(self.models)
        log = TrainingLog(self.plan.identity(), self.plan.footprint.recomputes)
        # FSDP changes a model for good, so it gets a copy, without the family.
        student = copy.deepcopy(first, {id(first.ladder): None}) if sharded else first
        home, given = first.device if sharded else args.device, (self.optimizer, self.lr_scheduler)
        speed_up = nullcontext() if sharded or args.torch_compile else fast_matmuls(args.device)
        training = training_copy(student, self.plan.trained, attached(first).family.shapes, home, is_lean)
        try:
            with training as own, teacher_mode(self.teacher, args.device, is_lean), speed_up:
                self.model = self.model_wrapped = student
                self._session = Session(self.plan, student, own, log, sharded)
                self.add_callback(self._session)
                yield self._session
        finally:
            self.pop_callback(Session)
            self._session, self.model, self.model_wrapped = None, first, first
            self.optimizer, self.lr_scheduler = given

    def _check_output(self) -> None:
        """Refuse a folder that holds a family. Of other things in it only warn: `save_model` may be given another."""
        for folder in family_folders(self.models, Path(self.args.output_dir)):
            try:
                check_destination(folder, self.args.overwrite or folder in self._saved_to)
            except LadderError as error:
                if (folder / MANIFEST_FILE).exists():
                    raise
                logger.warning("save_model will need another folder. %s", error)

    def _finish(self, session: Session, worth: dict[RungName, dict[str, float]], seconds: float) -> None:
        """Give each model its new family, and a report that records this run."""
        log, best = session.log, session.best
        if self.plan.shares_values and not best.has_shared_values:
            logger.warning(
                "Every state of the shared values left some rung worse, so the family keeps the values that it had. "
                "Try values='per_rung', more updates or a lower learning_rate, or accept it with keep_best=False."
            )
        built = [best.family(attached(model).family) for model in self.models]
        for model, (family, shared) in zip(self.models, built, strict=True):
            report = model.ladder.report
            from_dense = is_dense_origin(self.teacher, report, model)
            entry = DistillationEntry(
                settings=self.plan.settings(),
                data=self.plan.data.entry,
                updates=self.state.global_step,
                seconds=round(seconds, 1),
                held_out=self.plan.data.validates_apart,
                teacher_loss=log.teacher_loss,
                from_dense=from_dense,
                rungs=[
                    DistilledRung(rung=rung, sparsity=share, before=log.before[str(rung)], after=log.after[str(rung)])
                    for rung, share in family.rungs.items()
                ],
            )
            report = with_distillation(report, entry, best.changed_rungs())
            report = with_held_out_kl(report, worth, "dense" if from_dense else "teacher")
            attached(model).replace_family(family, report, shared)


def family_folders(models: Sequence[PreTrainedModel], folder: Path) -> list[Path]:
    """Where each model's family is saved."""
    return [folder] if len(models) == 1 else [folder / f"sparsity-{model.ladder.sparsity}" for model in models]
