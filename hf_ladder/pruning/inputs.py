"""All that a pruning run is given, checked before any long work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.given import GivenRows, Prompts
from hf_ladder.data.names import DataSource
from hf_ladder.errors import LadderError
from hf_ladder.models.checks import check_dense_model, check_targets, check_weights
from hf_ladder.models.origin import weights_digest
from hf_ladder.models.placement import head_device
from hf_ladder.models.targets import Target, find_targets
from hf_ladder.models.tokenizers import tokenizer_of
from hf_ladder.pruning.allocation.patterns import check_masks
from hf_ladder.pruning.checkpoint import fingerprint
from hf_ladder.pruning.continuation import Start, find_start
from hf_ladder.pruning.passes.tracing import require_causal, working_targets
from hf_ladder.pruning.passes.working_mode import working_mode
from hf_ladder.pruning.run_rows import given_rows
from hf_ladder.runtime.attachment import require_dense_runtime
from hf_ladder.sparsity import Pattern
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.version import __version__


@dataclass(frozen=True)
class RunInputs:
    model: PreTrainedModel
    targets: list[Target]
    #: The model to stay close to, if that is not `model` itself, and its own targets.
    dense: tuple[PreTrainedModel, list[Target]] | None
    config: LadderPruningConfig
    start: Start
    tokenizer: PreTrainedTokenizerBase | None
    #: None if the model is to write all the rows.
    given: GivenRows | Prompts | None
    ranks: Ranks

    @property
    def dense_model(self) -> PreTrainedModel | None:
        return self.dense[0] if self.dense else None

    def identity(self) -> dict[str, object]:
        """What must be the same for a run to go on from another's checkpoint."""
        # The rows stand for their source, which may have moved. A run that ran out of memory needs smaller batches.
        settings = self.config.to_dict()
        del settings["calibration"], settings["batch_size"]
        return {
            "hf_ladder_version": __version__,
            **settings,
            "device": head_device(self.model).type,
            "model": fingerprint(self.model),
            "dense_model": fingerprint(self.dense_model) if self.dense else None,
            "number_of_processes": self.ranks.count,
            "calibration_set": self.given.digest if self.given else None,
        }


def check_models(model: PreTrainedModel, dense_model: PreTrainedModel | None) -> None:
    require_dense_runtime(model)
    check_weights(model)
    if dense_model is not None:
        require_dense_runtime(dense_model)
        check_dense_model(dense_model, model)


def with_family_targets(config: LadderPruningConfig, model: PreTrainedModel) -> LadderPruningConfig:
    """A family goes on with its own targets, unless the settings name some."""
    if not hasattr(model, "ladder") or config.target_modules is not None or config.exclude_modules is not None:
        return replace(config)  # which validates again, in case a field was set after construction
    earlier = model.ladder.report["runs"][-1]["settings"]
    return replace(config, target_modules=earlier.get("target_modules"), exclude_modules=earlier.get("exclude_modules"))


def gather_inputs(
    model: PreTrainedModel,
    dense_model: PreTrainedModel | None,
    config: LadderPruningConfig,
    data: DataSource | None,
    tokenizer: PreTrainedTokenizerBase | None,
    distributed: bool,
) -> RunInputs:
    targets = _usable_targets(model, config)
    dense = None if dense_model is None else (dense_model, _usable_targets(dense_model, config))
    start = find_start(model, targets, config.rungs)
    if config.group:
        start = start.without_chance_zeros()
        check_masks(targets, start.mask, Pattern.at(start.sparsities[0], config.group))
    tokenizer = _checked_tokenizer(model, tokenizer)
    ranks = _join_processes(model, targets, config) if distributed else ALONE
    given = given_rows(dense_model or model, config, data, tokenizer)
    ranks.require_same(given.digest if given else None, "their data")
    return RunInputs(model, targets, dense, config, start, tokenizer, given, ranks)


def _usable_targets(model: PreTrainedModel, config: LadderPruningConfig) -> list[Target]:
    targets = find_targets(model, config.target_modules, config.exclude_modules)
    check_targets(model, targets)
    with working_mode(model, targets):
        targets = working_targets(model, targets)
        require_causal(model)
    return targets


def _join_processes(model: PreTrainedModel, targets: Sequence[Target], config: LadderPruningConfig) -> Ranks:
    ranks = Ranks.launched(on_cpu=head_device(model).type == "cpu")
    if ranks.count > 1:
        if {target.device for target in targets} != {ranks.device}:
            raise LadderError(f"With several processes, each needs the whole model on its own {ranks.device}.")
        ranks.require_same(config.to_dict(), "their settings")
        ranks.require_same(weights_digest(model, torch.float32), "their weights")
    return ranks


def _checked_tokenizer(model: PreTrainedModel, given: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase | None:
    if given is None:
        return tokenizer_of(model)
    if not hasattr(given, "save_pretrained"):
        raise LadderError(f"tokenizer must be a transformers tokenizer, got {type(given).__name__}.")
    return given
