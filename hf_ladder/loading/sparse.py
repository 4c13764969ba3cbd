"""A family attached to a model that holds its targets compressed, as `runtime="sparse"` loads it."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.attachment import Attachment
from hf_ladder.errors import INFERENCE_ONLY, LadderError, require_extra
from hf_ladder.family.entries import Report
from hf_ladder.family.family import Family
from hf_ladder.models.targets import Target
from hf_ladder.rung_names import RungName
from hf_ladder.runtime.building import build_parts
from hf_ladder.runtime.compressed import Compressed
from hf_ladder.runtime.fused import forget_steps, fuse_blocks
from hf_ladder.runtime.size import held_bytes
from hf_ladder.runtime.weights import Weight
from hf_ladder.utils.heap import release_freed_memory

DeviceMap = str | int | torch.device | dict[str, str | int | torch.device] | None


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise LadderError(INFERENCE_ONLY)


def _stay_tied(*args: object, **kwargs: object) -> None:
    """What should be tied shares one compressed matrix already. transformers can tie only parameters."""


class SparseAttachment(Attachment):
    """Making one puts compressed matrices in the place of the model's targets. `select` fills them anew."""

    is_compressed = True

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        rung: RungName,
        report: Report,
        tokenizer: PreTrainedTokenizerBase | None,
        device: torch.device,
    ) -> None:
        super().__init__(model, family, rung, report, tokenizer)
        self._compressed: dict[str, Compressed] = {}
        targets = super()._targets()
        # Their shapes and layouts, which the model no longer shows once they are compressed.
        self._layouts = [replace(each, parameter=nn.Parameter(each.parameter.to("meta"))) for each in targets]
        for target in targets:
            compressed = Compressed(target.parameter.shape, target.transposed, target.experts)
            compressed.hold(build_parts(family, rung, target.name, compressed, device, target.dtype), target.dtype)
            self._compressed[target.name] = compressed
        _swap_in(model, {id(target.parameter): self._compressed[target.name] for target in targets})
        if missing := {*family.shapes, *family.quantized} - self._compressed.keys():
            raise LadderError(f"The family compresses {min(missing)}, which is not a matrix of the model's blocks.")
        if any(compressed.experts for compressed in self._compressed.values()):
            model.set_experts_implementation("eager")  # the others take all the experts as one dense tensor
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                module.save_pretrained = _refuse
                _keep_a_parameter(module, self._compressed[targets[0].name].like)
        if family.quantized or self._compressed.keys() & set(model.all_tied_weights_keys.values()):
            model.tie_weights = _stay_tied
        fuse_blocks(model)

    def _write(self, rung: RungName) -> None:
        super()._write(rung)
        forget_steps(self.model)
        for name, compressed in self._compressed.items():
            like = compressed.like
            compressed.hold(build_parts(self.family, rung, name, compressed, like.device, like.dtype), like.dtype)
        release_freed_memory()

    def _targets(self) -> list[Target]:
        dtypes = {name: compressed.like.dtype for name, compressed in self._compressed.items()}
        return [replace(target, dtype=dtypes[target.name]) for target in self._layouts]

    def _dense_bytes(self) -> int:
        others = held_bytes(self.model) - sum(map(held_bytes, self._compressed.values()))
        return others + sum(target.size * target.dtype.itemsize for target in self._targets())

    def _names_in(self, model: nn.Module) -> tuple[str, ...]:
        if model is not self.model:
            return self.family.names
        return tuple(name for name in self.family.overrides if name not in self._compressed)


def sparse_device(device_map: DeviceMap) -> torch.device:
    place = device_map.get("", device_map) if isinstance(device_map, dict) and len(device_map) == 1 else device_map
    if place == "auto":
        place = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(place, dict) or place in ("balanced", "balanced_low_0", "sequential"):
        raise LadderError('runtime="sparse" runs on one device: give device_map one, such as "cpu" or "cuda".')
    device = torch.device("cpu" if place is None else place)
    if device.type == "cpu":
        _import_kernels()
    elif device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise LadderError(f"There is no device {device} here.")
    return device


def _import_kernels() -> None:
    """Now, and not on first use: that also prepares for a fork, which may come before it."""
    require_extra("numba")
    try:
        import_module("hf_ladder.runtime.kernels.threads")
    except RuntimeError as error:
        raise LadderError(f"Numba needs a folder that it can write to: name one in NUMBA_CACHE_DIR. {error}") from error


def _swap_in(model: nn.Module, by_parameter_id: Mapping[int, Compressed]) -> None:
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if compressed := by_parameter_id.get(id(parameter)):
                delattr(module, name)
                module.add_module(f"{name}_compressed", compressed)
                setattr(module, name, Weight.of(compressed))


def _keep_a_parameter(model: PreTrainedModel, like: torch.Tensor) -> None:
    """transformers reads a model's device and dtype from its first parameter. If none is left, give it an empty one."""
    if next(model.parameters(), None) is None:
        model.placement = nn.Parameter(torch.empty_like(like), requires_grad=False)
