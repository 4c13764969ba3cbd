"""Going on from a family: which rungs can be added to it, and which dense model it should stay close to."""

from dataclasses import replace

from transformers import PreTrainedModel

from hf_ladder.attachment import attached
from hf_ladder.config import LadderPruningConfig
from hf_ladder.errors import LadderError, quantize_last
from hf_ladder.family.entries import Report, is_quantized, rungs_of
from hf_ladder.loading.checkpoints import LoadOptions
from hf_ladder.loading.dense import find_dense_model, loaded_again
from hf_ladder.models.origin import is_dense_origin, was_pruned_from_dense
from hf_ladder.models.placement import head_device, is_spread
from hf_ladder.rung_names import RungName, Rungs, is_same_name, matching_rungs


def goes_on_with_dense_model(report: Report, rung: float) -> bool:
    """Tell whether a run from this rung looks for the family's base model. A dry run can ask: no weights are read."""
    return rung > 0 and not report["fine_tuned"]


def dense_model_to_go_on_with(model: PreTrainedModel, trust_remote_code: bool = False) -> PreTrainedModel | None:
    """Load the base model of a family that is pruned further, beside the model. None if it should imitate none."""
    if not hasattr(model, "ladder"):
        return None
    earlier = attached(model)
    if earlier.is_compressed or earlier.family.quantized:  # either is about to be refused
        return None
    if not goes_on_with_dense_model(earlier.current_report(), model.ladder.sparsity) or earlier.changed_tensor():
        return None
    options = LoadOptions(trust_remote_code=trust_remote_code)
    advice = (
        "The pruned model takes its place, so its damage is not won back. Name it with dense_model= (--dense-model)."
    )
    if (dense := find_dense_model(model, True, options, advice=advice)) is None:
        return None
    if is_spread(model) and not hasattr(dense, "ladder"):
        # With a map of its own, it would fill the room that the model's map has left for the run.
        return loaded_again(dense, replace(options, device_map=model.hf_device_map))
    return dense.to(head_device(model))


def dense_model_to_quantize_with(model: PreTrainedModel, trust_remote_code: bool = False) -> PreTrainedModel | None:
    """Do the same for quantizing, unless the family holds its dense model itself, as a rung 0."""
    return None if 0 in model.ladder.sparsities else dense_model_to_go_on_with(model, trust_remote_code)


def require_own_dense_model(dense_model: PreTrainedModel, model: PreTrainedModel) -> None:
    """Refuse another model than the family's own, since the KL from that would pass for what a rung is worth."""
    if not hasattr(model, "ladder"):
        return
    report = attached(model).current_report()
    if report["fine_tuned"] or not was_pruned_from_dense(report) or is_dense_origin(dense_model, report, model):
        return
    if not attached(model).changed_tensor():
        raise LadderError(
            f"{dense_model.name_or_path or 'dense_model'} is not the model that the family was pruned from: it has "
            "other weights. Name the right one, or go on without one, with dense_model=False (--no-dense)."
        )


def rungs_to_add(report: Report, current: RungName, config: LadderPruningConfig) -> Rungs:
    """Pick the rungs of the settings that go on from a family's rung `current`. No weights are read."""
    if is_quantized(report):
        raise quantize_last("pruned further")
    if config.sizes:
        raise LadderError("sizes start from the dense model. For the rungs that a family has, use quantize instead.")
    rungs, wanted = rungs_of(report), config.named_rungs
    start = rungs[current]
    new = {
        name: sparsity for name, sparsity in wanted.items() if sparsity > start and not is_same_name(sparsity, start)
    }
    behind = [name for name in wanted if name not in new and not matching_rungs(name, rungs)]
    if behind or not new:
        raise LadderError(
            f"The model stands on rung {current} of {list(rungs)}, and pruning only goes on from there, so it cannot "
            f"make {(behind or list(wanted))[0]}. Ask for higher sparsities, or start from a denser model."
        )
    return new
