"""`apply_ladder`, and the object behind it."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import PreTrainedModel
from transformers.utils.logging import is_progress_bar_enabled

from hf_ladder import __version__
from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.calibration import Calibration, Prompts, tokenizer_of
from hf_ladder.data.rows import check_rows_file, save_rows
from hf_ladder.errors import LadderError
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.ladder import Ladder
from hf_ladder.loading.dense import dense_model_to_go_on_with
from hf_ladder.models.base_checkpoint import read_original
from hf_ladder.models.checks import check_dense_model, check_model, check_targets, check_weights
from hf_ladder.models.modes import is_worked_on_a_copy, restored_on_failure, working_mode
from hf_ladder.models.origin import weights_digest
from hf_ladder.models.placement import head_device, materialised
from hf_ladder.models.targets import Target, find_targets
from hf_ladder.pruning.checkpoint import Checkpoint, fingerprint, reserved
from hf_ladder.pruning.climb import Reporter, climb
from hf_ladder.pruning.continuation import find_start
from hf_ladder.pruning.cost.estimate import estimate_pruning, meter_for
from hf_ladder.pruning.passes.runner import Runner
from hf_ladder.pruning.passes.tracing import probe_row, working_targets
from hf_ladder.pruning.prepare import prepare_search
from hf_ladder.pruning.record import model_entry, run_entry, rung_entry
from hf_ladder.pruning.run_rows import RunRows, complete_rows, given_rows
from hf_ladder.utils.atomic import check_writable
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.progress import Meter, Progress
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
        calibration_data: Any = None,
        tokenizer: Any = None,
        dense_model: PreTrainedModel | Literal[False] | None = None,
    ) -> PreTrainedModel:
        """Prune `model` in place, as `apply_ladder` describes."""
        check_model(model)
        dense = dense_model_to_go_on_with(model) if dense_model is None else dense_model or None
        if dense is not None:
            check_model(dense)
        with materialised(model), materialised(dense or model), ExitStack() as until_done:
            return self._prune(model, calibration_data, tokenizer, dense, until_done)

    def _prune(
        self,
        model: PreTrainedModel,
        data: Any,
        tokenizer: Any,
        dense_model: PreTrainedModel | None,
        until_done: ExitStack,
    ) -> PreTrainedModel:
        began = time.monotonic()
        check_weights(model)
        if dense_model is not None:
            check_dense_model(dense_model, model)
        config = self._settings(model)
        estimate = estimate_pruning(model, config, data, offload=self.offload, dense_model=dense_model)
        if self.check_memory:
            estimate.require_fit()
        targets = _usable_targets(model, config)
        dense = None if dense_model is None else (dense_model, _usable_targets(dense_model, config))
        start = find_start(model, targets, config.sparsities)
        tokenizer = _checked_tokenizer(model, tokenizer)
        ranks = self._join_ranks(config, model, targets)
        given = given_rows(dense_model or model, config, data, tokenizer)
        ranks.require_same(given and given.digest, "their data")
        checkpoint = until_done.enter_context(self._open_checkpoint(config, model, dense_model, given, ranks))
        if self.rows_file is not None and ranks.is_first:
            check_writable(self.rows_file.parent)
            check_rows_file(self.rows_file, config.calibration if data is None else data)

        workspace = Workspace(self.offload, {target.name: target.device for target in targets})
        builder = FamilyBuilder(
            {target.name: tuple(target.parameter.shape) for target in targets}, workspace.host_store
        )
        start.carry_rungs(builder, targets)
        earlier = start.earlier_report()
        summary = model_entry(model, targets, dense_model, earlier.get("model"))
        original = model.ladder.original if hasattr(model, "ladder") else read_original(model)
        criterion = config.criterion if isinstance(config.criterion, str) else "criterion"
        meter = meter_for(estimate, min(start.sparsity, start.sparsities[0]), start.sparsities)
        kl_from = "dense" if dense_model is not None or start.is_dense else "input"

        copied = [target for target in targets if is_worked_on_a_copy(target)]
        with restored_on_failure([target for target in targets if target not in copied], workspace.host_store()):
            reporter = Reporter(meter, self.callbacks, self.progress_bar and ranks.is_first, criterion)
            with closing(reporter), working_mode(model, targets), working_mode(*dense) if dense else nullcontext():
                rows = self._rows(dense_model or model, config, given, tokenizer, ranks, meter, checkpoint)
                state = prepare_search(model, dense, targets, rows, config, workspace, ranks, meter)
                for target in targets:
                    state.set_mask(target, target.orient(start.mask(target)))
                first = {"masked": state.masked, "calibration_loss": state.initial_loss}
                describe = partial(rung_entry, state, dense_bytes=summary["bytes"], kl_from=kl_from)
                climb(state, start.sparsities, builder, checkpoint, reporter, describe)
                rungs = [rung | {"run": len(earlier["runs"])} for rung in state.ledger.rungs]
                seconds = ranks.gather(time.monotonic() - began)[0]
                run = run_entry(config, state, rows.provenance, first, dense_model is not None, seconds)
                del state, describe

            family = builder.build(head_device(model))
            report = earlier | {"model": summary, "rungs": earlier["rungs"] + rungs, "runs": [*earlier["runs"], run]}
            with restored_on_failure(copied, workspace.host_store()):
                for target in targets:
                    target.parameter.data.copy_(family.tensor(family.sparsities[-1], target.name, target.device))
                ladder = Ladder(model, family, family.sparsities[-1], report, tokenizer, original)
                ladder.source_repo = model.ladder.source_repo if hasattr(model, "ladder") else None
                logger.info("Pruned in %.0f s.\n%s", time.monotonic() - began, ladder)
                model.ladder = ladder
        # PEFT records this name as an adapter's base, and would load the adapter onto the dense model.
        model.name_or_path = ""
        return model

    def _settings(self, model: PreTrainedModel) -> LadderPruningConfig:
        config = replace(self.config)  # validates again, in case a field was set after construction
        if hasattr(model, "ladder") and config.target_modules is None and config.exclude_modules is None:
            settings = model.ladder.report["runs"][-1]["settings"]
            config = replace(config, **{key: settings.get(key) for key in ("target_modules", "exclude_modules")})
        return config

    def _join_ranks(self, config: LadderPruningConfig, model: PreTrainedModel, targets: Sequence[Target]) -> Ranks:
        ranks = Ranks.launched(on_cpu=head_device(model).type == "cpu") if self.distributed else ALONE
        if ranks.count > 1:
            if {target.device for target in targets} != {ranks.device}:
                raise LadderError(f"With several processes, each needs the whole model on its own {ranks.device}.")
            ranks.require_same(config.to_dict(), "their settings")
            ranks.require_same(weights_digest(model, torch.float32), "their weights")
        return ranks

    @contextmanager
    def _open_checkpoint(
        self,
        config: LadderPruningConfig,
        model: PreTrainedModel,
        dense_model: PreTrainedModel | None,
        given: Calibration | Prompts | None,
        ranks: Ranks,
    ) -> Iterator[Checkpoint | None]:
        if self.checkpoint_dir is None:
            yield None
            return
        folder = Path(self.checkpoint_dir).expanduser()
        # The rows stand for their source, which may have moved. A run that ran out of memory needs smaller batches.
        settings = {key: value for key, value in config.to_dict().items() if key not in ("calibration", "batch_size")}
        with reserved(folder, ranks):
            checkpoint = Checkpoint(folder, ranks)
            checkpoint.require(**settings, hf_ladder_version=__version__, device=head_device(model).type)
            checkpoint.require(model=fingerprint(model), dense_model=dense_model and fingerprint(dense_model))
            checkpoint.require(number_of_processes=ranks.count, calibration_set=given and given.digest)
            yield checkpoint

    def _rows(
        self,
        writer: PreTrainedModel,
        config: LadderPruningConfig,
        given: Calibration | Prompts | None,
        tokenizer: Any,
        ranks: Ranks,
        meter: Meter,
        checkpoint: Checkpoint | None,
    ) -> RunRows:
        def write() -> RunRows:
            return complete_rows(writer, config, given, tokenizer, ranks, meter)

        rows = checkpoint.rows(write) if checkpoint else write()
        if self.rows_file is not None and ranks.is_first:
            save_rows(self.rows_file, rows.main | rows.added, tokenizer)
        return rows


def _usable_targets(model: PreTrainedModel, config: LadderPruningConfig) -> list[Target]:
    targets = find_targets(model, config.target_modules, config.exclude_modules)
    check_targets(model, targets)
    with working_mode(model, targets):
        targets = working_targets(model, targets)
        # Making one refuses a model that is not causal, which must show before the model writes its rows.
        Runner(model, targets, probe_row(model), batch_size=1)
    return targets


def _checked_tokenizer(model: PreTrainedModel, given: Any) -> Any:
    if given is None:
        return model.ladder.tokenizer if hasattr(model, "ladder") else tokenizer_of(model)
    if not hasattr(given, "save_pretrained"):
        raise LadderError(f"tokenizer must be a transformers tokenizer, got {type(given).__name__}.")
    return given


def apply_ladder(
    model: PreTrainedModel,
    config: LadderPruningConfig | None = None,
    calibration_data: Any = None,
    tokenizer: Any = None,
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
