"""Decoding a token of a Llama-like block in two kernel calls, on a CPU.

The block's own code makes about sixty small torch calls, which take longer than its compressed products do. That code
still runs for prompts, and whenever the block or its arguments are not the plain ones that the kernels stand for.
A block is recognised by its class's name, so its first token is decoded both ways, in case that code has changed.
"""

import copy
import logging
import operator
import sys
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.modules import module as torch_modules
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_ladder.runtime.compressed import Compressed

if TYPE_CHECKING:
    from hf_ladder.runtime.step import Step

logger = logging.getLogger(__name__)

_BLOCKS = {
    f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}DecoderLayer"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
_KNOWN_ARGUMENTS = {"attention_mask", "position_embeddings", "position_ids", "use_cache", "cache"}
#: How far the kernels may be from the block's own code, as a share of what the block adds to its input. They round
#: their inputs to 16 bits, which the first covers. The block rounds after each step, so it gets some of its dtype's ε.
_TOLERANCE, _EPSILONS = 0.005, 4

#: The functions of the block's source file that the kernels do the work of.
_FUNCTIONS = ("apply_rotary_pos_emb", "eager_attention_forward")


def fuse_blocks(model: PreTrainedModel) -> None:
    for module in model.modules():
        is_known = f"{type(module).__module__}.{type(module).__name__}" in _BLOCKS
        if is_known and module.mlp.config.hidden_act == "silu" and "forward" not in vars(module):
            module.forward = FusedBlock(module)


def forget_steps(model: PreTrainedModel) -> None:
    """Drop the blocks' kernels, which would keep a rung's matrices in memory beside the next rung's."""
    for module in model.modules():
        if isinstance(fused := vars(module).get("forward"), FusedBlock):
            fused.fusion = None


@dataclass
class _Fusion:
    """The kernels for a block as it was when `watch` was made."""

    watch: "Watch"
    #: None if the kernels cannot stand in for the block.
    step: "Step | None"
    is_verified: bool = False


class FusedBlock:
    """Stands in for a block's `forward`."""

    def __init__(self, block: Any) -> None:
        self._block = block
        self._stock_types = [type(module) for module in block.modules()]
        #: Another thread may drop this at any time, as `select` does, so each call reads it only once.
        self.fusion: _Fusion | None = None

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and not args and _is_a_step(hidden_states, kwargs):
            fusion, cache = self._current_fusion(), kwargs.get("cache")
            if (step := fusion.step) and type(cache) is DynamicCache and not fusion.watch.is_intercepted():
                cosines, sines = kwargs["position_embeddings"]
                if step.fits(hidden_states, cosines, sines):
                    if not fusion.is_verified:
                        return self._both_ways(fusion, step, hidden_states, cache, kwargs)
                    return step(hidden_states, cosines, sines, kwargs.get("attention_mask"), cache)
        return type(self._block).forward(self._block, hidden_states, *args, **kwargs)

    def _current_fusion(self) -> _Fusion:
        fusion = self.fusion
        if fusion is None or fusion.watch.has_changed():
            from hf_ladder.runtime.step import Step  # Numba is optional

            # The watch comes first, so that it notices a rung that is selected while the step is made.
            watch = Watch(self._block)
            is_stock = [type(module) for module in self._block.modules()] == self._stock_types
            fusion = self.fusion = _Fusion(watch, Step.of(self._block) if is_stock else None)
        return fusion

    def _both_ways(
        self, fusion: _Fusion, step: "Step", hidden: Tensor, cache: DynamicCache, options: dict[str, Any]
    ) -> Tensor:
        """Decode a token with the kernels and with the block's own code. If they differ, the kernels are given up."""
        block, number = self._block, self._block.self_attn.layer_idx
        # A token with nothing before it attends only to itself, so it would not show a fault in the attention.
        is_telling = bool(cache.get_seq_length(number) > 0)
        twin = copy.copy(cache)
        twin.layers = [copy.deepcopy(each) if place == number else each for place, each in enumerate(cache.layers)]
        with_twin = {name: twin if value is cache else value for name, value in options.items()}
        wanted = type(block).forward(block, hidden, **with_twin)
        cosines, sines = options["position_embeddings"]
        got = step(hidden, cosines, sines, options.get("attention_mask"), cache)
        if _agree(got, wanted, hidden):
            fusion.is_verified = is_telling
            return got
        if not fusion.watch.has_changed():  # or else the two have read different rungs
            logger.warning(
                "Block %d does not compute what its fused kernels do, so its own, slower code decodes it.", number
            )
        fusion.step, cache.layers[:] = None, twin.layers
        return wanted

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"fusion": None}  # it holds addresses


def _agree(got: Tensor, wanted: object, hidden: Tensor) -> bool:
    """Whether two outputs of a block for the input `hidden` differ by no more than rounding."""
    if not isinstance(wanted, Tensor) or (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return False
    epsilon = torch.finfo(got.dtype).eps
    got, wanted, hidden = got.float(), wanted.float(), hidden.float()
    # Adding to the input rounds twice, by an amount that goes with the sum and not with what is added.
    error = ((got - wanted).abs() - epsilon * torch.maximum(wanted.abs(), hidden.abs())).clamp(min=0)
    return bool(error.norm() <= (_TOLERANCE + _EPSILONS * epsilon) * (wanted - hidden).norm())


def _is_a_step(hidden: Tensor, options: dict[str, Any]) -> bool:
    if not hidden.is_cpu or hidden.shape[1:-1] != (1,) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    mask = options.get("attention_mask")
    if mask is not None and (type(mask) is not Tensor or mask.shape[1:-1] != (1, 1)):  # as flex attention's is
        return False
    # `generate` also passes options such as output_attentions=False.
    return all(options[name] is None or options[name] is False for name in options.keys() - _KNOWN_ARGUMENTS)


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
    """Whether a function is a library's own. A wrapper copies `__module__`, so this goes by its globals."""
    module = (
        function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else type(function).__module__
    )
    return module.partition(".")[0] in ("torch", "transformers", "kernels")
