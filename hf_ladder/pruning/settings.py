"""A run's settings as they are used. `LadderPruningConfig` has them as they were asked for, with some left open."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.given import row_length
from hf_ladder.data.names import SourceKind, as_id_table, kind_of
from hf_ladder.data.self_written.mixture import default_added_count
from hf_ladder.models.targets import Target
from hf_ladder.pruning.backends import backend_class
from hf_ladder.pruning.backends.base import AnyBackend, RepairingBackend

#: Calibration rows. More give better statistics, in proportionally more time.
_DEFAULT_ROWS = {"cpu": 32, "cuda": 128}
#: Where the model would fill a small set up anyway, the user's own text should be most of it.
_LEAST_WITH_SEEDED_ROWS = 96
#: Tokens in a forward pass. More are quicker, but their activations are kept for the backward pass.
_BATCH_TOKENS = 1024
#: Offloading keeps those of only one block, but fetches every matrix's state for each batch.
_OFFLOADING_BATCH_TOKENS = 8192
#: A CPU keeps activations in float32, which for so many target weights would rival the model itself.
_LARGE_FOR_A_CPU, _SMALL_BATCH_TOKENS = 300_000_000, 256
#: Longer steps take fewer sweeps, but the estimates of their damage are worse. The second is the paper's.
_DEFAULT_STEP = {"fast": 0.3, "exact": 0.2}
#: A third pass would cost as much as each of these, and win back little.
_DEFAULT_REPAIR_PASSES = 2
#: A quantized rung has only its scales to fit, and those need few rows.
_SCALE_REPAIR_PASSES = 0.4

#: A narrower H than the first is quick to factorise whole. The second is well within what cuSOLVER accepts.
_BLOCK_LIMITS = 2048, 8192


@dataclass(frozen=True)
class Settings:
    sparsities: Sequence[float]
    #: The M of N:M patterns. They leave nothing to search for.
    group: int | None
    allocation: str
    uses_fast_search: bool
    uses_exact_search: bool
    backend: type[AnyBackend]
    criterion: str | Callable[[PreTrainedModel], float]
    greater_is_better: bool
    min_step: int
    seed: int
    #: Whether passes may use bfloat16 products, and a sample of the vocabulary.
    allows_approximation: bool
    #: Of the diagonal blocks that a wide H is kept as. None if the backend needs all of it.
    widest_block: int | None

    # The user may leave these open.
    num_samples: int
    seq_len: int
    seeded_rows: int
    batch_size: int
    step_fraction: float
    repair_passes: float
    #: The same for the repair of a quantized rung.
    scale_repair_passes: float

    def chosen(self) -> dict[str, float]:
        """The settings that may have been left open, for the report."""
        names = ("num_samples", "seq_len", "seeded_rows", "batch_size", "step_fraction", "repair_passes")
        return {name: getattr(self, name) for name in names}


def resolve(
    config: LadderPruningConfig, targets: Sequence[Target], count: int, length: int, offloads: bool = False
) -> Settings:
    """For a calibration set of `count` rows of `length` tokens."""
    backend = backend_class(config.backend)
    if targets[0].device.type != "cpu":
        batch_tokens = _OFFLOADING_BATCH_TOKENS if offloads else _BATCH_TOKENS
    else:
        batch_tokens = _SMALL_BATCH_TOKENS if is_large_for_a_cpu(targets) else _BATCH_TOKENS
    return Settings(
        sparsities=config.rungs,
        group=config.group,
        allocation=config.allocation,
        uses_fast_search=config.uses_fast_search and not config.group,
        uses_exact_search=config.uses_exact_search and not config.group,
        backend=backend,
        criterion=config.criterion,
        greater_is_better=config.greater_is_better,
        min_step=config.min_step,
        seed=config.seed,
        allows_approximation=config.precision == "auto" and not config.uses_exact_search,
        widest_block=widest_block(targets) if backend.takes_blocks else None,
        num_samples=count,
        seq_len=length,
        seeded_rows=seeded_count(config, count, length),
        batch_size=config.batch_size or max(1, batch_tokens // length),
        step_fraction=config.step_fraction or _DEFAULT_STEP[config.search],
        repair_passes=_repair_passes(config, backend, count),
        scale_repair_passes=_SCALE_REPAIR_PASSES if config.repair_passes != 0 and count > 1 else 0,
    )


def is_large_for_a_cpu(targets: Sequence[Target]) -> bool:
    return sum(target.size for target in targets if target.device.type == "cpu") > _LARGE_FOR_A_CPU


def calibration_size(
    model: PreTrainedModel, device: torch.device, config: LadderPruningConfig, data: object
) -> tuple[int, int]:
    """How many calibration rows are wanted, and their length."""
    length = row_length(model.config, device, config.seq_len, data)
    if kind_of(data) is SourceKind.TOKEN_IDS:
        return len(as_id_table(data)), length
    count = _DEFAULT_ROWS["cuda" if device.type == "cuda" else "cpu"]
    if config.covers_all_text and config.seeded_rows is None:
        count = max(count, _LEAST_WITH_SEEDED_ROWS)
    return config.num_samples or count, length


def seeded_count(config: LadderPruningConfig, count: int, length: int) -> int:
    if not config.covers_all_text:
        return 0
    return default_added_count(count, length) if config.seeded_rows is None else config.seeded_rows


def widest_block(targets: Sequence[Target]) -> int:
    """The model's own width, so that only its MLPs' wider inputs are split. Those are the least correlated."""
    width = statistics.mode(target.matrix.shape[-1] for target in targets)
    return min(max(width, _BLOCK_LIMITS[0]), _BLOCK_LIMITS[1])


def _repair_passes(config: LadderPruningConfig, backend: type[AnyBackend], rows: int) -> int:
    # A repair needs one row to train on and one to validate on.
    if not issubclass(backend, RepairingBackend) or rows < 2:
        return 0
    if config.repair_passes is not None:
        return config.repair_passes
    # The baselines and the paper's search are as published, unless more is asked for.
    return _DEFAULT_REPAIR_PASSES if config.uses_fast_search else 0
