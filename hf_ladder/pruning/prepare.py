"""From a model, its rows and the settings to the state that a search starts in."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.losses.cheap_heads import VocabularySampler, head_survives_bfloat16, sample_size
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.objective import Objective
from hf_ladder.models.targets import Target
from hf_ladder.pruning.passes.precision import predictions, try_bfloat16, with_bfloat16_head
from hf_ladder.pruning.passes.runner import Runner
from hf_ladder.pruning.passes.taps import Precision
from hf_ladder.pruning.run_rows import RunRows, row_order, validation_rows
from hf_ladder.pruning.settings import Settings, resolve
from hf_ladder.pruning.state import SearchState
from hf_ladder.pruning.stores import Stores
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.tensor_store import Workspace

logger = logging.getLogger(__name__)

#: Fast search reports the calibration loss of a sample of this size, as the held-out KL says more.
SCORED_TOKENS = 2048


def prepare_search(
    model: PreTrainedModel,
    dense: tuple[PreTrainedModel, Sequence[Target]] | None,
    targets: Sequence[Target],
    rows: RunRows,
    config: LadderPruningConfig,
    workspace: Workspace,
    ranks: Ranks = ALONE,
    meter: Meter | None = None,
) -> SearchState:
    """With no `dense` model and its targets, the model as it stands is what the rungs should stay close to."""
    count, length = rows.calibration.ids.shape
    ids, meter = rows.fitted, meter or Meter()
    settings = replace(resolve(config, targets, count, length, workspace.offloads), seeded_rows=len(ids) - count)

    meter.count("predict")
    runner = Runner(model, targets, ids, settings.batch_size, ranks, workspace.offloads, meter)
    if not runner.can_skip_blocks:
        logger.warning("This model's blocks cannot be skipped, so block-by-block passes will be slower.")
    # The processes must agree, so the first decides.
    precision = ranks.gather(try_bfloat16(runner))[0] if settings.allows_approximation else Precision()
    own = predictions(runner, precision)
    dense_runner = Runner(*dense, ids, settings.batch_size, ranks, meter=meter) if dense else runner
    goal = predictions(dense_runner, precision) if dense else own
    if settings.allows_approximation and ranks.gather(head_survives_bfloat16(own, runner.rows))[0]:
        own = with_bfloat16_head(own)
        goal = with_bfloat16_head(goal) if dense else own
    scoring = precision if all(target.dtype == torch.bfloat16 for target in targets) else Precision()

    def run_dense(ids: Tensor) -> Tensor:
        return dense_runner.hidden(ids, dense_runner.taps(scoring))

    held_out = HeldOut(rows.held_out, run_dense, settings.batch_size * length, ranks, runner.rows.device)
    meter.count("predict", held_out.tokens)

    log_loss = Objective(own.head, runner.rows)
    divergence = replace(log_loss, dense=goal)
    size = sample_size(model.get_output_embeddings().weight.numel(), sum(target.size for target in targets))

    def sampler(objective: Objective) -> VocabularySampler:
        return VocabularySampler(objective, goal, size if settings.allows_approximation else None, settings.seed, ranks)

    divergence_sampler = sampler(divergence)
    validation, scored_rows = _special_rows(settings)
    return SearchState(
        settings=settings,
        runner=runner,
        backend=settings.backend.for_dtype(precision.backward or torch.float32),
        objective=divergence if settings.criterion == "kl" else log_loss,
        sampler=divergence_sampler if settings.criterion == "kl" else sampler(log_loss),
        divergence=divergence_sampler,
        log_loss=log_loss,
        initial_loss=log_loss.mean(((batch, own.hidden[batch]) for batch in runner.batches(scored_rows)), ranks),
        scored_rows=scored_rows,
        validation_rows=validation,
        held_out=held_out,
        dense=goal,
        precision=precision,
        scoring_precision=scoring,
        workspace=workspace,
        stores=Stores.create(workspace),
    )


def _special_rows(settings: Settings) -> tuple[Tensor, Tensor]:
    """The numbers of the calibration rows that validate a repair, and of those that the reported loss is on."""
    count, length = settings.num_samples, settings.seq_len
    order, validation = row_order(count, settings.seed), validation_rows(count, length, settings.seed)
    if not settings.uses_fast_search:
        return validation, torch.arange(count)
    return validation, order[: math.ceil(SCORED_TOKENS / length)].sort().values
