"""`LadderDistiller`: a Trainer that distils a family's rungs from the dense model."""

import copy
import hashlib
import json
import logging
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import GenerationConfig, PreTrainedModel, Trainer, TrainerCallback, default_data_collator

from hf_ladder.distillation.arguments import PAPER, LadderDistillationArguments
from hf_ladder.distillation.best_values import Results, check_students
from hf_ladder.distillation.choices import chosen_rungs, settle_length, trained_names, trains_shared_values
from hf_ladder.distillation.plan import DEFAULT_RATE, Plan
from hf_ladder.distillation.resuming import (
    find_checkpoint,
    require_no_foreign_checkpoints,
    require_no_unfinished_run,
    resumed_ledger,
)
from hf_ladder.distillation.session import Session
from hf_ladder.distillation.student import detached_copy, lent
from hf_ladder.distillation.teacher import find_teacher, teaching
from hf_ladder.distillation.training_rows import IGNORED, RowsDataset, prepare_data
from hf_ladder.errors import LadderError
from hf_ladder.family.manifest import MANIFEST_FILE
from hf_ladder.family.report import with_held_out_kl, without_scores
from hf_ladder.models.modes import swapped_generation_config
from hf_ladder.models.origin import is_dense_origin, weights_digest
from hf_ladder.models.sharding import check_strategy
from hf_ladder.publishing.save import check_destination
from hf_ladder.utils.atomic import write_errors
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.linalg import quick_products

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
        eval_dataset: the text that judges each rung. By default, rows held out from `train_dataset`.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any
    control: Any

    def __init__(
        self,
        model: PreTrainedModel | Sequence[PreTrainedModel],
        teacher: PreTrainedModel | str | os.PathLike[str] | None = None,
        args: LadderDistillationArguments | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **kwargs: Any,
    ) -> None:
        self.models: list[PreTrainedModel] = list(model) if isinstance(model, list | tuple) else [model]
        check_students(self.models)
        if args is not None and not isinstance(args, LadderDistillationArguments):
            raise LadderError(f"args must be LadderDistillationArguments, got {type(args).__name__}.")
        if refused := [name for name in _UNSUPPORTED if kwargs.get(name) is not None]:
            raise LadderError(f"LadderDistiller takes no {refused[0]}: its loss and its judging are its own.")
        args = copy.copy(args) if args else LadderDistillationArguments()
        if args.push_to_hub and len(self.models) > 1:
            raise LadderError(_ONE_REPO_EACH)
        first = self.models[0]
        if args.save_strategy != "no":
            require_no_foreign_checkpoints(Path(args.output_dir))
        self._ranks = Ranks.launched(on_cpu=args.device.type == "cpu")
        self._rungs = chosen_rungs(self.models, args)
        self._shared = trains_shared_values(self.models, args)
        self.teacher = find_teacher(teacher, first)
        self._trained = trained_names(first, self.teacher, args)
        tokenizer = first.ladder.tokenizer if processing_class is None else processing_class
        with teaching(self.teacher, args.device), torch.no_grad():
            self._data = prepare_data(self.teacher, tokenizer, args, train_dataset, eval_dataset, self._ranks)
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
            eval_dataset=RowsDataset(self._data.judged),
            **kwargs,
        )
        check_strategy(self.accelerator.state)
        self.add_callback(_Stages(self))
        self._session: Session | None = None
        self._has_trained = False
        self._saved_to: set[Path] = set()

    def train(self, resume_from_checkpoint: str | bool | None = None, **kwargs: Any) -> Any:
        began, first = time.monotonic(), self.models[0]
        checkpoint = find_checkpoint(resume_from_checkpoint or self.args.resume_from_checkpoint, self.args.output_dir)
        self._check_output()
        if checkpoint:
            self._data = self._data.restored(checkpoint)
            self.train_dataset = RowsDataset(self._data.training)
        elif self.args.save_strategy != "no" and not self._has_trained:
            require_no_unfinished_run(Path(self.args.output_dir), self._identity())
        self._has_trained = True
        with self._in_session(sharded=self.is_fsdp_enabled) as session:
            if checkpoint:
                session.ledger = resumed_ledger(session, checkpoint)
            if self.args.precision == "auto":
                session.take_shortcuts(_spread_sample(self._data.training.ids))
            self._divergences: dict[float, list[Tensor]] = defaultdict(list)
            output = super().train(checkpoint, **kwargs)
            if session.ledger.judged_at != self.state.global_step:  # a callback stopped it early
                self.evaluate()
            worth = session.held_out_divergences(self._data.kinds, self._rungs_to_score(session))
        self._finish(session, worth, self._ranks.gather(time.monotonic() - began)[0])
        logger.info("Distilled.\n%s", first.ladder)
        return output

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """A backward pass for each rung, finished before the next mask goes on: checkpointing runs the blocks again."""
        session, update = self._active, self.state.global_step
        stage, weights = self._plan.stage(update), self._plan.weights(update)
        inputs = self._prepare_inputs(inputs)
        ids, is_prompt = inputs["input_ids"], None
        if not self.args.train_on_prompts and "labels" in inputs:
            is_prompt = inputs["labels"] == IGNORED
        lesson, total = session.teach(ids, update), torch.zeros((), device=self.args.device)
        model.train()
        for index, (rung, weight) in enumerate(weights.items(), 1):
            # FSDP would hold whole gradients until it syncs.
            waits = index < len(weights) and not self.is_fsdp_enabled
            with session.standing_on(rung, stage), self.accelerator.no_sync(model) if waits else nullcontext():
                loss = session.loss(model, ids, is_prompt, lesson)
                with quick_products(self.args.device, narrow=True) if self._narrows_backward else nullcontext():
                    self.accelerator.backward(loss * weight / self.current_gradient_accumulation_steps)
            self._divergences[rung].append(loss.detach())
            total += loss.detach() * weight / self.current_gradient_accumulation_steps
        if not self._ranks.sum(total.clone()).isfinite():
            raise LadderError(
                f"The loss is not finite at update {update + 1}. The family is as it was. Lower learning_rate, "
                "or use bf16 or float32 in place of fp16."
            )
        for parameter in session.frozen(stage):
            if parameter.grad is not None:
                parameter.grad.zero_()
        return total

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        """The held-out loss of each rung: during training, of those being trained."""
        if eval_dataset is not None:
            raise LadderError("Give eval_dataset to LadderDistiller itself, or score other text with evaluate_ladder.")
        if self._session is None:
            with self._in_session(sharded=False) as session:
                session.measure_input()
            losses = {float(rung): loss for rung, loss in session.ledger.before.items()}
        elif update := self.state.global_step:
            losses = self._session.judge(self._plan.stage(update - 1), update)
        else:
            losses = {float(rung): loss for rung, loss in self._session.ledger.before.items()}
        metrics = {f"{metric_key_prefix}_loss_{rung}": loss for rung, loss in losses.items()}
        metrics[f"{metric_key_prefix}_loss"] = sum(losses.values()) / len(losses)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            for rung, losses in sorted(self._divergences.items()):
                logs[f"loss_{rung}"] = self._ranks.sum(torch.stack(losses).mean()).item() / self._ranks.count
            self._divergences.clear()
        super().log(logs, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_ours = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        for group in list(optimizer.param_groups) if is_ours else ():
            vectors = [parameter for parameter in group["params"] if parameter.ndim < 2]
            group["params"] = [parameter for parameter in group["params"] if parameter.ndim >= 2]
            optimizer.add_param_group(group | {"params": vectors, "lr": group["lr"] * self.args.vector_rate_factor})
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        # The first moment at which the model is wrapped as it will run, and the number of updates is known.
        if not self._active.ledger.before:
            self._active.measure_input()
        divergences = {rung: self._active.ledger.divergences[str(rung)] for rung in self._rungs}
        plan = self._plan = Plan(self.args, self._shared, divergences, num_training_steps, self._scales_rate)
        if self.lr_scheduler is None:
            self.lr_scheduler = LambdaLR(optimizer or self.optimizer, lambda update: plan.rate(update))
        return self.lr_scheduler

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the family. Several families each go into a folder that is named after the rung."""
        folder = Path(output_dir or self.args.output_dir).expanduser()
        if _internal_call:
            if self.args.should_save:
                self._active.results.save(folder, asdict(self._active.ledger))
                self._data.save(folder)
            super().save_model(output_dir, _internal_call=True)
            return
        for model, place in zip(self.models, family_folders(self.models, folder), strict=True):
            if self.args.should_save:
                model.ladder.save_pretrained(place, overwrite=self.args.overwrite or place in self._saved_to)
            self._saved_to.add(place)
        if self.args.push_to_hub:
            self.push_to_hub()

    def push_to_hub(self, commit_message: str | None = None, **kwargs: Any) -> Any:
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

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """The run itself is worth more than its insurance, so a full disk does not end it."""
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        try:
            with write_errors(folder):
                super()._save_checkpoint(*args, **kwargs)
        except (OSError, RuntimeError) as error:  # torch.save raises the latter
            if self.is_fsdp_enabled:  # the other processes are waiting for this one's shards
                raise
            logger.warning("No checkpoint could be written to %s; the run goes on: %s", folder, error)
            shutil.rmtree(folder, ignore_errors=True)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """A checkpoint's weights, under the names that resuming looks for. Trainer would also pickle the Hub token."""
        if self.args.should_save:
            with swapped_generation_config(self.model, GenerationConfig()):
                self.model.save_pretrained(output_dir, state_dict=state_dict, save_original_format=False)

    @property
    def _narrows_backward(self) -> bool:
        """Checkpointing would run the forward pass in bfloat16 too, which some models do not survive."""
        is_plain = not (self.is_fsdp_enabled or self.args.torch_compile or self.model.is_activation_checkpointing)
        return is_plain and self.args.precision == "auto"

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
        speed_up = nullcontext() if sharded or args.torch_compile else quick_products(args.device)
        try:
            with lent(student, self._trained, home) as own, teaching(self.teacher, args.device), speed_up:
                self.model = self.model_wrapped = student
                results = Results(self.models, own, args.device)
                self._session = Session(student, self.teacher, results, self._data.judged, args, self._ranks, sharded)
                self._session.ledger.identity = identity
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

    def _identity(self) -> dict[str, Any]:
        settings = {name: getattr(self.args, name) for name in _RECORDED}
        settings["learning_rate"] = None if self._scales_rate else self.args.learning_rate
        made = [[model.ladder.report[key] for key in ("rungs", "distillations")] for model in self.models]
        return {name: getattr(value, "value", value) for name, value in settings.items()} | {
            "data": self._data.identity,
            "teacher": weights_digest(self.teacher, torch.float32),
            "family": hashlib.sha256(json.dumps(made).encode()).hexdigest(),
            "number of processes": self._ranks.count,
        }

    def _rungs_to_score(self, session: Session) -> list[float]:
        entries = [rung for model in self.models for rung in model.ladder.report["rungs"]]
        changed = session.results.changed_rungs()
        return [rung["sparsity"] for rung in entries if rung["sparsity"] in changed or not rung.get("held_out_kl")]

    def _finish(self, session: Session, worth: dict[float, dict[str, float]], seconds: float) -> None:
        ledger, results = session.ledger, session.results
        if self._shared and not results.has_shared_values:
            logger.warning(
                "Every state of the shared values left some rung worse, so the family keeps the values that it had. "
                "Try values='per_rung', more updates or a lower learning_rate, or accept it with keep_best=False."
            )
        entry = {
            "settings": {name: ledger.identity[name] for name in _RECORDED},
            "data": self._data.provenance,
            "updates": self.state.global_step,
            "seconds": round(seconds, 1),
            "held_out": self._data.is_held_out,
            "teacher_loss": ledger.teacher_loss,
        }
        built = [results.family(model.ladder.sparsities) for model in self.models]
        for model, (family, base) in zip(self.models, built, strict=True):
            rungs = [
                {"sparsity": rung, "before": ledger.before[str(rung)], "after": ledger.after[str(rung)]}
                for rung in family.sparsities
            ]
            report = without_scores(model.ladder.report, results.changed_rungs())
            is_dense = is_dense_origin(self.teacher, model)
            report = with_held_out_kl(report, worth, "dense" if is_dense else "teacher")
            report["distillations"] = [*report["distillations"], entry | {"rungs": rungs}]
            model.ladder.replace_family(family, report, base)


class _Stages(TrainerCallback):
    """Starts each stage, and has Trainer evaluate when the plan wants it judged."""

    def __init__(self, distiller: LadderDistiller) -> None:
        self._distiller = distiller

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if (stage := self._distiller._plan.stage(state.global_step)).start == state.global_step:
            self._distiller._active.enter(stage)
            optimizer.state.clear()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_evaluate |= self._distiller._plan.is_judged_after(state.global_step - 1)


def _spread_sample(ids: Tensor) -> Tensor:
    """From all over the rows, since the teacher writes one kind of text after another."""
    count = min(len(ids), max(1, _TRIAL_TOKENS // ids.shape[1]))
    return ids[torch.linspace(0, len(ids) - 1, count).long()]


def family_folders(models: Sequence[PreTrainedModel], folder: Path) -> list[Path]:
    return [folder] if len(models) == 1 else [folder / f"sparsity-{model.ladder.sparsity}" for model in models]
