"""The memory that a run will need, worked out from shapes alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from hf_ladder.config import LadderPruningConfig
from hf_ladder.models.modes import is_worked_on_a_copy, working_dtype
from hf_ladder.models.placement import execution_devices
from hf_ladder.models.targets import Target
from hf_ladder.pruning.passes.statistics import output_blocks
from hf_ladder.utils.linalg import has_fast_bfloat16
from hf_ladder.utils.tensor_store import Workspace

HOST = torch.device("cpu")
_LIBRARIES = {"cpu": 0.55e9, "cuda": 0.6e9}
#: Float32 temporaries: of a matrix while it is solved, and of an H while it is factorised.
_SOLVE_COPIES = 11
_FACTOR_COPIES = 5
#: What a backward pass needs for each token, in values for each input and output of a target.
_SAVED_PER_CHANNEL = 1.1


@dataclass(frozen=True)
class Job:
    """A run, as far as its cost depends on it. `config` has its defaults resolved."""

    model: PreTrainedModel
    targets: Sequence[Target]
    config: LadderPruningConfig
    workspace: Workspace
    #: Where the model would run, if it is a skeleton.
    device: torch.device | None = None
    dense_model: PreTrainedModel | None = None
    #: Whether the model writes the calibration set too, and not only the rows that go with it.
    is_self_calibrated: bool = False

    @property
    def tokens(self) -> int:
        config = self.config
        return ((config.num_samples or 0) + (config.seeded_rows or 0)) * (config.seq_len or 0)

    @property
    def batch_tokens(self) -> int:
        return min(self.tokens, (self.config.batch_size or 0) * (self.config.seq_len or 0))

    @property
    def is_exact(self) -> bool:
        return (self.config.allocation, self.config.search) == ("ladder", "exact")

    def product_bytes(self, device: torch.device) -> int:
        is_absent = device.type == "cuda" and not torch.cuda.is_available()
        is_short = self.config.precision == "auto" and not self.is_exact and (is_absent or has_fast_bfloat16(device))
        return 2 if is_short else 4

    def distinct_inputs(self) -> list[Target]:
        """A guess, without a forward pass: siblings of one width share an input, unless the last closes the layer."""
        siblings = defaultdict(list)
        for target in self.targets:
            siblings[target.name.removesuffix(".weight").rpartition(".")[0]].append(target)
        chosen = []
        for *others, last in siblings.values():
            chosen += [*{target.matrix.shape[-1]: target for target in others}.values(), last]
        return chosen


def peak_memory(job: Job) -> dict[torch.device, Counter[str]]:
    """For each device, the bytes of each part of its peak."""
    parts: dict[torch.device, Counter[str]] = defaultdict(Counter)
    parts[HOST]["libraries"] = int(_LIBRARIES["cpu"])
    _add_weights(job, parts)
    _add_stores(job, parts)
    for device in {target.device for target in job.targets}:
        parts[device]["libraries"] = int(_LIBRARIES[device.type])
        parts[device]["working space"] = _working_space(job, device)
    if job.workspace.offloads and job.targets[0].device != HOST:
        parts[HOST]["working space"] = _saved_activations(job, job.targets)
    return dict(parts)


def _add_weights(job: Job, parts: dict[torch.device, Counter[str]]) -> None:
    stays = {id(target.parameter) for target in job.targets if not is_worked_on_a_copy(target)}
    for model in filter(None, (job.model, job.dense_model)):
        devices = execution_devices(model)
        for parameter in model.parameters():
            used_on = job.device or devices[id(parameter)]
            held_on = job.device or (HOST if parameter.is_meta else parameter.device)
            dtype = working_dtype(parameter.dtype, used_on)
            parts[held_on]["weights"] += parameter.nbytes
            if id(parameter) not in stays and (used_on, dtype) != (held_on, parameter.dtype):
                parts[used_on]["weights"] += parameter.numel() * dtype.itemsize


def _add_stores(job: Job, parts: dict[torch.device, Counter[str]]) -> None:
    config, workspace = job.config, job.workspace
    if workspace.is_on_disk:
        return
    # Fast search drops its candidates at the last rung. That rung and its repair's backup then take their place.
    makes_room = config.uses_fast_search and (workspace.offloads or job.targets[0].device == HOST)
    rungs = config.sparsities[:-1] if makes_room else config.sparsities
    undo = bool(config.repair_passes and rungs)
    for target in job.targets:
        home, product = parts[HOST if workspace.offloads else target.device], job.product_bytes(target.device)
        own_bytes = target.size * target.dtype.itemsize
        parts[HOST]["backups"] += own_bytes * (undo + (not is_worked_on_a_copy(target)))
        parts[HOST]["rungs"] += int(sum((1 - share) * own_bytes + target.size / 8 for share in rungs))
        home["masks"] += target.size // 8
        if config.allocation == "ladder":
            home["candidates"] += target.size // 8 + (own_bytes if job.is_exact else target.size * product)
        if config.backend == "fisher":
            count, width = output_blocks(target.matrix.shape[-2])
            home["statistics"] += len(target.parts) * count * width**2 * (4 + product)
    if config.backend not in ("magnitude", "wanda"):
        for target in job.distinct_inputs():
            if config.uses_fast_search or target.block == job.targets[-1].block:
                size = job.product_bytes(target.device) if config.backend == "fisher" else 4
                parts[HOST if workspace.offloads else target.device]["statistics"] += _moments(target) * size


def _working_space(job: Job, device: torch.device) -> int:
    here = [target for target in job.targets if target.device == device]
    size = working_dtype(here[0].dtype, device).itemsize
    head = job.model.get_output_embeddings().weight
    # The dense model's predictions, and the activations between two blocks.
    lasting = 2 * job.tokens * head.shape[1] * size + (head.numel() * 2 if job.product_bytes(device) < size else 0)
    solve = max(4 * (_SOLVE_COPIES * t.size // len(t.parts) + 2 * t.size * bool(t.experts)) for t in here)
    factor = 0
    if job.config.backend not in ("magnitude", "wanda"):
        block = sum(_moments(target) for target in job.distinct_inputs() if target.block == here[-1].block)
        factor = 4 * (block + _FACTOR_COPIES * max(target.matrix.shape[-1] for target in here) ** 2)
    is_parked = job.workspace.offloads and device != HOST
    passes = _saved_activations(job, [target for target in here if not is_parked or target.block == here[-1].block])
    # A CPU's allocator keeps the small blocks of a pass while the large ones of a solve come and go.
    return lasting + (passes + max(solve, factor) if device == HOST else max(passes, solve, factor))


def _saved_activations(job: Job, targets: Sequence[Target]) -> int:
    config, device = job.config, targets[0].device
    if not (config.uses_fast_search or config.backend == "fisher"):
        targets = [target for target in targets if target.block == targets[-1].block]
    chosen = getattr(job.model.config.get_text_config(), "num_experts_per_tok", None)
    size = working_dtype(targets[0].dtype, device).itemsize
    total = 0.0
    for target in targets:
        outputs, inputs = target.matrix.shape[-2:]
        shifts = outputs * job.product_bytes(device) * config.uses_fast_search
        total += min(len(target.parts), chosen or len(target.parts)) * (
            _SAVED_PER_CHANNEL * size * (inputs + outputs) + shifts
        )
    return int(total * job.batch_tokens)


def _moments(target: Target) -> int:
    return len(target.parts) * target.matrix.shape[-1] ** 2
