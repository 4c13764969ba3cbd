"""`LadderCallback`: fine-tuning that keeps a rung's zeros."""

import logging
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from hf_ladder.attachment import attached, require_dense_runtime, require_unquantized
from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.names import DataSource
from hf_ladder.errors import LadderError
from hf_ladder.family.report import pruned_in_training
from hf_ladder.models.modes import without_autocast
from hf_ladder.models.sharding import assign, check_strategy, local, local_part, parameters_at_rest, whole
from hf_ladder.pruning.pruner import LadderPruner
from hf_ladder.rung_names import RungName, find_rung
from hf_ladder.sparsity import Pattern, parse_sparsity
from hf_ladder.utils.bits import pack, picked, unpack

logger = logging.getLogger(__name__)


class LadderCallback(TrainerCallback):
    """Keeps the zeros of the rung that the model stands on, in any Trainer.

    Args:
        schedule: `{step: rung}`: after that many updates, climb to that rung. Step 0 is the start.
        config: prune the model as it then is, at each step of `schedule`, in place of using its family.
            `schedule` may then be a list with a step for each of `config.sparsities`. By default, they are spread
            over the first half of the training.
        calibration_data: for that pruning; by default `config.calibration`.
    """

    def __init__(
        self,
        schedule: Mapping[int, RungName] | Sequence[int] | None = None,
        config: LadderPruningConfig | None = None,
        calibration_data: DataSource | None = None,
    ) -> None:
        if config is not None and config.sizes:
            raise LadderError("Training would take a quantized rung off its grid. Give sparsities, and quantize last.")
        if schedule is not None and not isinstance(schedule, Mapping):
            if config is None or not isinstance(schedule, Sequence) or len(set(schedule)) != len(config.sparsities):
                raise LadderError("schedule must be {step: sparsity}, or a step for each of config.sparsities.")
            schedule = dict(zip(schedule, config.rungs, strict=True))
        if not all(isinstance(step, int) and step >= 0 for step in schedule or ()):
            raise LadderError(f"The steps of a schedule are counts of updates, but these are {list(schedule or ())}.")
        self._given = {step: parse_sparsity(sparsity) for step, sparsity in sorted((schedule or {}).items())}
        if any(earlier >= later for earlier, later in pairwise(self._given.values())):
            raise LadderError(f"A schedule can only climb to higher sparsities, but this one is {self._given}.")
        if config is not None and config.group:
            for sparsity in self._given.values():
                find_rung(
                    sparsity, {each: each for each in config.rungs}
                )  # any other is not the sparsity of one of its patterns
        self._config, self._calibration_data = config, calibration_data
        self._schedule: dict[int, float] = {}
        #: Packed, and only this process's part of a sharded parameter.
        self._masks: dict[str, Tensor] = {}
        self._hooks = ExitStack()
        self._is_training: Callable[[], bool] = lambda: False

    def on_train_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: PreTrainedModel = None,
        **kwargs: object,
    ) -> None:
        check_strategy(AcceleratorState())
        require_dense_runtime(model)
        require_unquantized(model, "fine-tuned")
        self._schedule = self._checked_schedule(args, state, model)
        self._masks = {}
        self._is_training = partial(_is_inside_train, threading.get_ident(), state)
        passed = [sparsity for step, sparsity in self._schedule.items() if step <= state.global_step]
        if self._config is not None and passed:
            # On resuming, the checkpoint's zeros already make up this sparsity, so nothing more is removed.
            self._prune(model, passed[-1], kwargs.get("processing_class"))
        elif passed and state.global_step == 0:
            self._climb(model, passed[-1])
        elif passed or self._config is None or hasattr(model, "ladder"):
            self._stand_on(model, passed[-1] if passed else model.ladder.sparsity, state.global_step)

    def on_optimizer_step(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: PreTrainedModel = None,
        **kwargs: object,
    ) -> None:
        # Masking the gradients is not enough: momentum outlives a climb, and some optimisers mix weights.
        self._zero_masked(model)

    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: PreTrainedModel = None,
        **kwargs: object,
    ) -> None:
        if (sparsity := self._schedule.get(state.global_step)) is not None:
            if self._config is None:
                self._climb(model, sparsity)
            else:
                self._prune(model, sparsity, kwargs.get("processing_class"))
        self.on_epoch_end(args, state, control, model)

    def on_epoch_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        model: PreTrainedModel = None,
        **kwargs: object,
    ) -> None:
        if control.should_save and self._config is not None:
            self._lift_survivors(model)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._hooks.close()

    def _checked_schedule(
        self, args: TrainingArguments, state: TrainerState, model: PreTrainedModel
    ) -> dict[int, float]:
        schedule = self._given
        if self._config is None:
            if not hasattr(model, "ladder"):
                raise LadderError("The model has no family: use apply_ladder or load_ladder, or give a config=.")
            family = attached(model).family
            schedule = {step: family.rungs[find_rung(wanted, family.rungs)] for step, wanted in schedule.items()}
            if (
                state.global_step == 0
                and 0 not in schedule
                and min(schedule.values(), default=1) < model.ladder.sparsity
            ):
                raise LadderError(
                    f"The model stands on rung {model.ladder.rung}, above the schedule's first. Say where to "
                    "start with an entry for step 0."
                )
        else:
            if hasattr(model, "peft_config") or getattr(AcceleratorState(), "fsdp_plugin", None) is not None:
                raise LadderError(
                    "A model cannot be pruned under FSDP or an adapter. Prune first, then climb the rungs."
                )
            if not schedule:
                rungs = self._config.rungs
                schedule = {state.max_steps * number // (2 * len(rungs)): s for number, s in enumerate(rungs, 1)}
        if max(schedule, default=0) > state.max_steps:
            raise LadderError(f"The schedule climbs at step {max(schedule)}, but training ends at {state.max_steps}.")
        if args.load_best_model_at_end and any(schedule):
            raise LadderError("load_best_model_at_end would bring back a denser rung: turn it off while climbing.")
        return schedule

    def _climb(self, model: PreTrainedModel, sparsity: float) -> None:
        """The new rung's values, plus what training has changed so far."""
        family, current, rung = attached(model).family, model.ladder.rung, attached(model).find(sparsity)
        if rung != current:
            parameters = parameters_at_rest(model)
            for name in family.names:
                weight = whole(parameters[name])
                old = family.tensor(current, name, weight.device).to(weight.dtype)
                new = family.tensor(rung, name, weight.device)
                assign(parameters[name], weight.float().sub(old).add_(new))
        self._stand_on(model, sparsity)

    def _prune(self, model: PreTrainedModel, sparsity: float, tokenizer: PreTrainedTokenizerBase | None) -> None:
        assert self._config is not None
        self._lift_survivors(model)
        self._hooks.close()
        earlier = attached(model) if hasattr(model, "ladder") else None
        if earlier is not None and earlier.changed_tensor():
            del model.ladder  # its rungs belong to other weights now
        if not hasattr(model, "ladder") or model.ladder.sparsity != sparsity:
            group = self._config.group
            rung = str(Pattern.at(sparsity, group)) if group else sparsity
            pruner = LadderPruner(replace(self._config, sparsities=(rung,)), progress_bar=False)
            with without_autocast(model):
                pruner.prune(
                    model, self._calibration_data, getattr(tokenizer, "tokenizer", tokenizer), dense_model=False
                )
        attachment = attached(model)
        base = earlier or attachment
        attachment.record(pruned_in_training(attachment.current_report(), base.recorded_report["model"]))
        attachment.original = base.original
        self._stand_on(model, sparsity)

    def _stand_on(self, model: PreTrainedModel, sparsity: float, resumed_at: int = 0) -> None:
        attachment, parameters = attached(model), parameters_at_rest(model)
        rung = attachment.find(sparsity)
        self._hooks.close()
        for name in attachment.family.shapes:
            if name not in parameters:
                raise LadderError(f"The model in training has no parameter {name}, so its zeros cannot be kept.")
            parameter = parameters[name]
            mask = attachment.family.mask(rung, name, local(parameter).device)
            if resumed_at and picked(whole(parameter), ~mask).any():
                raise LadderError(
                    f"The checkpoint does not have the zeros of rung {rung}: load the rung that it was trained on."
                )
            self._masks[name] = pack(local_part(mask, parameter).contiguous())
            if parameter.requires_grad and type(parameter) is nn.Parameter:
                # So that masked weights count for nothing in clipping or in the optimiser's state.
                self._hooks.enter_context(parameter.register_hook(partial(self._masked, name)))
        attachment.rung = rung
        self._zero_masked(model, frozen_too=True)

    def _masked(self, name: str, tensor: Tensor) -> Tensor:
        if not self._is_training():  # Trainer tells no callback of Ctrl-C or an error, so the hooks find out here
            self._hooks.close()
            return tensor
        return tensor.masked_fill(~unpack(self._masks[name], tensor.shape), 0)

    def _zero_masked(self, model: PreTrainedModel, frozen_too: bool = False) -> None:
        parameters = parameters_at_rest(model)
        for name, bits in self._masks.items():
            if frozen_too or parameters[name].requires_grad:
                weight = local(parameters[name])
                weight.masked_fill_(~unpack(bits, weight.shape), 0)

    def _lift_survivors(self, model: PreTrainedModel) -> None:
        """The zeros are all that a checkpoint tells of the mask, so no survivor may happen to be zero."""
        parameters = parameters_at_rest(model)
        for name, bits in self._masks.items():
            weight = local(parameters[name])
            weight.masked_fill_(unpack(bits, weight.shape) & (weight == 0), torch.finfo(weight.dtype).tiny)


def _is_inside_train(thread: int, state: TrainerState) -> bool:
    """Whether the thread is still in the `train` call that has this `state`. A GPU's backward pass has its own."""
    frame = sys._current_frames().get(thread)
    while frame is not None:
        if frame.f_code.co_name == "train" and getattr(frame.f_locals.get("self"), "state", None) is state:
            return True
        frame = frame.f_back
    return False
