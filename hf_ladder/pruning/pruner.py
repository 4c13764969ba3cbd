"""`apply_ladder`, and the object behind it."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.logging import is_progress_bar_enabled

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.names import DataSource
from hf_ladder.data.rows import check_rows_file, save_rows
from hf_ladder.errors import LadderError
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import Report, StartEntry
from hf_ladder.family.report import with_run
from hf_ladder.ladder import Ladder
from hf_ladder.models.base_checkpoint import read_original
from hf_ladder.models.checks import check_model
from hf_ladder.models.placement import head_device, with_offloaded_weights
from hf_ladder.pruning.checkpoint import Checkpoint, reserved
from hf_ladder.pruning.climb import climb
from hf_ladder.pruning.continuation import dense_model_to_go_on_with
from hf_ladder.pruning.cost.estimate import estimate_pruning, meter_for
from hf_ladder.pruning.inputs import RunInputs, check_models, gather_inputs, with_family_targets
from hf_ladder.pruning.passes.working_mode import is_worked_on_a_copy, restored_on_failure, working_mode
from hf_ladder.pruning.prepare import prepare_search
from hf_ladder.pruning.record import first_report, run_entry, rung_entry
from hf_ladder.pruning.reporter import Progress, Reporter
from hf_ladder.pruning.run_rows import RunRows, complete_rows
from hf_ladder.runtime.attachment import Attachment, attached
from hf_ladder.utils.atomic import check_writable
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.tensor_store import Workspace

logger = logging.getLogger(__name__)


class LadderPruner:
    """Prunes models as `config` says.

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
        if dense is not None:
            check_model(dense)
        began = time.monotonic()
        with with_offloaded_weights(model), with_offloaded_weights(dense or model):
            check_models(model, dense)
            config = with_family_targets(self.config, model)
            estimate = estimate_pruning(model, config, calibration_data, offload=self.offload, dense_model=dense)
            if self.check_memory:
                estimate.require_fit()
            inputs = gather_inputs(model, dense, config, calibration_data, tokenizer, self.distributed)
            if self.rows_file is not None and inputs.ranks.is_first:
                check_writable(self.rows_file.parent)
                check_rows_file(self.rows_file, config.calibration if calibration_data is None else calibration_data)
            meter = meter_for(estimate, min(inputs.start.sparsity, inputs.start.sparsities[0]), inputs.start.sparsities)
            with self._open_checkpoint(inputs) as checkpoint:
                self._run(inputs, meter, checkpoint, began)
        logger.info("Pruned in %.0f s.\n%s", time.monotonic() - began, model.ladder)
        return model

    @contextmanager
    def _open_checkpoint(self, inputs: RunInputs) -> Iterator[Checkpoint | None]:
        if self.checkpoint_dir is None:
            yield None
            return
        folder = Path(self.checkpoint_dir).expanduser()
        with reserved(folder, inputs.ranks):
            yield Checkpoint(folder, inputs.ranks, inputs.identity())

    def _run(self, inputs: RunInputs, meter: Meter, checkpoint: Checkpoint | None, began: float) -> None:
        """Make the rungs, and attach their family to the model. After an error, the model is as it was."""
        model, targets = inputs.model, inputs.targets
        workspace = Workspace(self.offload, {target.name: target.device for target in targets})
        shapes = {target.name: tuple(target.parameter.shape) for target in targets}
        builder = FamilyBuilder(shapes, workspace.host_store)
        inputs.start.carry_rungs(builder, targets)
        report = first_report(inputs)
        original = attached(model).original if hasattr(model, "ladder") else read_original(model)
        source_repo = attached(model).source_repo if hasattr(model, "ladder") else None

        # The search changes some targets in place. The others keep their values until the last rung is written.
        on_a_copy = [target for target in targets if is_worked_on_a_copy(target)]
        in_place = [target for target in targets if target not in on_a_copy]
        with restored_on_failure(in_place, workspace.host_store()):
            report = self._search(inputs, report, workspace, builder, meter, checkpoint, began)
            family = builder.build(head_device(model))
            sparsest = family.sparsities[-1]
            with restored_on_failure(on_a_copy, workspace.host_store()):
                for target in targets:
                    target.parameter.data.copy_(family.tensor(sparsest, target.name, target.device))
                model.ladder = Ladder(
                    Attachment(model, family, sparsest, report, inputs.tokenizer, original, source_repo)
                )
        # PEFT records this name as an adapter's base, and would load the adapter onto the dense model.
        model.name_or_path = ""

    def _search(
        self,
        inputs: RunInputs,
        report: Report,
        workspace: Workspace,
        builder: FamilyBuilder,
        meter: Meter,
        checkpoint: Checkpoint | None,
        began: float,
    ) -> Report:
        """Put the new rungs into `builder`, and return the report with this run added."""
        model, targets, config, ranks = inputs.model, inputs.targets, inputs.config, inputs.ranks
        criterion_name = config.criterion if isinstance(config.criterion, str) else "criterion"
        kl_from = "dense" if inputs.dense or inputs.start.is_dense else "input"
        describe_rung = partial(rung_entry, dense_bytes=report["model"]["bytes"], kl_from=kl_from)
        with ExitStack() as stack:
            reporter = Reporter(meter, self.callbacks, self.progress_bar and ranks.is_first, criterion_name)
            stack.callback(reporter.close)
            stack.enter_context(working_mode(model, targets))
            if inputs.dense:
                stack.enter_context(working_mode(*inputs.dense))

            rows = self._rows(inputs, meter, checkpoint)
            state = prepare_search(model, inputs.dense, targets, rows, config, workspace, ranks, meter)
            for target in targets:
                state.set_mask(target, target.orient(inputs.start.mask(target)))
            start = StartEntry(masked=state.masked, calibration_loss=state.initial_loss)
            climb(state, inputs.start.sparsities, builder, checkpoint, reporter, describe_rung)

            seconds = ranks.gather(time.monotonic() - began)[0]
            run = run_entry(config, state, rows.entry, start, inputs.dense is not None, seconds)
            return with_run(report, run, state.log.rungs)

    def _rows(self, inputs: RunInputs, meter: Meter, checkpoint: Checkpoint | None) -> RunRows:
        def write() -> RunRows:
            writer = inputs.dense_model or inputs.model
            return complete_rows(writer, inputs.config, inputs.given, inputs.tokenizer, inputs.ranks, meter)

        rows = checkpoint.rows(write) if checkpoint else write()
        if self.rows_file is not None and inputs.ranks.is_first:
            save_rows(self.rows_file, rows.main | rows.added, inputs.tokenizer)
        return rows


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
