"""One token's way through a Llama-like block: a kernel, transformers' cache, torch's attention, and a kernel."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from hf_ladder.runtime.kernels.block import Norm, after_attention, before_attention
from hf_ladder.runtime.kernels.cpu import CpuProducts
from hf_ladder.runtime.kernels.emitter import KINDS
from hf_ladder.runtime.kernels.threads import pool
from hf_ladder.runtime.weights import Weight, is_plain


class Step:
    """Decodes a token in one block. It has the addresses of its tensors, so it serves only until one is replaced."""

    def __init__(self, block: Any) -> None:
        attention, layers = block.self_attn, _layers(block)
        self._products = [layer.weight.source.products for layer in layers]  # they keep the tasks alive
        self._like, self._kind = layers[0].weight.source.like, KINDS[self._products[0].dtype]
        self._most_tokens = min(products.direct_tokens for products in self._products)
        tasks = tuple(products.task(layer.weight.rows) for products, layer in zip(self._products, layers, strict=True))
        biases = tuple(0 if layer.bias is None else layer.bias.data_ptr() for layer in layers)
        norms = tuple(map(_described, _norms(block)))
        self._before, self._after = (norms[:3], tasks[:3], biases[:3]), (norms[3], tasks[3:], biases[3:])
        self._hidden_size, self._head = layers[0].in_features, attention.head_dim
        self._heads, self._key_heads = (layer.out_features // self._head for layer in layers[:2])
        self._number, self._scale = attention.layer_idx, attention.scaling

    @classmethod
    def of(cls, block: Any) -> Self | None:
        """A block's step, or None unless the kernels can take all of its tensors."""
        weights, head = [layer.weight for layer in _layers(block)], block.self_attn.head_dim
        if block.training or any(type(weight) is not Weight for weight in weights):
            return None
        if block.self_attn.config._attn_implementation not in ("sdpa", "eager"):
            return None
        like = weights[0].source.like
        if any(type(each.source.products) is not CpuProducts or each.dtype != like.dtype for each in weights):
            return None
        sized = [(layer.bias, layer.out_features) for layer in _layers(block) if layer.bias is not None]
        norm_sizes = block.hidden_size, head, head, block.hidden_size
        sized += [(norm.weight, size) for norm, size in zip(_norms(block), norm_sizes, strict=True) if norm]
        return cls(block) if all(_can_be_read(tensor, like, (size,)) for tensor, size in sized) else None

    def fits(self, hidden: Tensor, cosines: Tensor, sines: Tensor) -> bool:
        tokens, like = hidden.shape[0], self._like
        angles = (tokens if cosines.shape[0] > 1 else 1, 1, self._head)
        return (
            0 < tokens <= self._most_tokens
            and _can_be_read(hidden, like, (tokens, 1, self._hidden_size))
            and _can_be_read(cosines, like, angles)
            and _can_be_read(sines, like, angles)
        )

    def __call__(
        self, hidden: Tensor, cosines: Tensor, sines: Tensor, mask: Tensor | None, cache: DynamicCache
    ) -> Tensor:
        tokens, head, key_heads, inputs = hidden.shape[0], self._head, self._key_heads, hidden.data_ptr()
        # The queries that share a key head are taken as that head's positions, so the cache need not be repeated.
        queries = hidden.new_empty((tokens, key_heads, self._heads // key_heads, head))
        keys = hidden.new_empty((tokens, key_heads, 1, head))
        values, outputs = torch.empty_like(keys), torch.empty_like(hidden)
        angles = cosines.data_ptr(), sines.data_ptr(), cosines.shape[0]
        written = queries.data_ptr(), keys.data_ptr(), values.data_ptr()
        with pool as threads:
            before_attention(
                self._kind, inputs, (tokens, self._hidden_size, head), *self._before, angles, written, threads
            )
        keys, values = cache.update(keys, values, self._number)
        attended = nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=self._scale
        ).contiguous()
        sizes = tokens, self._hidden_size, self._heads * head
        with pool as threads:
            after_attention(self._kind, inputs, attended.data_ptr(), sizes, *self._after, outputs.data_ptr(), threads)
        return outputs


def _layers(block: Any) -> list[Any]:
    attention, mlp = block.self_attn, block.mlp
    return [*(getattr(attention, f"{name}_proj") for name in "qkvo"), mlp.gate_proj, mlp.up_proj, mlp.down_proj]


def _norms(block: Any) -> list[Any]:
    of_heads = [getattr(block.self_attn, f"{name}_norm", None) for name in "qk"]
    return [block.input_layernorm, *of_heads, block.post_attention_layernorm]


def _described(norm: Any) -> Norm:
    return (0, 0.0) if norm is None else (norm.weight.data_ptr(), float(norm.variance_epsilon))


def _can_be_read(tensor: Tensor, like: Tensor, shape: tuple[int, ...]) -> bool:
    return is_plain(tensor, like) and tensor.shape == shape and tensor.is_contiguous()
