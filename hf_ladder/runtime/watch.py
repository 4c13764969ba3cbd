"""Telling whether a block is still the one that its fused kernels stand for."""

import operator
import sys
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn.modules import module as torch_modules
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_ladder.runtime.compressed import Compressed

#: Those of the block's source file that the kernels do the work of.
_FUNCTIONS = ("apply_rotary_pos_emb", "eager_attention_forward")


class Watch:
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
        source = vars(sys.modules[type(block).__module__])
        places += [(source, name) for name in _FUNCTIONS]
        self._classes = list(dict.fromkeys(map(type, (block, *layers))))
        self._code = self._current_code()
        functions = [*self._code, *map(source.get, _FUNCTIONS)]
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
