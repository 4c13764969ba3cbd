"""Models with the published shapes of large ones, and random weights: enough for speed and memory."""

from typing import Any

from transformers import Gemma2Config, GPTNeoXConfig, LlamaConfig, Phi3Config, Qwen3MoeConfig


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
    "two 1B blocks": llama(2048, 8192, 2, 32, 8, 512, tie_word_embeddings=True),
    # Three of Llama-3.2-1B's blocks, with a small vocabulary. At 90% they still exceed a 32 MB cache.
    "1B blocks": llama(2048, 8192, 3, 32, 8, 512, tie_word_embeddings=True),
    # Four, so that even at 2 bits they are twice such a cache.
    "four 1B blocks": llama(2048, 8192, 4, 32, 8, 512, tie_word_embeddings=True),
    # Eight, so that the driver's share of a GPU is small beside them.
    "eight 1B blocks": llama(2048, 8192, 8, 32, 8, 512, tie_word_embeddings=True),
    # No width is a multiple of 64, and the blocks are not Llama's.
    "odd widths": GPTNeoXConfig(
        hidden_size=1500,
        intermediate_size=6010,
        num_hidden_layers=5,
        num_attention_heads=15,
        vocab_size=1001,
        dtype="bfloat16",
    ),
    # Three that the simulated GPU can run in minutes: a deep one, one with a large vocabulary, and one with experts.
    "small deep": llama(256, 896, 12, 8, 2, 1024),
    "small wordy": GPTNeoXConfig(
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=3,
        num_attention_heads=6,
        vocab_size=12000,
        dtype="float16",
    ),
    "small experts": Qwen3MoeConfig(
        hidden_size=256,
        moe_intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        vocab_size=1024,
        dtype="bfloat16",
    ),
    # A fourth, with capped logits and four norms in a block.
    "small capped": Gemma2Config(
        hidden_size=320,
        intermediate_size=1280,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=96,
        vocab_size=3000,
        dtype="bfloat16",
    ),
    # A fifth, with fused projections, which the estimator was not fitted to.
    "small fused": Phi3Config(
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=6,
        num_attention_heads=6,
        vocab_size=4000,
        pad_token_id=0,
        eos_token_id=2,
        dtype="bfloat16",
    ),
    # Qwen3-30B-A3B's experts, but 16 in a block in place of 128, of which a token takes 4.
    "experts": Qwen3MoeConfig(
        hidden_size=2048,
        moe_intermediate_size=768,
        num_hidden_layers=2,
        num_experts=16,
        num_experts_per_tok=4,
        vocab_size=512,
        dtype="bfloat16",
    ),
}
