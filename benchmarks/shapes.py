"""Models with the published shapes of large ones, and random weights: enough for speed and memory."""

from typing import Any

from transformers import LlamaConfig


def llama(
    hidden: int, inner: int, blocks: int, heads: int, key_heads: int, vocabulary: int, **more: Any
) -> LlamaConfig:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": blocks, "vocab_size": vocabulary}
    return LlamaConfig(num_attention_heads=heads, num_key_value_heads=key_heads, dtype="bfloat16", **sizes | more)


SHAPES = {
    "0.1B": llama(768, 2048, 10, 12, 4, 32000),
    # TinyLlama-1.1B
    "1.1B": llama(2048, 5632, 22, 32, 4, 32000),
    # Llama-3.1
    "8B": llama(4096, 14336, 32, 32, 8, 128256),
    "70B": llama(8192, 28672, 80, 64, 8, 128256),
    # Three of Llama-3.2-1B's blocks, with a small vocabulary. At 90% they still exceed a 32 MB cache.
    "1B blocks": llama(2048, 8192, 3, 32, 8, 512, tie_word_embeddings=True),
}
