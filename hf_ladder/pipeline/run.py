"""A whole run, from a checked plan to a family on the model."""

import time
from contextlib import ExitStack, nullcontext

from hf_ladder.attachment import Attachment, attached
from hf_ladder.calibration.calibration import calibrate
from hf_ladder.calibration.text import RunText, write_text
from hf_ladder.calibration.working_mode import changed_in_place, working_mode
from hf_ladder.data.sequences import save_sequences
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import Report
from hf_ladder.ladder import Ladder
from hf_ladder.models.base_checkpoint import read_original
from hf_ladder.models.placement import head_device
from hf_ladder.pipeline.backup import backup_folder, restored_on_failure
from hf_ladder.pipeline.checkpoint import Checkpoint
from hf_ladder.pipeline.cost.duration import written_tokens
from hf_ladder.pipeline.keeper import Keeper
from hf_ladder.pipeline.plan import Plan
from hf_ladder.pipeline.reporter import Reporter
from hf_ladder.pipeline.sources import Source
from hf_ladder.quantization.quantizer import quantize
from hf_ladder.repair import Repairer
from hf_ladder.utils.heap import release_freed_memory


def make_rungs(
    plan: Plan, source: Source, builder: FamilyBuilder, checkpoint: Checkpoint, reporter: Reporter
) -> Report:
    """Put the run's rungs into `builder`, and return the family's report.

    1. Get the text, of which the model writes whatever the user has not given.
    2. Calibrate: run the dense model on that text, once.
    3. For each rung, densest first:
       a. Reach it, and repair it. `PrunedRungs.reach` has an `Allocation` measure the `Curvature`, and remove weights
          with a `Backend`. `FamilyRungs` only puts a family's own rung into the model.
       b. Quantize it, if it has a budget.
       c. Score it, and keep it.
    """
    began, ranks = time.monotonic(), plan.ranks
    with working_mode(plan.model, plan.targets), source.at_start():
        reporter.begin("Writing text")
        text = checkpoint.text = checkpoint.text or _write_text(plan, reporter)
        if plan.text_file:
            save_sequences(plan.text_file, text.main | text.added, plan.tokenizer)
        reporter.begin("Gathering statistics")
        with calibrate(plan.model, plan.targets, plan.dense, text, plan.config, plan.workspace, ranks) as calibration:
            source = source.started(calibration)
            kl_from = "dense" if plan.dense_model or source.is_dense else "input"
            repairer, keeper = Repairer(calibration), Keeper(calibration, builder, source.report, kl_from)
            stages = {"calibration": calibration, "source": source, "repairer": repairer, "keeper": keeper}
            checkpoint.restore(stages, keeper)
            reporter.notify("step", source.sparsity, keeper.latest_loss)

            def on_step(share: float, criterion: float | None, can_resume: bool) -> None:
                if can_resume and checkpoint.is_due:
                    checkpoint.save(stages, keeper)
                reporter.meter.advance(share)
                reporter.notify("step", source.sparsity, keeper.latest_loss, criterion)

            for name in list(source.rungs)[len(keeper.entries) :]:
                reporter.begin("Pruning", name)
                rung = source.reach(name, on_step)
                reporter.begin("Repairing", name)
                source.repair(rung, repairer)
                with ExitStack() as rounded:
                    if budget := plan.budgets.get(name):
                        reporter.begin("Quantizing", name)
                        rounded.enter_context(source.lending(rung))
                        ends, curvature = plan.layout.ends, source.curvature
                        rung = rounded.enter_context(quantize(rung, budget, ends, calibration, curvature, repairer))
                    reporter.begin("Scoring", name)
                    keeper.keep(rung, source.loss(rung))
                del rung  # its codes are kept by now, and the next rung needs the room
                if checkpoint.is_due_after_a_rung or len(keeper.entries) == len(source.rungs):
                    checkpoint.save(stages, keeper)
                release_freed_memory()
                reporter.meter.advance(1)
                reporter.notify("rung", source.sparsity, keeper.latest_loss)

            reporter.meter.finish()
            seconds = round(ranks.gather(time.monotonic() - began)[0], 1)
            return source.finished_report(keeper.entries, repairer.entries, seconds)


def make_family(plan: Plan, source: Source, checkpoint: Checkpoint, reporter: Reporter) -> None:
    """Make the rungs, and attach their family to the model. After an error, the model is as it was."""
    model, builder = plan.model, source.new_builder()
    original = attached(model).original if hasattr(model, "ladder") else read_original(model)
    source_repo = attached(model).source_repo if hasattr(model, "ladder") else None
    # The run changes some targets in place. The other tensors keep their values until the family's are written.
    changed = [*plan.targets, *(plan.layout.ends if plan.budgets else ())]
    in_place = changed_in_place(plan.targets)
    with restored_on_failure(in_place, backup_folder(in_place, plan.workspace)):
        report = make_rungs(plan, source, builder, checkpoint, reporter)
        family = builder.build(head_device(model))
        # In memory, which the run has just freed: by now a disk may be full, and the work would be lost.
        with restored_on_failure([target for target in changed if target not in in_place], None):
            for target in changed:
                target.parameter.data.copy_(family.tensor(source.home, target.name, target.device))
            model.ladder = Ladder(Attachment(model, family, source.home, report, plan.tokenizer, original, source_repo))
    # PEFT records this name as an adapter's base, and would load the adapter onto the dense model.
    model.name_or_path = ""


def _write_text(plan: Plan, reporter: Reporter) -> RunText:
    planned = written_tokens(plan)

    def on_tokens(count: float) -> None:
        reporter.meter.advance(count / planned)

    with working_mode(*plan.dense) if plan.dense else nullcontext():
        writer = plan.dense_model or plan.model
        return write_text(writer, plan.config, plan.given, plan.tokenizer, plan.ranks, on_tokens)
