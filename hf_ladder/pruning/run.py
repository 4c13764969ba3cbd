"""One run from its checked inputs to a family on the model."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hf_ladder.attachment import Attachment, attached
from hf_ladder.data.rows import save_rows
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import Report, StartEntry
from hf_ladder.family.report import with_quantization, with_run
from hf_ladder.ladder import Ladder
from hf_ladder.losses.heads import LinearHead
from hf_ladder.models.base_checkpoint import read_original
from hf_ladder.models.placement import head_device
from hf_ladder.pruning.backup import backup_folder, restored_on_failure
from hf_ladder.pruning.checkpoint import Checkpoint
from hf_ladder.pruning.climb import Climb, standing_on
from hf_ladder.pruning.inputs import RunInputs
from hf_ladder.pruning.passes.working_mode import changed_in_place, working_mode
from hf_ladder.pruning.prepare import prepare_search
from hf_ladder.pruning.record import first_report, quantization_entry, run_entry, rung_entry
from hf_ladder.pruning.reporter import Reporter
from hf_ladder.pruning.run_rows import RunRows, complete_rows
from hf_ladder.rung_names import RungName
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.tensor_store import Workspace


@dataclass(frozen=True)
class Run:
    inputs: RunInputs
    workspace: Workspace
    meter: Meter
    new_reporter: Callable[[], Reporter]
    checkpoint: Checkpoint | None
    rows_file: Path | None
    #: On the clock of `time.monotonic`.
    began: float

    def finish(self) -> None:
        """Make the rungs, and attach their family to the model. After an error, the model is as it was."""
        inputs, workspace = self.inputs, self.workspace
        model, targets = inputs.model, inputs.targets
        new, kept = self._new_rungs(), inputs.start.kept_rungs if inputs.plan.prunes else {}
        shapes = {target.name: tuple(target.parameter.shape) for target in targets}
        builder = FamilyBuilder(shapes, kept | new, workspace.host_store)
        if inputs.plan.prunes:
            inputs.start.carry_rungs(builder, targets, new)
        report = first_report(inputs) if inputs.plan.prunes else attached(model).sized_report()
        original = attached(model).original if hasattr(model, "ladder") else read_original(model)
        source_repo = attached(model).source_repo if hasattr(model, "ladder") else None

        # The search changes some targets in place. The others keep their values until the last rung is written.
        in_place = changed_in_place(targets)
        untouched = [target for target in (*targets, *inputs.ends) if target not in in_place]
        with restored_on_failure(in_place, backup_folder(in_place, workspace)):
            report = self._make_rungs(builder, report)
            family = builder.build(head_device(model))
            rung = list(family.rungs)[-1] if inputs.plan.prunes else model.ladder.rung
            # In memory, which the search has just freed: by now a disk may be full, and the work would be lost.
            with restored_on_failure(untouched, None):
                for target in (*targets, *inputs.ends):
                    target.parameter.data.copy_(family.tensor(rung, target.name, target.device))
                model.ladder = Ladder(Attachment(model, family, rung, report, inputs.tokenizer, original, source_repo))
        # PEFT records this name as an adapter's base, and would load the adapter onto the dense model.
        model.name_or_path = ""

    def _new_rungs(self) -> dict[RungName, float]:
        plan, first = self.inputs.plan, self.inputs.start.sparsities[0]
        return {name: sparsity for name, sparsity in plan.rungs.items() if sparsity > first - 1e-12}

    def _make_rungs(self, builder: FamilyBuilder, report: Report) -> Report:
        """Put the new rungs into `builder`, and return the report with this run added."""
        inputs, plan, start = self.inputs, self.inputs.plan, self.inputs.start
        model, targets = inputs.model, inputs.targets
        kl_from = "dense" if inputs.dense or start.is_dense else "input"
        describe_rung = partial(rung_entry, dense_bytes=report["model"]["bytes"], kl_from=kl_from)
        with ExitStack() as stack:
            reporter = self.new_reporter()
            stack.callback(reporter.close)
            stack.enter_context(working_mode(model, targets))
            if not plan.prunes:  # with no dense model, the densest rung is what the others should stay close to
                stack.enter_context(standing_on(model, targets, attached(model).family, model.ladder.rungs[0]))

            with ExitStack() as dense_mode:
                if inputs.dense:
                    dense_mode.enter_context(working_mode(*inputs.dense))
                rows = self._rows()
                state = prepare_search(
                    model, inputs.dense, targets, rows, plan.config, self.workspace, inputs.ranks, self.meter
                )
                # From here on, only the dense model's head runs. A plain one needs no working copy of the rest.
                if not isinstance(state.dense.head, LinearHead):
                    stack.enter_context(dense_mode.pop_all())
            for target in targets:
                state.set_mask(target, target.orient(start.mask(target)))
            first = StartEntry(masked=state.masked, calibration_loss=state.initial_loss, is_dense=start.is_dense)
            climb = Climb(state, builder, self.checkpoint, reporter, describe_rung, inputs.ends, plan.budgets)
            if plan.prunes:
                climb.prune(self._new_rungs())
            else:
                climb.quantize(attached(model).family)

            seconds = inputs.ranks.gather(time.monotonic() - self.began)[0]
            if not plan.prunes:
                return with_quantization(report, quantization_entry(plan, state, rows.entry, seconds), state.log.rungs)
            run = run_entry(plan.requested, state, rows.entry, first, inputs.dense is not None, seconds)
            return with_run(report, run, state.log.rungs)

    def _rows(self) -> RunRows:
        inputs = self.inputs

        def write() -> RunRows:
            writer = inputs.dense_model or inputs.model
            return complete_rows(writer, inputs.plan.config, inputs.given, inputs.tokenizer, inputs.ranks, self.meter)

        rows = self.checkpoint.rows(write) if self.checkpoint else write()
        if self.rows_file is not None and inputs.ranks.is_first:
            save_rows(self.rows_file, rows.main | rows.added, inputs.tokenizer)
        return rows
