"""Loading by name whatever is there: a family, or a plain checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import CONFIG_NAME, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.family.reader import StoredFamily, is_family
from hf_ladder.loading.rungs import USE_KERNELS, load_ladder
from hf_ladder.models.checkpoint_files import cached_folder
from hf_ladder.models.checks import check_checkpoint
from hf_ladder.rung_names import RungName
from hf_ladder.utils.hub_source import Name, Source, is_local_path


@dataclass(frozen=True)
class LoadOptions:
    #: "cpu", "cuda", "cuda:N", or "auto" for a device map. By default, a GPU if there is one.
    device: str | None = None
    dtype: torch.dtype | str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    #: With "auto", the most bytes of weights for each GPU's number and for "cpu".
    max_memory: Mapping[int | str, int] | None = None
    #: In the place of `device`, where each module goes.
    device_map: Mapping[str, int | str] | None = None


def load_config(name: Name, options: LoadOptions) -> PreTrainedConfig:
    """Also refuses a model that cannot be pruned, before its weights are downloaded."""
    Source(name, revision=options.revision).fetch(CONFIG_NAME)
    if is_family(name, options.revision):
        StoredFamily(name, revision=options.revision).fetch_metadata()
    with _loading(name):
        config = AutoConfig.from_pretrained(
            name, revision=options.revision, trust_remote_code=options.trust_remote_code
        )
    check_checkpoint(config)
    return config


def load_model(name: Name, options: LoadOptions, rung: RungName | None = None) -> PreTrainedModel:
    """Load a plain checkpoint, or a family on `rung`. That is by default its last, from which pruning goes on."""
    keywords: dict[str, Any] = {
        "device_map": dict(options.device_map) if options.device_map else usable_device(options.device),
        "dtype": options.dtype,
        "revision": options.revision,
        "trust_remote_code": options.trust_remote_code,
    }
    if options.device == "auto" and options.max_memory:
        keywords["max_memory"] = dict(options.max_memory)
    if is_family(name, options.revision):
        last = list(StoredFamily(name, revision=options.revision).rungs)[-1]
        return load_ladder(name, last if rung is None else rung, runtime="dense", max_size=None, **keywords)
    if rung is not None:
        raise LadderError(f"{name} is not a family, so it has no rung {rung} to go on from.")
    load_config(name, options)
    with _loading(name):
        model, loading = AutoModelForCausalLM.from_pretrained(
            name, use_kernels=USE_KERNELS, output_loading_info=True, **keywords
        )
    if loading["missing_keys"]:  # transformers would fill them with random values
        raise LadderError(f"{name} is not a whole causal language model: it lacks {min(loading['missing_keys'])}.")
    if options.revision and not is_local_path(name) and (folder := cached_folder(str(name), options.revision)):
        model.base_commit = folder.name  # for `loaded_commit`, since two commits may have the same weights
    return model


@contextmanager
def _loading(name: Name) -> Iterator[None]:
    try:
        yield
    except (ValueError, SafetensorError) as error:
        raise LadderError(f"Cannot load {name}: {str(error).splitlines()[0]}") from error


def usable_device(name: str | None) -> torch.device | str:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cuda", *gpus, "auto", "cpu"] if gpus else ["cpu", "auto"]
    if name is not None and name not in available:
        raise LadderError(f"There is no device {name!r} here, only {', '.join(available)}.")
    return "auto" if name == "auto" else torch.device(name or available[0])
