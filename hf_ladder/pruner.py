"""`apply_ladder`, and the object behind it."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import PreTrainedModel
from transformers.utils.logging import is_progress_bar_enabled

from . import __version__
from .access.borrowing import restored_on_failure, working_mode
from .access.calibration import calibration_rows, find_tokenizer
from .access.checks import check_dense_model, check_model, check_unshared
from .access.targets import Target, find_targets
from .allocation import SearchState, make_allocation
from .allocation.setup import prepare_search
from .checkpoint import Checkpoint, fingerprint
from .config import LadderPruningConfig
from .continuation import Start, find_start
from .errors import LadderError
from .family.builder import FamilyBuilder
from .ladder import Ladder
from .progress import Progress, ProgressBar, share_done
from .report import model_entry, run_entry, rung_entry
from .sparsity import masked_count
from .store import Store

logger = logging.getLogger(__name__)


class LadderPruner:
    """Prunes models as `config` says.

    Args:
        callbacks: each is called with a `Progress` after every step and every rung.
        progress_bar: by default, shown whenever transformers shows its own bars.
        offload: where statistics, candidates and finished rungs are kept: "cpu" or a folder. By default,
            finished rungs are on the CPU and the rest is beside the model.
        checkpoint_dir: a folder for checkpoints. A run that finds its own there goes on from it.
    """

    def __init__(
        self,
        config: LadderPruningConfig | None = None,
        *,
        callbacks: Sequence[Callable[[Progress], None]] = (),
        progress_bar: bool | None = None,
        offload: str | os.PathLike[str] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if config is not None and not isinstance(config, LadderPruningConfig):
            raise LadderError(f"config must be a LadderPruningConfig, got {type(config).__name__}.")
        self.config = config or LadderPruningConfig()
        self.callbacks = list(callbacks)
        self.progress_bar = is_progress_bar_enabled() if progress_bar is None else progress_bar
        self.offload = offload
        self.checkpoint_dir = checkpoint_dir

    def prune(
        self,
        model: PreTrainedModel,
        calibration_data: Any = None,
        tokenizer: Any = None,
        dense_model: PreTrainedModel | None = None,
    ) -> PreTrainedModel:
        """Prune `model` in place, as `apply_ladder` describes."""
        began = time.monotonic()
        check_model(model)
        config, targets = self._settings_and_targets(model)
        start = find_start(model, targets, config.sparsities)
        if dense_model is not None:
            check_dense_model(dense_model, model)
        if tokenizer is None:
            tokenizer = model.ladder.tokenizer if hasattr(model, "ladder") else find_tokenizer(model.name_or_path)
        elif not hasattr(tokenizer, "save_pretrained"):
            raise LadderError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}.")
        checkpoint = self._open_checkpoint(config, model, dense_model)

        host = torch.device("cpu")
        home = host if self.offload in (None, "cpu") else Path(self.offload).expanduser()
        host_store = partial(Store, home, host)
        work_store = partial(Store, model.device if self.offload is None else home, model.device)
        builder = FamilyBuilder({target.name: tuple(target.parameter.shape) for target in targets}, host_store)
        start.carry_rungs(builder, targets)
        earlier = start.earlier_report()
        bar = ProgressBar(config.criterion if isinstance(config.criterion, str) else "criterion", self.progress_bar)

        with restored_on_failure(targets, host_store()):
            with closing(bar), ExitStack() as borrowed:
                for each in (model, dense_model) if dense_model else (model,):
                    borrowed.enter_context(working_mode(each))
                calibration = calibration_rows(dense_model or model, config, calibration_data, tokenizer)
                if checkpoint:
                    checkpoint.require(calibration_set=calibration.provenance["sha256"])
                state = prepare_search(model, dense_model, targets, calibration.rows, config, work_store)
                for target in targets:
                    state.set_mask(target, target.orient(start.mask(target)))
                first = {"masked": state.masked, "calibration_loss": state.initial_loss}
                self._climb(state, start, builder, bar, checkpoint)
                rungs = [rung | {"run": len(earlier["runs"])} for rung in state.ledger.rungs]
                run = run_entry(config, state, calibration, first, dense_model is not None, time.monotonic() - began)
                del state

            family = builder.build(model.device)
            for target in targets:
                target.parameter.data.copy_(family.tensor(family.sparsities[-1], target.name, model.device))
            report = {
                "model": model_entry(model, targets, earlier.get("model")),
                "rungs": earlier["rungs"] + rungs,
                "runs": [*earlier["runs"], run],
            }
            ladder = Ladder(model, family, family.sparsities[-1], report, tokenizer)
            logger.info("Pruned in %.0f s.\n%s", time.monotonic() - began, ladder)
            model.ladder = ladder
        return model

    def _settings_and_targets(self, model: PreTrainedModel) -> tuple[LadderPruningConfig, list[Target]]:
        config = replace(self.config)  # validates again, in case a field was set after construction
        if hasattr(model, "ladder") and config.target_modules is None and config.exclude_modules is None:
            settings = model.ladder.report["runs"][-1]["settings"]
            config = replace(config, **{key: settings[key] for key in ("target_modules", "exclude_modules")})
        targets = find_targets(model, config.target_modules, config.exclude_modules)
        check_unshared(model, targets)
        return config, targets

    def _open_checkpoint(
        self, config: LadderPruningConfig, model: PreTrainedModel, dense_model: PreTrainedModel | None
    ) -> Checkpoint | None:
        if self.checkpoint_dir is None:
            return None
        checkpoint = Checkpoint(Path(self.checkpoint_dir).expanduser())
        # The rows stand for their source, which may have moved. A run that ran out of memory needs smaller batches.
        settings = {key: value for key, value in config.to_dict().items() if key not in ("calibration", "batch_size")}
        checkpoint.require(**settings, hf_ladder_version=__version__, device=model.device.type)
        checkpoint.require(model=fingerprint(model), dense_model=dense_model and fingerprint(dense_model))
        return checkpoint

    def _climb(
        self, state: SearchState, start: Start, builder: FamilyBuilder, bar: ProgressBar, checkpoint: Checkpoint | None
    ) -> None:
        first, last = state.masked, masked_count(start.sparsities[-1], state.total)
        if checkpoint:
            checkpoint.restore(state, builder)
        allocation, rungs = make_allocation(state), state.ledger.rungs
        loss = rungs[-1]["calibration_loss"] if rungs else state.initial_loss

        def notify(event: Literal["step", "rung"], criterion: float | None = None) -> None:
            done = share_done(state.masked, first, last, state.total, state.config.uses_fast_search)
            progress = Progress(event, state.masked / state.total, done, loss, criterion)
            bar.show(progress)
            for callback in self.callbacks:
                callback(progress)

        notify("step")
        for sparsity in start.sparsities[len(rungs) :]:
            if (budget := masked_count(sparsity, state.total)) > state.masked:
                for criterion in allocation.advance(budget):
                    # After the last step, the rung's own checkpoint is near, and its repair is still to come.
                    if checkpoint and checkpoint.is_due and allocation.resumes_between_steps and state.masked < budget:
                        checkpoint.save(state, builder)
                    notify("step", criterion)
                loss = state.calibration_loss(allocation.cursor())
            for target in state.targets:
                weight = target.parameter.data.to(target.dtype)
                builder.add(sparsity, target.name, weight, target.orient(state.mask(target)))
            rungs.append(rung_entry(state, sparsity, loss))
            if checkpoint:
                checkpoint.save(state, builder)
            notify("rung")


def apply_ladder(
    model: PreTrainedModel,
    config: LadderPruningConfig | None = None,
    calibration_data: Any = None,
    tokenizer: Any = None,
    *,
    dense_model: PreTrainedModel | None = None,
) -> PreTrainedModel:
    """Prune `model` in place to a nested family, and return it, standing on the sparsest rung.

    `model.ladder` holds the family. If this raises, the model is as it was. A model that is pruned already
    keeps its zeros, and its rungs if it has any.

    Args:
        calibration_data: a 2-D tensor of token ids, a list of strings, a `datasets` data set, a file or a
            Hub data set id. By default, `config.calibration`.
        tokenizer: by default, the one saved under the model's name.
        dense_model: when `model` is pruned already, the model that it should stay close to. By default,
            `model` as it was passed.
    """
    return LadderPruner(config).prune(model, calibration_data, tokenizer, dense_model)
