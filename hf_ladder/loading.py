"""`load_ladder`: an ordinary transformers model, standing on one rung of a saved family."""

import copy
import os
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import CONFIG_NAME, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

from .access.calibration import find_tokenizer
from .access.checks import check_checkpoint
from .errors import LadderError
from .family.files import open_family, read_shards
from .family.manifest import MANIFEST_FILE, REPORT_FILE, Manifest, read_report
from .ladder import Ladder
from .source import Source


def load_ladder(family: str | os.PathLike[str], sparsity: float | None = None, **kwargs: Any) -> PreTrainedModel:
    """Load a rung from a folder or a Hub repo; by default the sparsest, as `apply_ladder` leaves it.

    Other keywords are `from_pretrained`'s: `dtype`, `device_map`, `revision`, `token` and so on.
    """
    if "quantization_config" in kwargs:
        raise LadderError("A family cannot be quantized as it loads. Export a rung, and quantize that.")
    source = Source(family, kwargs)
    manifest_path = source.fetch(MANIFEST_FILE)
    manifest = Manifest.read(manifest_path)
    rungs = open_family(manifest, source.fetch, eagerly=source.is_local)
    rung = rungs.sparsities[-1] if sparsity is None else rungs.find(sparsity)
    for name in manifest.metadata:
        source.fetch(name)
    folder = manifest_path.parent
    trust = {"trust_remote_code": bool(kwargs.pop("trust_remote_code", False))}

    dtype = kwargs.pop("dtype", "auto")
    if (config := kwargs.pop("config", None)) is None:
        config, kwargs = AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **trust, **kwargs)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(config), **trust)
    expected = skeleton.state_dict()
    for name, shape in rungs.shapes.items():
        if name not in expected or expected[name].shape != shape:
            raise LadderError(f"The family's {name} of shape {shape} does not fit the model in its config.json.")

    tensors = read_shards(source.fetch, manifest.base) | {name: rungs.tensor(rung, name) for name in rungs.names}
    kwargs.setdefault("generation_config", GenerationConfig.from_pretrained(folder))
    model, loading = type(skeleton).from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True, **kwargs
    )
    if loading["missing_keys"]:
        raise LadderError(f"The family is damaged: it lacks {sorted(loading['missing_keys'])[0]}.")
    model.name_or_path = model.config.name_or_path = source.name
    tokenizer = AutoTokenizer.from_pretrained(folder, **trust) if manifest.has_tokenizer else None
    model.ladder = Ladder(model, rungs, rung, read_report(folder / REPORT_FILE), tokenizer)
    return model


def load_model(
    name: str, sparsity: float | None = None, device: str | None = None, **kwargs: Any
) -> tuple[PreTrainedModel, Any]:
    """A family's rung or a plain checkpoint, and its tokenizer if it has one."""
    place = _usable_device(device)
    source = Source(name, dict(kwargs))
    if source.has(MANIFEST_FILE):
        model = load_ladder(name, sparsity, device_map=place, **kwargs)
        return model, model.ladder.tokenizer
    if sparsity is not None:
        raise LadderError(f"{name} is not a family, so it has no rung {sparsity} to go on from.")
    source.fetch(CONFIG_NAME)
    try:
        config = AutoConfig.from_pretrained(name, **{key: kwargs[key] for key in kwargs.keys() - {"dtype"}})
        check_checkpoint(config)
        model, loading = AutoModelForCausalLM.from_pretrained(
            name, device_map=place, output_loading_info=True, **kwargs
        )
    except (ValueError, SafetensorError) as error:
        raise LadderError(f"Cannot load {name}: {str(error).splitlines()[0]}") from error
    if loading["missing_keys"]:  # transformers would fill them with random values
        raise LadderError(f"{name} is not a whole causal language model: it lacks {min(loading['missing_keys'])}.")
    kwargs.pop("dtype", None)
    return model, find_tokenizer(name, **kwargs)


def _usable_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if name is not None and name not in available:
        raise LadderError(f"There is no device {name!r} here, only {', '.join(available)}.")
    return torch.device(name or available[0])
