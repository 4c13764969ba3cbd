"""All that a pruning run is given, checked before any long work starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.attachment import attached, require_dense_runtime
from hf_ladder.config import LadderPruningConfig
from hf_ladder.data.given import GivenRows
from hf_ladder.data.names import DataSource
from hf_ladder.errors import LadderError
from hf_ladder.models.checks import check_dense_model, check_model, check_targets, check_weights
from hf_ladder.models.identity import identity_of
from hf_ladder.models.placement import head_device
from hf_ladder.models.targets import Target, find_targets
from hf_ladder.models.tokenizers import tokenizer_of
from hf_ladder.pruning.allocation.patterns import check_masks
from hf_ladder.pruning.checkpoint import family_fingerprint, fingerprint
from hf_ladder.pruning.continuation import Start, find_start, require_own_dense_model, whole_family
from hf_ladder.pruning.passes.tracing import require_causal, working_targets
from hf_ladder.pruning.passes.working_mode import working_mode
from hf_ladder.pruning.plan import Plan, pruning_plan
from hf_ladder.pruning.run_rows import given_rows
from hf_ladder.sparsity import Pattern
from hf_ladder.utils.distributed import ALONE, Ranks
from hf_ladder.utils.version import __version__


@dataclass(frozen=True)
class RunInputs:
    model: PreTrainedModel
    targets: list[Target]
    #: The model to stay close to, if that is not `model` itself, and its own targets.
    dense: tuple[PreTrainedModel, list[Target]] | None
    plan: Plan
    start: Start
    tokenizer: PreTrainedTokenizerBase | None
    #: None if the model is to write all the rows.
    given: GivenRows | None
    ranks: Ranks

    @property
    def dense_model(self) -> PreTrainedModel | None:
        return self.dense[0] if self.dense else None

    @property
    def ends(self) -> Sequence[Target]:
        """The embeddings and the head, if the run quantizes them."""
        return self.plan.layout.ends if self.plan.budgets else ()

    def identity(self) -> dict[str, object]:
        """What must be the same for a run to go on from another's checkpoint."""
        # The rows stand for their source, which may have moved. A run that ran out of memory needs smaller batches.
        settings = self.plan.config.to_dict()
        del settings["calibration"], settings["batch_size"]
        return {
            "hf_ladder_version": __version__,
            **settings,
            "size_or_bits": [repr(budget) for budget in self.plan.budgets.values()],
            "family": None if self.plan.prunes else family_fingerprint(attached(self.model).family),
            "device": head_device(self.model).type,
            "model": fingerprint(self.model),
            "dense_model": fingerprint(self.dense_model) if self.dense else None,
            "number_of_processes": self.ranks.count,
            "calibration_set": self.given.digest if self.given else None,
        }


def check_quantizable(model: PreTrainedModel) -> None:
    check_model(model)
    if not hasattr(model, "ladder"):
        raise LadderError("The model has no family to quantize: prune it with apply_ladder, or use load_ladder.")
    attached(model).require_dense()
    attached(model).require_unchanged()


def check_models(model: PreTrainedModel, dense_model: PreTrainedModel | None) -> None:
    require_dense_runtime(model)
    check_weights(model)
    if dense_model is not None:
        require_dense_runtime(dense_model)
        check_dense_model(dense_model, model)
        require_own_dense_model(dense_model, model)


def gather_inputs(
    model: PreTrainedModel,
    dense_model: PreTrainedModel | None,
    plan: Plan,
    data: DataSource | None,
    tokenizer: PreTrainedTokenizerBase | None,
    distributed: bool,
) -> RunInputs:
    config = plan.config
    targets = _usable_targets(model, config)
    dense = None if dense_model is None else (dense_model, _usable_targets(dense_model, config))
    start = _checked_start(model, targets, plan) if plan.prunes else whole_family(model, targets)
    if plan.requested.sizes and plan.prunes and len(targets) < len(plan.layout.targets):
        # Matrices that text never reaches stay dense, which leaves less room for the others.
        plan = pruning_plan(model, plan.requested, targets)
        start = _checked_start(model, targets, plan)
    tokenizer = _checked_tokenizer(model, tokenizer)
    ranks = _join_processes(model, targets, plan) if distributed else ALONE
    given = given_rows(dense_model or model, config, data, tokenizer)
    ranks.require_same(given.digest if given else None, "their data")
    return RunInputs(model, targets, dense, plan, start, tokenizer, given, ranks)


def _checked_start(model: PreTrainedModel, targets: Sequence[Target], plan: Plan) -> Start:
    start = find_start(model, targets, plan.config.rungs, plan.requested)
    if group := plan.config.group:
        start = start.without_chance_zeros()
        check_masks(targets, start.mask, Pattern.at(start.sparsities[0], group))
    return start


def _usable_targets(model: PreTrainedModel, config: LadderPruningConfig) -> list[Target]:
    targets = find_targets(model, config.target_modules, config.exclude_modules)
    check_targets(model, targets)
    with working_mode(model, targets):
        targets = working_targets(model, targets)
        require_causal(model)
    return targets


def _join_processes(model: PreTrainedModel, targets: Sequence[Target], plan: Plan) -> Ranks:
    ranks = Ranks.launched(on_cpu=head_device(model).type == "cpu")
    if ranks.count > 1:
        if {target.device for target in targets} != {ranks.device}:
            raise LadderError(f"With several processes, each needs the whole model on its own {ranks.device}.")
        ranks.require_same((plan.config.to_dict(), plan.budgets), "their settings")
        ranks.require_same(identity_of(model), "their weights")
    return ranks


def _checked_tokenizer(model: PreTrainedModel, given: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase | None:
    if given is None:
        return tokenizer_of(model)
    if not hasattr(given, "save_pretrained"):
        raise LadderError(f"tokenizer must be a transformers tokenizer, got {type(given).__name__}.")
    return given
