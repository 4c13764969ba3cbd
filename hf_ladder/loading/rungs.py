"""`load_ladder`: an ordinary transformers model, standing on one rung of a saved family."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import CONFIG_NAME, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

from hf_ladder.data.calibration import find_tokenizer
from hf_ladder.errors import LadderError
from hf_ladder.family.family import Family
from hf_ladder.family.manifest import MANIFEST_FILE
from hf_ladder.family.reader import StoredFamily
from hf_ladder.family.shards import open_family, open_original
from hf_ladder.family.verify import verify_shapes
from hf_ladder.ladder import Ladder
from hf_ladder.models.checkpoint_files import cached_folder
from hf_ladder.models.checks import check_checkpoint
from hf_ladder.models.origin import is_origin, local_namesakes
from hf_ladder.models.tensor_names import NameMap
from hf_ladder.runtime.sparse_attachment import SparseLadder, sparse_device
from hf_ladder.utils.hub_source import Source
from hf_ladder.utils.tensor_store import Tensors

#: transformers would otherwise download CUDA kernels from the Hub into a model. They fail offline and on a CPU, and
#: two models that are compared must run the same code.
USE_KERNELS = False


def load_ladder(
    family: str | os.PathLike[str], sparsity: float | None = None, *, runtime: str = "dense", **kwargs: Any
) -> PreTrainedModel:
    """Load a rung from a folder or a Hub repo; by default the sparsest, as `apply_ladder` leaves it.

    With `runtime="sparse"` the pruned matrices are held compressed, for inference. Other keywords are
    `from_pretrained`'s: `dtype`, `device_map`, `revision`, `token` and so on.
    """
    if runtime not in ("dense", "sparse"):
        raise LadderError(f"runtime must be 'dense' or 'sparse', got {runtime!r}.")
    if "quantization_config" in kwargs:
        raise LadderError("A family cannot be quantized as it loads. Export a rung, and quantize that.")
    stored = StoredFamily(family, kwargs)
    rungs = open_family(stored.manifest, stored.fetch, eagerly=stored.source.is_local)
    rung = rungs.sparsities[-1] if sparsity is None else rungs.find(sparsity)
    stored.fetch_metadata()
    trust = {"trust_remote_code": bool(kwargs.pop("trust_remote_code", False))}

    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", "auto"))
    if isinstance(dtype, str) and dtype != "auto" and not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise LadderError(f"{dtype!r} is not a dtype: write 'float32', 'bfloat16' or 'float16'.")
    with _reading("config"):
        if (config := kwargs.pop("config", None)) is None:
            config, kwargs = AutoConfig.from_pretrained(stored.folder, return_unused_kwargs=True, **trust, **kwargs)
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(config), **trust)
        kwargs.setdefault("generation_config", GenerationConfig.from_pretrained(stored.folder))
    with _reading("tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(stored.folder, **trust) if stored.manifest.has_tokenizer else None
    kwargs.setdefault("use_kernels", USE_KERNELS)
    tensors = stored.base_tensors()
    _verify(skeleton, rungs, rung, tensors)

    def build(targets: Tensors) -> PreTrainedModel:
        weights = tensors | {name: rungs.tensor(rung, name) for name in rungs.overrides} | targets
        model, loading = type(skeleton).from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True, **kwargs
        )
        if loading["missing_keys"]:
            raise LadderError(f"The family is damaged: it lacks {min(loading['missing_keys'])}.")
        model.name_or_path = model.config.name_or_path = stored.source.name
        return model

    if runtime == "sparse":
        # Stand-ins that take no memory, already in the dtype that from_pretrained would convert them to.
        wanted = (config.dtype or torch.float32) if dtype in ("auto", None) else dtype
        zero = torch.zeros((), dtype=getattr(torch, wanted) if isinstance(wanted, str) else wanted)
        device = sparse_device(kwargs.pop("device_map", None))
        model = build({name: zero.expand(shape) for name, shape in rungs.shapes.items()})
        model.ladder = SparseLadder(model, rungs, rung, stored.report, tokenizer)
        return model.to(device)
    model = build({name: rungs.tensor(rung, name) for name in rungs.shapes})
    original = open_original(stored.manifest, stored.fetch, eagerly=stored.source.is_local)
    # What `save_pretrained` undoes. transformers has just noted that the family's names needed no conversion.
    names = original.tensor_names if original else ()
    model._weight_conversions = NameMap(model, names).conversions if names else None
    model.ladder = Ladder(model, rungs, rung, stored.report, tokenizer, original)
    model.ladder.source_repo = None if stored.source.is_local else stored.source.name
    return model


def _verify(skeleton: PreTrainedModel, rungs: Family, rung: float, base: Tensors) -> None:
    """Before from_pretrained, which would allocate whatever the config asks for and the files lack."""
    expected = skeleton.state_dict(keep_vars=True)
    verify_shapes(rungs.shapes, expected)
    others = base | {name: rungs.part(rung, name, "values") for name in rungs.overrides}
    # Another version of transformers may have dropped a buffer, so only the tensors that it knows are compared.
    known = {
        name: tuple(tensor.shape) for name, tensor in others.items() if name in expected or name in rungs.overrides
    }
    verify_shapes(known, expected)
    present = {id(expected[name]) for name in (*known, *rungs.shapes)}
    for name, parameter in skeleton.named_parameters():
        if id(parameter) not in present and name not in skeleton.all_tied_weights_keys:
            raise LadderError(f"The family is damaged: it lacks {name}.")
    if extra := [name for name in base.keys() - expected.keys() if name.endswith(".weight")]:
        raise LadderError(f"The family's {min(extra)} does not fit the model in its config.json.")


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except LadderError:
        raise
    except Exception as error:  # each config and tokenizer class fails in its own way
        raise LadderError(f"The family's {what} cannot be loaded: {type(error).__name__}: {error}") from error


def load_model(
    name: str, sparsity: float | None = None, device: str | None = None, **kwargs: Any
) -> tuple[PreTrainedModel, Any]:
    """A family's rung or a plain checkpoint, and its tokenizer if it has one."""
    place = usable_device(device)
    if is_family(name, **kwargs):
        model = load_ladder(name, sparsity, device_map=place, **kwargs)
        return model, model.ladder.tokenizer
    if sparsity is not None:
        raise LadderError(f"{name} is not a family, so it has no rung {sparsity} to go on from.")
    try:
        load_config(name, **kwargs)
        model, loading = AutoModelForCausalLM.from_pretrained(
            name, device_map=place, use_kernels=USE_KERNELS, output_loading_info=True, **kwargs
        )
    except (ValueError, SafetensorError) as error:
        raise LadderError(f"Cannot load {name}: {str(error).splitlines()[0]}") from error
    if loading["missing_keys"]:  # transformers would fill them with random values
        raise LadderError(f"{name} is not a whole causal language model: it lacks {min(loading['missing_keys'])}.")
    if kwargs.get("revision") and not Path(name).exists() and (folder := cached_folder(name, kwargs["revision"])):
        model.base_commit = folder.name  # for `loaded_commit`, since two commits may have the same weights
    kwargs.pop("dtype", None)
    return model, find_tokenizer(name, **kwargs)


def load_dense(name: str, device: str | None = None, **kwargs: Any) -> PreTrainedModel:
    """A checkpoint, or a family at its densest rung."""
    densest = StoredFamily(name, dict(kwargs)).report["rungs"][0]["sparsity"] if is_family(name, **kwargs) else None
    return load_model(name, densest, device, **{"trust_remote_code": False} | kwargs)[0]


def load_config(name: str, **kwargs: Any) -> Any:
    Source(name, dict(kwargs)).fetch(CONFIG_NAME)
    if is_family(name, **kwargs):
        StoredFamily(name, dict(kwargs)).fetch_metadata()
    try:
        config = AutoConfig.from_pretrained(name, **{key: kwargs[key] for key in kwargs.keys() - {"dtype"}})
    except ValueError as error:
        raise LadderError(f"Cannot load {name}: {str(error).splitlines()[0]}") from error
    check_checkpoint(config)
    return config


def is_family(name: str, **kwargs: Any) -> bool:
    return Source(name, kwargs).has(MANIFEST_FILE)


def find_base_model(model: PreTrainedModel, advice: str, **options: Any) -> PreTrainedModel:
    """Load the model that a family was pruned from, on the CPU. A namesake with other weights will not do."""
    origin = model.ladder.report["model"]["origin"]
    if 0 in model.ladder.sparsities and model.ladder.runtime == "dense" and not model.ladder.changed_tensor():
        dense = copy.deepcopy(model)
        dense.ladder.select(0)
        if is_origin(dense, origin, model):
            return dense
    problem = "is not here"
    for name in [origin["name"]] if origin["on_hub"] else local_namesakes(model, origin):
        try:
            dense = load_dense(name, "cpu", revision=origin.get("revision"), **options)
        except (LadderError, OSError) as error:
            problem = f"does not load ({error})"
        else:
            if is_origin(dense, origin, model):
                return dense
            problem = "has other weights than the family was pruned from"
    raise LadderError(f"The family's base model, {origin['name'] or 'which has no name'}, {problem}. {advice}")


def usable_device(name: str | None) -> torch.device | str:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cuda", *gpus, "auto", "cpu"] if gpus else ["cpu", "auto"]
    if name is not None and name not in available:
        raise LadderError(f"There is no device {name!r} here, only {', '.join(available)}.")
    return "auto" if name == "auto" else torch.device(name or available[0])
