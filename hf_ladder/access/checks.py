"""Refusing, before any work, a model that cannot be pruned correctly."""

from collections import Counter
from collections.abc import Sequence

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

from ..errors import LadderError
from .targets import Target

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_checkpoint(config: PreTrainedConfig) -> None:
    """What can be told before any weights are loaded."""
    if getattr(config, "quantization_config", None):
        raise LadderError("The model is quantized. Prune the unquantized checkpoint, then quantize a rung.")
    if getattr(config, "rescale_every", 0):
        raise LadderError("This model rescales its own weights as it runs. Load it with rescale_every=0.")
    is_built_in = type(config).__module__.startswith("transformers.")
    if config.is_encoder_decoder or (is_built_in and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING):
        raise LadderError(f"A model of type {config.model_type!r} is not a causal language model.")


def check_model(model: object) -> None:
    kind = type(model).__name__
    if hasattr(model, "peft_config"):
        raise LadderError(f"{kind} carries a PEFT adapter: merge it first, with merge_and_unload().")
    if not isinstance(model, PreTrainedModel) or not _is_causal_lm(model):
        raise LadderError(f"{kind} is not a causal language model: load it with AutoModelForCausalLM.")
    check_checkpoint(model.config)
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        places = ", ".join(sorted(map(str, devices)))
        raise LadderError(f"The model must be whole on one CPU or CUDA device, but its weights are on: {places}.")
    for name, parameter in model.named_parameters():
        if parameter.dtype not in _DTYPES:
            raise LadderError(
                f"{name} is {parameter.dtype}. The model must be unquantized float32, bfloat16 or float16."
            )
        if parameter.is_inference():
            raise LadderError(f"{name} was made in inference mode, so it cannot be changed: load the model outside it.")
        if not torch.stack(parameter.detach().aminmax()).isfinite().all():
            raise LadderError(f"{name} holds NaN or infinite values.")


def check_dense_model(dense_model: PreTrainedModel, model: PreTrainedModel) -> None:
    check_model(dense_model)
    if dense_model is model:
        raise LadderError("dense_model is the model to be pruned: leave it out.")
    if hasattr(dense_model, "ladder") and dense_model.ladder.sparsity > 0:
        raise LadderError(f"dense_model is not dense: it stands on rung {dense_model.ladder.sparsity} of a family.")
    if dense_model.device != model.device:
        raise LadderError(f"dense_model is on {dense_model.device}, but the model is on {model.device}.")
    theirs, ours = (each.get_output_embeddings().weight.shape[0] for each in (dense_model, model))
    if theirs != ours:
        raise LadderError(f"dense_model has a vocabulary of {theirs} tokens, but the model has {ours}.")


def check_unshared(model: PreTrainedModel, targets: Sequence[Target]) -> None:
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for target in targets:
        if uses[id(target.parameter)] > 1:
            raise LadderError(f"{target.name} is shared between modules: leave it out with exclude_modules.")


def _is_causal_lm(model: PreTrainedModel) -> bool:
    if model.get_output_embeddings() is None:
        return False
    registered = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    return isinstance(model, registered) if registered else model.can_generate()
