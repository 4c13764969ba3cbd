"""Calibration text that the model writes itself."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from ...errors import LadderError
from ...seeds import keyed_uniforms
from ..borrowing import swapped_generation_config
from ..heads import draw
from ..ranks import Ranks
from ..statistics import require_finite

_ROWS_AT_ONCE = 32


def generate_rows(model: PreTrainedModel, tokenizer: Any, count: int, length: int, seed: int, ranks: Ranks) -> Tensor:
    """Plain samples from the start token. Rows run on past an end token, so none needs padding."""
    start = _start_token(model, tokenizer)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    rows, own = torch.zeros(count, length, dtype=torch.long), ranks.share(torch.arange(count))
    for numbers in own.split(_ROWS_AT_ONCE) if len(own) else ():
        uniforms = keyed_uniforms(seed, "generate", rows=numbers, length=length).to(model.device)
        prompt = (uniforms[:, :1] * vocabulary).long()
        if start is not None:
            prompt.fill_(start)
        rows[numbers] = _sample(model, prompt, uniforms).cpu()
    return ranks.sum(rows)


def _sample(model: PreTrainedModel, prompt: Tensor, uniforms: Tensor) -> Tensor:
    # The checkpoint's settings would fill any that are left open here: end tokens, penalties, beams.
    settings = GenerationConfig(max_new_tokens=uniforms.shape[1] - 1, use_cache=True)
    sampler = LogitsProcessorList([_KeyedSampler(uniforms)])
    try:
        with swapped_generation_config(model, settings):
            return model.generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=sampler)
    except (LadderError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, LookupError, ValueError, TypeError, AttributeError) as error:
        raise LadderError(f"The model fails to write its own text ({error!r}): give it data instead.") from error


class _KeyedSampler:
    """Makes greedy decoding pick a sample that is decided by the seed, the row and the position alone."""

    def __init__(self, uniforms: Tensor) -> None:
        self._uniforms = uniforms

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        probabilities = scores.softmax(-1)
        require_finite(probabilities, "The model's predictions")
        picks = draw(probabilities, self._uniforms[:, ids.shape[1]])
        return torch.zeros_like(scores).scatter_(1, picks[:, None], 1.0)


def _start_token(model: PreTrainedModel, tokenizer: Any) -> int | None:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    for kind in ("bos_token_id", "eos_token_id"):
        for holder in (tokenizer, model.generation_config, model.config.get_text_config()):
            token = getattr(holder, kind, None)
            if isinstance(token, int) and 0 <= token < vocabulary:
                return token
    return None
