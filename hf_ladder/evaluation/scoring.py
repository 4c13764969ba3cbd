"""Running a model to score it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.errors import LadderError
from hf_ladder.evaluation.corpora import Corpus
from hf_ladder.losses.heads import Head, find_head, run_to_head
from hf_ladder.losses.held_out import HeldOut, Predictions, score_positions
from hf_ladder.losses.objective import Reference
from hf_ladder.models.modes import evaluation_mode, swapped_data, without_hub_kernels
from hf_ladder.models.placement import head_device, input_device, real_tensors
from hf_ladder.pruning.run_rows import held_out_rows
from hf_ladder.utils.distributed import ALONE
from hf_ladder.utils.linalg import quick_products

_BATCH_TOKENS = 2048
_CHUNK_LOGITS = 1 << 22
_SCORES = ("loss", "kl", "same_top_token")


@contextmanager
def scoring_mode(model: PreTrainedModel) -> Iterator[None]:
    """In the model's own dtype, but for float16 on a CPU, which is emulated and far too slow."""
    tensors = chain(model.parameters(), model.buffers())
    swaps = [(each, each.device, torch.float32) for each in tensors if each.is_cpu and each.dtype == torch.float16]
    with without_hub_kernels(model), swapped_data(swaps), evaluation_mode(model), quick_products(head_device(model)):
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


@dataclass(frozen=True)
class DensePredictions:
    """The dense model's, as the inputs of its head: for each corpus by name, those of each batch, on the CPU."""

    #: None if the model to be scored has the same head, which spares a GPU from holding two.
    head: Head | None
    hidden: dict[str, list[Tensor]]


def corpus_scores(
    model: PreTrainedModel,
    corpus: Corpus,
    batch_size: int | None,
    dense: DensePredictions | None = None,
    keep: list[Tensor] | None = None,
) -> dict[str, Any]:
    """The loss and, beside the `dense` model, the KL from it. The head's inputs are appended to `keep`."""
    length, device, head = corpus.rows.ids.shape[1], head_device(model), find_head(model)
    default = 1 if device.type == "cpu" else max(1, _BATCH_TOKENS // length)
    parts = []
    for index, rows in enumerate(corpus.batches(batch_size or default)):
        hidden = _head_inputs(model, rows.ids)
        reference = Reference(dense.head or head, dense.hidden[corpus.name][index].to(device)) if dense else None
        parts.append(score_positions(Predictions(head, hidden), rows.to(device), reference))
        if keep is not None:
            keep.append(hidden.cpu())
    losses, divergences, same = (torch.cat([getattr(part, name) for part in parts]) for name in _SCORES)
    loss = losses.mean().item()
    if not math.isfinite(loss):
        raise LadderError(f"The loss on {corpus.name} is not finite. If the model is float16, load it in bfloat16.")
    scores = {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": len(losses), "seq_len": length}
    if dense is not None:
        divergences.clamp_(min=0)  # rounding can give a little less
        scores |= {"kl": divergences.mean().item(), "worst_kl": divergences.max().item()}
        scores["same_top_token"] = same.mean().item()
    return {"data": corpus.name, **scores, "chat": corpus.is_chat, "sha256": corpus.rows.digest}


def held_out_predictions(dense: PreTrainedModel, tokenizer: Any) -> HeldOut:
    device, kinds = head_device(dense), held_out_rows(dense, tokenizer, ALONE, None)
    return HeldOut(kinds, lambda ids: _head_inputs(dense, ids), _BATCH_TOKENS, ALONE, device)


def held_out_divergences(model: PreTrainedModel, held_out: HeldOut, dense: DensePredictions) -> dict[str, float]:
    head = find_head(model)
    return held_out.measure(lambda ids: Predictions(head, _head_inputs(model, ids)), dense.head or head)


def _head_inputs(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return run_to_head(model, ids.to(input_device(model)))[0].to(head_device(model))


def dense_head(dense: PreTrainedModel, model: PreTrainedModel) -> Head | None:
    """Call this while `dense` is in its `scoring_mode`."""
    theirs, ours = (real_tensors(each.get_output_embeddings()) for each in (dense, model))
    is_same = theirs.keys() == ours.keys() and all(
        torch.equal(tensor.cpu(), ours[name].to("cpu", tensor.dtype)) for name, tensor in theirs.items()
    )
    return None if is_same and type(dense) is type(model) else find_head(dense)
