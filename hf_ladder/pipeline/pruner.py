"""`apply_ladder` and `quantize_ladder`, and the object behind them."""

import gc
import inspect
import logging
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.logging import is_progress_bar_enabled

from hf_ladder.attachment import attached, require_dense_runtime
from hf_ladder.calibration.runner import Runner
from hf_ladder.calibration.taps import Taps
from hf_ladder.calibration.text import read_given
from hf_ladder.calibration.tracing import usable_targets
from hf_ladder.config import DEFAULT_BITS, LadderPruningConfig, checked_bits
from hf_ladder.data.names import DataSource
from hf_ladder.data.sequences import check_sequences_file
from hf_ladder.errors import LadderError
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.objective import Objective
from hf_ladder.models.checks import check_dense_model, check_model, check_weights
from hf_ladder.models.identity import identity_of
from hf_ladder.models.placement import head_device, with_offloaded_weights
from hf_ladder.models.tokenizers import tokenizer_of
from hf_ladder.pipeline.checkpoint import open_checkpoint
from hf_ladder.pipeline.continuation import (
    dense_model_to_go_on_with,
    dense_model_to_quantize_with,
    require_own_dense_model,
)
from hf_ladder.pipeline.cost.duration import planned_steps
from hf_ladder.pipeline.cost.estimate import Estimate
from hf_ladder.pipeline.plan import Plan, Setup, plan_pruning, plan_quantizing
from hf_ladder.pipeline.reporter import Progress, Reporter
from hf_ladder.pipeline.run import make_family
from hf_ladder.pipeline.sources import FamilyRungs, PrunedRungs, Source
from hf_ladder.utils.atomic import check_writable
from hf_ladder.utils.distributed import ALONE, Ranks, launched_count
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.tensor_store import Workspace

logger = logging.getLogger(__name__)

#: What takes a batch forward, through a loss or back. Nothing else needs less memory for a smaller batch.
_STEPS_OF_A_PASS: tuple[Callable[..., object], ...] = (
    *(Runner.hidden, Runner.block_output, Taps.backward),
    *(Objective.mean, Objective.gradients, Objective.kl_gradient, HeldOut.measure),
)


class LadderPruner:
    """Prunes models, and quantizes families, as `config` says.

    Args:
        callbacks: each is called with a `Progress` after every step and every rung.
        progress_bar: by default, shown whenever transformers shows its own bars.
        offload: where statistics, candidates and finished rungs are kept: "cpu" or a folder. By default,
            finished rungs are on the CPU and the rest is beside the model.
        checkpoint_dir: a folder for checkpoints. A run that finds its own there goes on from it.
        check_memory: refuse a run that is not expected to fit.
        distributed: under a launcher, share the work. All the processes must then make the same call.
        rows_file: a JSON Lines file to write the sequences that the run uses to, with their text.
    """

    def __init__(
        self,
        config: LadderPruningConfig | None = None,
        *,
        callbacks: Sequence[Callable[[Progress], None]] = (),
        progress_bar: bool | None = None,
        offload: str | os.PathLike[str] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        check_memory: bool = True,
        distributed: bool = True,
        rows_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if config is not None and not isinstance(config, LadderPruningConfig):
            raise LadderError(f"config must be a LadderPruningConfig, got {type(config).__name__}.")
        self.config = config or LadderPruningConfig()
        self.callbacks = list(callbacks)
        self.progress_bar = is_progress_bar_enabled() if progress_bar is None else progress_bar
        self.offload = offload
        self.checkpoint_dir = checkpoint_dir
        self.check_memory = check_memory
        self.distributed = distributed
        self.rows_file = None if rows_file is None else Path(rows_file).expanduser()

    def prune(
        self,
        model: PreTrainedModel,
        calibration_data: DataSource | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dense_model: PreTrainedModel | Literal[False] | None = None,
    ) -> PreTrainedModel:
        """Prune `model` in place, as `apply_ladder` describes."""
        check_model(model)
        dense = dense_model_to_go_on_with(model) if dense_model is None else dense_model or None
        with self._setup(model, dense, calibration_data) as setup:
            self._run(plan_pruning(model, self.config, setup), PrunedRungs, tokenizer)
        return model

    def quantize(
        self,
        model: PreTrainedModel,
        bits: float = DEFAULT_BITS,
        calibration_data: DataSource | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dense_model: PreTrainedModel | Literal[False] | None = None,
    ) -> PreTrainedModel:
        """Quantize `model`'s family in place, as `quantize_ladder` describes."""
        bits = checked_bits(bits)
        check_model(model)
        if not hasattr(model, "ladder"):
            raise LadderError("The model has no family to quantize: prune it with apply_ladder, or use load_ladder.")
        attached(model).require_dense()
        attached(model).require_unchanged()
        dense = dense_model_to_quantize_with(model) if dense_model is None else dense_model or None
        with self._setup(model, dense, calibration_data) as setup:
            self._run(plan_quantizing(model, self.config, setup, model.ladder.report, bits), FamilyRungs, tokenizer)
        return model

    @contextmanager
    def _setup(self, model: PreTrainedModel, dense: PreTrainedModel | None, data: DataSource | None) -> Iterator[Setup]:
        """Check the two models, and keep any offloaded weights of theirs within reach."""
        if dense is not None:
            check_model(dense)
        with with_offloaded_weights(model), with_offloaded_weights(dense or model):
            require_dense_runtime(model)
            check_weights(model)
            if dense is not None:
                require_dense_runtime(dense)
                check_dense_model(dense, model)
                require_own_dense_model(dense, model)
            ranks = Ranks(count=launched_count()) if self.distributed else ALONE  # not connected until the plan fits
            yield Setup(data, dense, Workspace(self.offload), ranks=ranks)

    def _run(self, plan: Plan, source_class: type[Source], tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Finish the checks, the quickest first, and then make the family."""
        began, model = time.monotonic(), plan.model
        plan.workspace.remove_leftovers()
        if self.check_memory:
            Estimate(plan).require_fit()
        plan = plan.with_targets(usable_targets(model, plan.config))
        devices = {target.name: target.device for target in plan.targets}
        dense = plan.dense_model and (plan.dense_model, usable_targets(plan.dense_model, plan.config))
        plan = replace(plan, dense=dense, workspace=Workspace(self.offload, devices), ranks=_connect(plan))
        source = source_class(plan)
        tokenizer = _checked_tokenizer(model, tokenizer)
        given = read_given(plan.dense_model or model, plan.config, plan.data, tokenizer)
        plan.ranks.require_same(given.digest if given else None, "their data")
        if text_file := self.rows_file if plan.ranks.is_first else None:
            check_writable(text_file.parent)
            check_sequences_file(text_file, plan.config.calibration if plan.data is None else plan.data)
        plan = replace(plan, tokenizer=tokenizer, given=given, text_file=text_file)

        folder = None if self.checkpoint_dir is None else Path(self.checkpoint_dir).expanduser()
        shows_bar = self.progress_bar and plan.ranks.is_first
        with open_checkpoint(folder, plan, source.family) as checkpoint:
            while True:
                meter = Meter(planned_steps(plan, source.start, source.rungs))
                reporter = Reporter(meter, shows_bar, self.callbacks, plan.config.criterion)
                try:
                    with closing(reporter):
                        make_family(plan, source, checkpoint, reporter)
                    break
                except torch.OutOfMemoryError as error:
                    # With several processes, the others would be left waiting in the middle of a sum.
                    if plan.batch_size == 1 or plan.ranks.count > 1 or not _is_from_a_pass(error):
                        raise
                gc.collect()  # only now has the error let go of the run's tensors
                plan = plan.with_batch_size(plan.batch_size // 2)
                logger.warning("The GPU ran out of memory, so the run tries again with batch_size=%d.", plan.batch_size)
        logger.info("Done in %.0f s.\n%s", time.monotonic() - began, model.ladder)


def _connect(plan: Plan) -> Ranks:
    """Join the other processes, if there are any, and check that they have the same work to do."""
    if plan.ranks.count == 1:
        return ALONE
    ranks = Ranks.launched(on_cpu=head_device(plan.model).type == "cpu")
    if {target.device for target in plan.targets} != {ranks.device}:
        raise LadderError(f"With several processes, each needs the whole model on its own {ranks.device}.")
    ranks.require_same((plan.config.to_dict(), plan.budgets), "their settings")
    ranks.require_same(identity_of(plan.model), "their weights")
    return ranks


def _checked_tokenizer(model: PreTrainedModel, given: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase | None:
    if given is None:
        return tokenizer_of(model)
    if not hasattr(given, "save_pretrained"):
        raise LadderError(f"tokenizer must be a transformers tokenizer, got {type(given).__name__}.")
    return given


def _is_from_a_pass(error: BaseException) -> bool:
    called = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    return any(inspect.unwrap(step).__code__ in called for step in _STEPS_OF_A_PASS)


def apply_ladder(
    model: PreTrainedModel,
    config: LadderPruningConfig | None = None,
    calibration_data: DataSource | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    dense_model: PreTrainedModel | Literal[False] | None = None,
) -> PreTrainedModel:
    """Prune `model` in place to a nested family, and return it, standing on the sparsest rung.

    `model.ladder` holds the family. If this raises, the model is as it was. A model that is pruned already
    keeps its zeros, and its rungs if it has any.

    Args:
        calibration_data: a 2-D tensor of token ids, a list of strings, a `datasets` data set, a file or a
            Hub data set id. By default, `config.calibration`.
        tokenizer: by default, the one saved under the model's name.
        dense_model: when `model` is pruned already, the model that it should stay close to. By default, a
            family's base model if that can be found. Otherwise, or with False, `model` as it was passed.
    """
    return LadderPruner(config).prune(model, calibration_data, tokenizer, dense_model)


def quantize_ladder(
    model: PreTrainedModel,
    bits: float = DEFAULT_BITS,
    calibration_data: DataSource | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    config: LadderPruningConfig | None = None,
    dense_model: PreTrainedModel | Literal[False] | None = None,
) -> PreTrainedModel:
    """Round the survivors of every rung of `model`'s family, and its embeddings and head, in place.

    The masks do not change. The unrounded values are gone afterwards, so save the family first if you may want to
    distil it or prune it further. If this raises, the model is as it was.

    Args:
        bits: the mean width of a survivor, from 2 to 8. It may be fractional, since matrices differ.
        config: for its settings of the text, the seed and the precision. `repair_passes=0` skips the repair.
        calibration_data, tokenizer, dense_model: as in `apply_ladder`.
    """
    return LadderPruner(config).quantize(model, bits, calibration_data, tokenizer, dense_model)
