"""From a model, its rows and the settings to the state that a search starts in."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..access.calibration.remix import remix
from ..access.objective import SAMPLED_VOCABULARY, Objective, VocabularySampler, head_is_costly
from ..access.precision import Shortcuts, predictions, safe_shortcuts
from ..access.ranks import ALONE, Ranks
from ..access.runner import Runner
from ..access.targets import Target
from ..backends import make_backend
from ..config import LadderPruningConfig
from ..seeds import keyed_generator
from ..store import Workspace
from .state import SearchState

_BATCH_TOKENS = 1024
#: A CPU keeps activations in float32, which for so many target weights would rival the model itself.
_LARGE_FOR_A_CPU, _SMALL_BATCH_TOKENS = 300_000_000, 256
_HELD_OUT_SHARE = 1 / 8
_STORES = ("masks", "inputs", "outputs", "fisher", "candidates", "meeting", "scores")
#: Remixed rows bring the calibration set towards this many tokens, but add at most 1.5 for each real row.
_REMIX_UP_TO_TOKENS = 20480


def resolve_defaults(
    config: LadderPruningConfig, targets: Sequence[Target], count: int, length: int
) -> LadderPruningConfig:
    """Fill in what the user left open, so that the report tells what was done."""
    # Both need one row to work from and one to hold out.
    is_default_method = config.uses_fast_search and config.backend == "fisher" and count > 1
    remixed = config.remixed_rows
    if remixed is None and config.criterion == "kl":
        remixed = min(3 * count // 2, max(0, _REMIX_UP_TO_TOKENS // length - count))
    is_large = targets[0].device.type == "cpu" and sum(target.size for target in targets) > _LARGE_FOR_A_CPU
    return replace(
        config,
        num_samples=count,
        seq_len=length,
        batch_size=config.batch_size or max(1, (_SMALL_BATCH_TOKENS if is_large else _BATCH_TOKENS) // length),
        step_fraction=config.step_fraction or (0.3 if config.search == "fast" else 0.2),
        repair_passes=config.repair_passes if is_default_method else 0,
        remixed_rows=(remixed or 0) if is_default_method else 0,
    )


def prepare_search(
    model: PreTrainedModel,
    dense: tuple[PreTrainedModel, Sequence[Target]] | None,
    targets: Sequence[Target],
    rows: Tensor,
    config: LadderPruningConfig,
    workspace: Workspace,
    ranks: Ranks = ALONE,
) -> SearchState:
    config = resolve_defaults(config, targets, *rows.shape)
    assert config.batch_size is not None
    given = len(rows)
    order = torch.randperm(given, generator=keyed_generator(config.seed, "held out"))
    held_out, training = order.tensor_split([math.ceil(given * _HELD_OUT_SHARE)])
    if config.remixed_rows:
        vocabulary = model.get_input_embeddings().weight.shape[0]
        rows = torch.cat([rows, remix(rows[training], config.remixed_rows, vocabulary, config.seed)])
    runner = Runner(model, targets, rows, config.batch_size, ranks, workspace.offloads)
    own = predictions(runner)
    is_exact = config.precision == "full" or (config.allocation, config.search) == ("ladder", "exact")
    shortcuts = Shortcuts() if is_exact else ranks.gather(safe_shortcuts(runner, own))[0]
    own = shortcuts.apply(own)
    goal = shortcuts.apply(predictions(Runner(*dense, rows, config.batch_size, ranks))) if dense else own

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
        initial_loss=log_loss.mean(
            ((batch, own.hidden[batch]) for batch in runner.batches(torch.arange(given))), ranks
        ),
        calibration_rows=given,
        held_out=held_out,
        precision=shortcuts.precision,
        stores={name: workspace.working_store() for name in _STORES} | {"undo": workspace.host_store()},
    )
