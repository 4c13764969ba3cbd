"""`load_ladder`: an ordinary transformers model, standing on one rung of a saved family."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel

from hf_ladder.attachment import Attachment, attached
from hf_ladder.errors import LadderError
from hf_ladder.family.entries import default_rung
from hf_ladder.family.family import Family
from hf_ladder.family.fitting import best_fit
from hf_ladder.family.reader import StoredFamily
from hf_ladder.family.verify import verify_shapes
from hf_ladder.ladder import Ladder
from hf_ladder.loading.sparse import SparseAttachment, sparse_device
from hf_ladder.models.tensor_names import NameMap, UnknownConversions
from hf_ladder.rung_names import RungName, either, find_rung
from hf_ladder.utils.heap import release_freed_memory
from hf_ladder.utils.hub_source import without_download_options
from hf_ladder.utils.sizes import parse_size
from hf_ladder.utils.tensor_store import Tensors

logger = logging.getLogger(__name__)

#: transformers would otherwise download CUDA kernels from the Hub into a model. They fail offline and on a CPU, and
#: two models that are compared must run the same code.
USE_KERNELS = False


def load_ladder(
    family: str | os.PathLike[str],
    rung: RungName | None = None,
    *,
    sparsity: RungName | None = None,
    max_size: str | int | None = None,
    runtime: str = "dense",
    **kwargs: Any,
) -> PreTrainedModel:
    """Load a rung from a folder or a Hub repo. With no `rung`, it is the family's default one.

    `rung` is a name, or a sparsity that only one rung has. The keyword `sparsity` means the same.
    With `runtime="sparse"` the pruned matrices are held compressed, for inference. `max_size`, such as "2GB" or
    "2.6bpw", picks the best rung that fits when it is held so. Other keywords are
    `from_pretrained`'s: `dtype`, `device_map`, `revision`, `token` and so on.
    """
    if runtime not in ("dense", "sparse"):
        raise LadderError(f"runtime must be 'dense' or 'sparse', got {runtime!r}.")
    if "quantization_config" in kwargs:
        raise LadderError(
            "A family cannot be quantized as it loads. Use quantize_ladder, or export a rung and quantize that."
        )
    rung = either(rung, sparsity)
    if rung is not None and max_size is not None:
        raise LadderError("Give a rung or max_size, not both.")
    size = None if max_size is None else parse_size(max_size)
    dtype = _named_dtype(kwargs.pop("dtype", kwargs.pop("torch_dtype", "auto")))
    stored = StoredFamily(family, **kwargs)
    if size is not None:
        rung = best_fit(stored.report, size, dtype)
        if runtime == "dense":
            logger.warning(
                'Rung %s fits in %s only with runtime="sparse". It loads at the dense size.', rung, size.text
            )
    kwargs = without_download_options(kwargs)
    rung = default_rung(stored.report) if rung is None else find_rung(rung, stored.rungs)
    rungs = stored.family()
    stored.fetch_metadata()
    trust = {"trust_remote_code": bool(kwargs.pop("trust_remote_code", False))}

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

    def build(stand_ins: Tensors) -> PreTrainedModel:
        weights = (
            tensors | {name: rungs.tensor(rung, name) for name in rungs.names if name not in stand_ins} | stand_ins
        )
        model, loading = type(skeleton).from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype or "auto", output_loading_info=True, **kwargs
        )
        if loading["missing_keys"]:
            raise LadderError(f"The family is damaged: it lacks {min(loading['missing_keys'])}.")
        model.name_or_path = model.config.name_or_path = stored.source.name
        return model

    if runtime == "sparse":
        # Stand-ins that take no memory, already in the dtype that from_pretrained would convert them to. Each has its
        # own value, since from_pretrained ties a head to embeddings that are equal to it.
        held_in, stand_ins = dtype or _named_dtype(config.dtype) or torch.float32, {}
        for number, name in enumerate([*(rungs.quantized - rungs.shapes.keys()), *rungs.shapes]):
            stand_ins[name] = torch.tensor(number, dtype=held_in).expand(rungs.shape(rung, name))
        device = sparse_device(kwargs.pop("device_map", None))
        model = build(stand_ins)
        attachment = SparseAttachment(model, rungs, rung, stored.report, tokenizer, device)
        model.to(device).ladder = Ladder(attachment)
        release_freed_memory()
        return model
    model = build({})
    original = stored.original()
    # What `save_pretrained` undoes. transformers has just noted that the family's names needed no conversion.
    model._weight_conversions = None
    if original is not None and original.tensor_names:
        with suppress(UnknownConversions):  # it then undoes those that are usual for the type
            model._weight_conversions = NameMap(model, original.tensor_names).conversions
    source_repo = None if stored.source.is_local else stored.source.name
    model.ladder = Ladder(Attachment(model, rungs, rung, stored.report, tokenizer, original, source_repo))
    if not any(parameter.is_meta for parameter in model.parameters()):  # as those offloaded to a disk are
        attached(model).note_unchanged()
    return model


def _named_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """Read a dtype. None stands for the checkpoint's own."""
    if dtype is None or dtype == "auto":
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise LadderError(f"{dtype!r} is not a dtype: write 'float32', 'bfloat16' or 'float16'.")
    return found


def _verify(skeleton: PreTrainedModel, rungs: Family, rung: RungName, base: Tensors) -> None:
    """Check the tensors against the config, since from_pretrained would allocate whatever the files lack."""
    expected = skeleton.state_dict(keep_vars=True)
    verify_shapes(rungs.shapes, expected)

    # Another version of transformers may have dropped a buffer, so only the tensors that it knows are compared.
    known = {name: tuple(tensor.shape) for name, tensor in base.items() if name in expected}
    known |= {name: rungs.shape(rung, name) for name in rungs.overrides}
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
