"""Refusing, before any work, a model that cannot be pruned correctly."""

import copy
import re
from collections.abc import Sequence

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_ladder.errors import LadderError
from hf_ladder.family.entries import is_quantized
from hf_ladder.models.architecture import find_blocks
from hf_ladder.models.placement import head_device
from hf_ladder.models.targets import Target, find_targets
from hf_ladder.utils.linalg import is_finite

_NOT_A_MATRIX = re.compile(r"bias|embed|conv|router|indexer")
_DEQUANTIZERS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_checkpoint(config: PreTrainedConfig) -> None:
    """Refuse a model for what its config shows, which can be done before any weights are loaded."""
    if quantization := getattr(config, "quantization_config", None):
        raise LadderError(f"The model is quantized. {_how_to_dequantize(quantization)}")
    if getattr(config, "rescale_every", 0):
        raise LadderError("This model rescales its own weights as it runs. Load it with rescale_every=0.")
    if config.is_encoder_decoder:
        raise LadderError(f"A model of type {config.model_type!r} is not a causal language model: it has an encoder.")
    if type(config).__module__.startswith("transformers.") and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LadderError(
            f"To AutoModelForCausalLM, the type {config.model_type!r} is not a causal language model, so a family of "
            "it could not be loaded."
        )


def _how_to_dequantize(settings: dict[str, object] | QuantizationConfigMixin) -> str:
    """Advice for a quantized checkpoint, since many models are published only as FP8 or MXFP4."""
    method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
    if (name := _DEQUANTIZERS.get(str(getattr(method, "value", method)))) is None:
        return "Prune the unquantized checkpoint, then quantize a rung."
    return (
        f"Dequantize it as it loads: AutoModelForCausalLM.from_pretrained(name, quantization_config={name}"
        "(dequantize=True)). Pass that to apply_ladder, or save it with save_pretrained for the command line."
    )


def check_model(model: object) -> None:
    kind = type(model).__name__
    if hasattr(model, "peft_config"):
        raise LadderError(f"{kind} carries a PEFT adapter: merge it first, with merge_and_unload().")
    if not isinstance(model, PreTrainedModel) or not _is_causal_lm(model):
        raise LadderError(f"{kind} is not a causal language model: load it with AutoModelForCausalLM.")
    check_checkpoint(model.config)


def require_described_by_config(model: PreTrainedModel) -> None:
    """Refuse a model with other tensors than its config gives, since it is built from that when it loads again."""
    with torch.device("meta"), torch.random.fork_rng([]):
        expected = type(model)(copy.deepcopy(model.config)).state_dict()
    for name, tensor in model.state_dict().items():
        if name not in expected or expected[name].shape != tensor.shape:
            raise LadderError(
                f"The model's config does not describe its tensor {name}, so it would not load again. If that is an "
                "adapter's, merge it first, with merge_and_unload()."
            )


def check_weights(model: PreTrainedModel) -> None:
    """Refuse weights that cannot be changed in place, or that are not finite floats."""
    for name, parameter in model.named_parameters():
        if parameter.device.type not in ("cpu", "cuda"):
            raise LadderError(f"Weights must be on CPU or CUDA devices, but {name} is on {parameter.device}.")
        if hasattr(parameter, "device_mesh"):
            raise LadderError(f"{name} is sharded. Each process needs the whole model: pruning shares out the work.")
        # Some routers keep a table of integers as a parameter.
        if parameter.dtype not in _DTYPES and parameter.dtype != torch.long:
            raise LadderError(
                f"{name} is {parameter.dtype}. The model must be unquantized float32, bfloat16 or float16."
            )
        if parameter.is_inference():
            raise LadderError(f"{name} was made in inference mode, so it cannot be changed: load the model outside it.")
        if parameter.numel() and not is_finite(parameter.detach()):
            raise LadderError(f"{name} holds NaN or infinite values.")


def check_dense_model(dense_model: PreTrainedModel, model: PreTrainedModel) -> None:
    check_weights(dense_model)
    if dense_model is model:
        raise LadderError("dense_model is the model to be pruned: leave it out.")
    if hasattr(dense_model, "ladder") and dense_model.ladder.sparsity > 0:
        raise LadderError(f"dense_model is not dense: it stands on rung {dense_model.ladder.sparsity} of a family.")
    if hasattr(dense_model, "ladder") and is_quantized(dense_model.ladder.report):
        raise LadderError("dense_model is not the dense model: it is a quantized family.")
    if head_device(dense_model) != head_device(model):
        raise LadderError(f"dense_model runs on {head_device(dense_model)}, but the model on {head_device(model)}.")
    theirs, ours = (each.get_output_embeddings().weight.shape[0] for each in (dense_model, model))
    if theirs != ours:
        raise LadderError(f"dense_model has a vocabulary of {theirs} tokens, but the model has {ours}.")


def check_targets(model: PreTrainedModel, targets: Sequence[Target]) -> None:
    """Refuse a target that is tied to an end, and a model whose blocks are mostly tensors that cannot be pruned."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for target in targets:
        if any(target.parameter is parameter for end in ends for parameter in end.parameters()):
            raise LadderError(f"{target.name} is also the embedding or the head: leave it out with exclude_modules.")
    known = {id(target.parameter): target.size for target in find_targets(model)}
    in_blocks = {id(parameter) for block in find_blocks(model) for parameter in block.parameters()}
    others = in_blocks - known.keys()
    unknown = {
        name: parameter.numel()
        for name, parameter in model.named_parameters()
        if id(parameter) in others and parameter.ndim > 1 and not _NOT_A_MATRIX.search(name)
    }
    if sum(unknown.values()) > sum(known.values()):
        raise LadderError(
            f"Most of this model's blocks is in tensors, such as {max(unknown, key=unknown.__getitem__)}, that are "
            "neither linear layers nor experts, so a sparsity would mean little."
        )


def _is_causal_lm(model: PreTrainedModel) -> bool:
    if model.get_output_embeddings() is None:
        return False
    registered = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    return isinstance(model, registered) if registered else model.can_generate()
