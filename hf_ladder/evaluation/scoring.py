"""Running a model to score it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..access.borrowing import evaluation_mode, swapped_data
from ..errors import LadderError
from ..linalg import quick_products
from .corpora import Corpus

_BATCH_TOKENS = 2048
_CHUNK_LOGITS = 1 << 22


@contextmanager
def scoring_mode(model: PreTrainedModel) -> Iterator[None]:
    """In the model's own dtype, but for float16 on a CPU, which is emulated and far too slow."""
    tensors = chain(model.parameters(), model.buffers())
    swaps = [(each, each.device, torch.float32) for each in tensors if each.is_cpu and each.dtype == torch.float16]
    with swapped_data(swaps), evaluation_mode(model), quick_products(model.device):
        yield


def label_log_probabilities(logits: Tensor | tuple[Tensor, ...], labels: Tensor) -> Tensor:
    """For Trainer's `preprocess_logits_for_metrics`: at each position but the first, the label's log-probability."""
    scores = logits[0] if isinstance(logits, tuple) else logits
    result = torch.zeros(labels.shape, device=scores.device)
    step = max(1, _CHUNK_LOGITS // scores.shape[-1])
    for row, wanted, found in zip(scores[:, :-1], labels[:, 1:].to(scores.device), result[:, 1:], strict=True):
        for part, ids, out in zip(row.split(step), wanted.split(step), found.split(step), strict=True):
            out -= torch.nn.functional.cross_entropy(part.float(), ids, reduction="none")
    return result


def corpus_loss(model: PreTrainedModel, corpus: Corpus, batch_size: int | None) -> dict[str, Any]:
    total, length = 0.0, corpus.windows.shape[1]
    default = 1 if model.device.type == "cpu" else max(1, _BATCH_TOKENS // length)
    for batch in corpus.windows.to(model.device).split(batch_size or default):
        total -= label_log_probabilities(model(input_ids=batch, use_cache=False)[0], batch).double().sum().item()
    if not math.isfinite(total):
        raise LadderError(f"The loss on {corpus.name} is not finite. If the model is float16, load it in bfloat16.")
    tokens = corpus.windows[:, 1:].numel()
    scores = {"loss": total / tokens, "perplexity": math.exp(min(total / tokens, 700))}
    return {"data": corpus.name, **scores, "tokens": tokens, "seq_len": length}
