"""Decoding a token of a Llama-like block in two kernel calls, on a CPU.

The block's own code makes about sixty small torch calls, which take longer than its compressed products do. That code
still runs for prompts, and whenever the block or its arguments are not the plain ones that the kernels stand for.
"""

import operator
import sys
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_ladder.runtime.compressed import Compressed

if TYPE_CHECKING:
    from hf_ladder.runtime.step import Step

_BLOCKS = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}DecoderLayer"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
#: transformers' versions differ in what they call the cache.
_CACHE_NAMES = ("cache", "past_key_values")
_KNOWN_ARGUMENTS = {"attention_mask", "position_embeddings", "position_ids", "use_cache", *_CACHE_NAMES}


def fuse_blocks(model: PreTrainedModel) -> None:
    for module in model.modules():
        is_known = f"{type(module).__module__}.{type(module).__name__}" in _BLOCKS
        if is_known and module.mlp.config.hidden_act == "silu" and "forward" not in vars(module):
            module.forward = FusedBlock(module)


class FusedBlock:
    """Stands in for a block's `forward`."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._stock_types = [type(module) for module in block.modules()]
        self._watch: _Watch | None = None
        self._step: Step | None = None

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and not args and _is_a_step(hidden_states, kwargs):
            step, cache = self._current_step(), kwargs.get("cache", kwargs.get("past_key_values"))
            if step and type(cache) is DynamicCache:
                cosines, sines = kwargs["position_embeddings"]
                if step.fits(hidden_states, cosines, sines):
                    return step(hidden_states, cosines, sines, kwargs.get("attention_mask"), cache)
        return type(self._block).forward(self._block, hidden_states, *args, **kwargs)

    def _current_step(self) -> "Step | None":
        if self._watch is None or self._watch.has_changed():
            from hf_ladder.runtime.step import Step  # Numba is optional

            is_stock = [type(module) for module in self._block.modules()] == self._stock_types
            self._step = Step.of(self._block) if is_stock else None
            self._watch = _Watch(self._block)
        return None if self._watch.is_intercepted() else self._step

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_watch": None, "_step": None}  # they hold addresses


def _is_a_step(hidden: Tensor, options: dict[str, Any]) -> bool:
    if not hidden.is_cpu or hidden.shape[1:-1] != (1,) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    mask = options.get("attention_mask")
    if mask is not None and (type(mask) is not Tensor or mask.shape[1:-1] != (1, 1)):  # as flex attention's is
        return False
    # `generate` also passes such as output_attentions=False.
    return all(options[name] is None or options[name] is False for name in options.keys() - _KNOWN_ARGUMENTS)


class _Watch:
    """Notices what has been done to a block. It is asked for every token, so it keeps flat lists and loops in C."""

    def __init__(self, block: Any) -> None:
        attention = block.self_attn
        places = [(vars(block), "training"), (vars(attention.config), "_attn_implementation_internal")]
        places += [(vars(attention), name) for name in ("layer_idx", "scaling", "head_dim")]
        self._hooks = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
        self._tensors: list[Tensor] = list(block.parameters())
        layers = [module for module in block.modules() if module is not block and not isinstance(module, Compressed)]
        for module in block.modules():
            if isinstance(module, Compressed):
                places += [
                    (vars(module), "_buffers"),
                    (module._buffers, module.products.largest),
                    (module._buffers, "like"),
                ]
                self._tensors.append(module.products.largest_part)
            else:
                places += [(held, name) for held in (module._modules, module._parameters) for name in held]
        for layer in layers:
            places += [(vars(layer), name) for name in ("weight", "variance_epsilon") if name in vars(layer)]
            places.append((vars(layer), "forward"))
            self._hooks += [layer._forward_hooks, layer._forward_pre_hooks]
        places.append((vars(sys.modules[type(block).__module__]), "apply_rotary_pos_emb"))
        self._classes = list(dict.fromkeys(map(type, (block, *layers))))
        self._code = self._current_code()
        functions = [*self._code, dict.get(*places[-1])]
        self._is_patched = any("forward" in vars(layer) for layer in layers) or not all(map(_is_stock, functions))
        self._holders, self._names = zip(*places, strict=True)
        self._objects = list(map(dict.get, self._holders, self._names))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def has_changed(self) -> bool:
        """Whether a module, a setting, a function, a tensor or its memory has been replaced."""
        is_the_same = all(map(operator.is_, map(dict.get, self._holders, self._names), self._objects))
        addresses = list(map(Tensor.data_ptr, self._tensors))
        return not is_the_same or addresses != self._addresses or self._current_code() != self._code

    def is_intercepted(self) -> bool:
        """Whether a hook or a patch expects the block's modules to run."""
        return self._is_patched or any(self._hooks)

    def _current_code(self) -> list[object]:
        return [*map(operator.attrgetter("forward"), self._classes), ALL_ATTENTION_FUNCTIONS["sdpa"]]


def _is_stock(function: object) -> bool:
    """A wrapper takes on the `__module__` of what it wraps, but its globals show where it was written."""
    module = (
        function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else type(function).__module__
    )
    return module.partition(".")[0] in ("torch", "transformers", "kernels")
