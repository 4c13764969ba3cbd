"""Decoding a token of a Llama-like block in two kernel calls, on a CPU.

The block's own code makes about sixty small torch calls, which take longer than its compressed products do. That code
still runs for prompts, and whenever the block or its arguments are not the plain ones that the kernels stand for.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from hf_ladder.runtime.watch import Watch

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


def forget_steps(model: PreTrainedModel) -> None:
    """They would keep a rung's matrices in memory beside the next rung's."""
    for module in model.modules():
        if isinstance(fused := vars(module).get("forward"), FusedBlock):
            fused.watch = fused.step = None


class FusedBlock:
    """Stands in for a block's `forward`."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._stock_types = [type(module) for module in block.modules()]
        self.watch: Watch | None = None
        self.step: Step | None = None

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and not args and _is_a_step(hidden_states, kwargs):
            step, cache = self._current_step(), kwargs.get("cache", kwargs.get("past_key_values"))
            if step and type(cache) is DynamicCache:
                cosines, sines = kwargs["position_embeddings"]
                if step.fits(hidden_states, cosines, sines):
                    return step(hidden_states, cosines, sines, kwargs.get("attention_mask"), cache)
        return type(self._block).forward(self._block, hidden_states, *args, **kwargs)

    def _current_step(self) -> "Step | None":
        if self.watch is None or self.watch.has_changed():
            from hf_ladder.runtime.step import Step  # Numba is optional

            is_stock = [type(module) for module in self._block.modules()] == self._stock_types
            self.step = Step.of(self._block) if is_stock else None
            self.watch = Watch(self._block)
        return None if self.watch.is_intercepted() else self.step

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"watch": None, "step": None}  # they hold addresses


def _is_a_step(hidden: Tensor, options: dict[str, Any]) -> bool:
    if not hidden.is_cpu or hidden.shape[1:-1] != (1,) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    mask = options.get("attention_mask")
    if mask is not None and (type(mask) is not Tensor or mask.shape[1:-1] != (1, 1)):  # as flex attention's is
        return False
    # `generate` also passes options such as output_attentions=False.
    return all(options[name] is None or options[name] is False for name in options.keys() - _KNOWN_ARGUMENTS)
