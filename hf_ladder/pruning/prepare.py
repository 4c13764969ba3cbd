"""From a model, its rows and the settings to the state that a search starts in."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.generated.mixture import seeded_count
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.objective import SAMPLED_VOCABULARY, Objective, VocabularySampler, head_is_costly
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends import make_backend
from hf_ladder.pruning.passes.precision import Shortcuts, predictions, safe_shortcuts
from hf_ladder.pruning.passes.runner import Runner
from hf_ladder.pruning.run_rows import RunRows
from hf_ladder.pruning.state import SearchState
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.progress import Meter
from hf_ladder.utils.seeds import keyed_generator
from hf_ladder.utils.tensor_store import Workspace

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 1024
#: A CPU keeps activations in float32, which for so many target weights would rival the model itself.
_LARGE_FOR_A_CPU, _SMALL_BATCH_TOKENS = 300_000_000, 256
_JUDGED_SHARE = 1 / 8
#: Fast search reports the calibration loss of a sample of this size, as the held-out KL says more.
SCORED_TOKENS = 8192
_STORES = ("masks", "inputs", "outputs", "fisher", "candidates", "meeting", "scores")
#: Rows that judge a repair are lost to it, and a few are enough.
_MOST_JUDGED_TOKENS = 2048


def resolve_defaults(
    config: LadderPruningConfig, targets: Sequence[Target], count: int, length: int
) -> LadderPruningConfig:
    """Fill in what the user left open, so that the report tells what was done."""
    # A repair needs one row to work from and one to judge by.
    repairs = config.uses_fast_search and config.backend == "fisher" and count > 1
    is_large = targets[0].device.type == "cpu" and sum(target.size for target in targets) > _LARGE_FOR_A_CPU
    return replace(
        config,
        num_samples=count,
        seq_len=length,
        batch_size=config.batch_size or max(1, (_SMALL_BATCH_TOKENS if is_large else _BATCH_TOKENS) // length),
        step_fraction=config.step_fraction or (0.3 if config.search == "fast" else 0.2),
        repair_passes=config.repair_passes if repairs else 0,
        seeded_rows=seeded_count(config, count, length),
    )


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
    given, length = rows.calibration.rows.ids.shape
    ids, meter = rows.fitted, meter or Meter()
    config = replace(resolve_defaults(config, targets, given, length), seeded_rows=len(ids) - given)
    assert config.batch_size is not None
    order = torch.randperm(given, generator=keyed_generator(config.seed, "held out"))
    judged = order[: math.ceil(min(given * _JUDGED_SHARE, max(2, _MOST_JUDGED_TOKENS / length)))]
    meter.count("predict")
    runner = Runner(model, targets, ids, config.batch_size, ranks, workspace.offloads, meter)
    if not runner.can_skip_blocks:
        logger.warning("This model's blocks cannot be skipped, so block-by-block passes will be slower.")
    own = predictions(runner)
    is_exact = config.precision == "full" or (config.allocation, config.search) == ("ladder", "exact")
    shortcuts = Shortcuts() if is_exact else ranks.gather(safe_shortcuts(runner, own))[0]
    own = shortcuts.apply(own)
    teacher = Runner(*dense, ids, config.batch_size, ranks, meter=meter) if dense else runner
    goal = shortcuts.apply(predictions(teacher)) if dense else own
    held_out = HeldOut(
        rows.held_out,
        teacher.hidden,
        config.batch_size * length,
        ranks,
        runner.rows.device,
    )
    meter.count("predict", held_out.tokens)
    scored = torch.arange(given)
    if config.uses_fast_search:
        scored = order[: math.ceil(SCORED_TOKENS / length)].sort().values

    log_loss = Objective(own.head, runner.rows)
    divergence = replace(log_loss, reference=goal)
    objective = divergence if config.criterion == "kl" else log_loss
    samples = head_is_costly(model.get_output_embeddings().weight.numel(), sum(target.size for target in targets))
    vocabulary = SAMPLED_VOCABULARY if samples and not is_exact else own.head.width
    sampler = VocabularySampler(divergence, goal, vocabulary, config.seed, ranks)
    return SearchState(
        config=config,
        runner=runner,
        backend=make_backend(config.backend, shortcuts.precision.backward or torch.float32),
        objective=objective,
        sampler=sampler
        if objective is divergence
        else VocabularySampler(objective, goal, vocabulary, config.seed, ranks),
        divergence=sampler,
        log_loss=log_loss,
        initial_loss=log_loss.mean(((batch, own.hidden[batch]) for batch in runner.batches(scored)), ranks),
        scored_rows=scored,
        judged_rows=judged,
        held_out=held_out,
        dense_head=goal.head,
        precision=shortcuts.precision,
        stores={name: workspace.working_store() for name in _STORES} | {"undo": workspace.host_store()},
    )
