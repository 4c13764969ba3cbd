"""`apply_ladder` and `quantize_ladder`, and the object behind them."""

import gc
import inspect
import logging
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.logging import is_progress_bar_enabled

from hf_ladder.config import DEFAULT_BITS, LadderPruningConfig, checked_bits
from hf_ladder.data.names import DataSource
from hf_ladder.data.rows import check_rows_file
from hf_ladder.data.sealed import key_of
from hf_ladder.errors import LadderError
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.objective import Objective
from hf_ladder.models.checks import check_model
from hf_ladder.models.placement import with_offloaded_weights
from hf_ladder.pruning.checkpoint import Checkpoint, reserved
from hf_ladder.pruning.continuation import dense_model_to_go_on_with, dense_model_to_quantize_with
from hf_ladder.pruning.cost.estimate import Estimate, estimate_plan, meter_for
from hf_ladder.pruning.inputs import RunInputs, check_models, check_quantizable, gather_inputs
from hf_ladder.pruning.passes.runner import Runner
from hf_ladder.pruning.passes.taps import Taps
from hf_ladder.pruning.plan import Plan, pruning_plan, quantizing_plan
from hf_ladder.pruning.reporter import Progress, Reporter
from hf_ladder.pruning.run import Run
from hf_ladder.utils.atomic import check_writable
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
        rows_file: a JSON Lines file to write the rows that the run uses to, with their text.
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
        return self._run(model, partial(pruning_plan, model, self.config), calibration_data, tokenizer, dense)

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
        check_quantizable(model)
        dense = dense_model_to_quantize_with(model) if dense_model is None else dense_model or None
        make_plan = partial(quantizing_plan, model, self.config, model.ladder.report, bits)
        return self._run(model, make_plan, calibration_data, tokenizer, dense)

    @contextmanager
    def _open_checkpoint(self, inputs: RunInputs) -> Iterator[Checkpoint | None]:
        if self.checkpoint_dir is None:
            yield None
            return
        folder = Path(self.checkpoint_dir).expanduser()
        with reserved(folder, inputs.ranks):
            yield Checkpoint(folder, inputs.ranks, inputs.identity(), key_of(inputs.given))

    def _run(
        self,
        model: PreTrainedModel,
        make_plan: Callable[[], Plan],
        data: DataSource | None,
        tokenizer: PreTrainedTokenizerBase | None,
        dense: PreTrainedModel | None,
    ) -> PreTrainedModel:
        if dense is not None:
            check_model(dense)
        began = time.monotonic()
        with with_offloaded_weights(model), with_offloaded_weights(dense or model):
            check_models(model, dense)
            plan = make_plan()
            estimate = estimate_plan(model, plan, data, self.offload, None, dense, self.distributed)
            Workspace(self.offload).remove_leftovers()
            if self.check_memory:
                estimate.require_fit()
            inputs = gather_inputs(model, dense, plan, data, tokenizer, self.distributed)
            if self.rows_file is not None and inputs.ranks.is_first:
                check_writable(self.rows_file.parent)
                check_rows_file(self.rows_file, plan.config.calibration if data is None else data)
            with self._open_checkpoint(inputs) as checkpoint:
                rows = estimate.batch_size
                # With several processes, the others would be left waiting in the middle of a sum.
                while not self._attempt(inputs, estimate, checkpoint, began, rows > 1 and inputs.ranks.count == 1):
                    rows //= 2
                    logger.warning("The GPU ran out of memory, so the run tries again with batch_size=%d.", rows)
                    config = replace(inputs.plan.config, batch_size=rows)
                    inputs = replace(inputs, plan=replace(inputs.plan, config=config))
        logger.info("Done in %.0f s.\n%s", time.monotonic() - began, model.ladder)
        return model

    def _attempt(
        self, inputs: RunInputs, estimate: Estimate, checkpoint: Checkpoint | None, began: float, may_retry: bool
    ) -> bool:
        """False if a GPU ran out of memory in a pass and it `may_retry`. The model is then as it was."""
        config = inputs.plan.config
        sparsities = list(inputs.plan.rungs.values()) if inputs.plan.budgets else inputs.start.sparsities
        meter = meter_for(estimate, min(inputs.start.sparsity, sparsities[0]), sparsities)
        workspace = Workspace(self.offload, {target.name: target.device for target in inputs.targets})
        criterion = config.criterion if isinstance(config.criterion, str) else "criterion"
        new_reporter = partial(Reporter, meter, self.callbacks, self.progress_bar and inputs.ranks.is_first, criterion)
        try:
            Run(inputs, workspace, meter, new_reporter, checkpoint, self.rows_file, began).finish()
            return True
        except torch.OutOfMemoryError as error:
            if not (may_retry and _is_from_a_pass(error)):
                raise
        gc.collect()  # only now has the error let go of the run's tensors
        return False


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
        config: for its settings of the rows, the seed and the precision. `repair_passes=0` skips the repair.
        calibration_data, tokenizer, dense_model: as in `apply_ladder`.
    """
    return LadderPruner(config).quantize(model, bits, calibration_data, tokenizer, dense_model)
