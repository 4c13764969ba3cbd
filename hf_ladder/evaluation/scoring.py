"""Running a model to score it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.self_written.author import held_out_rows
from hf_ladder.errors import LadderError
from hf_ladder.evaluation.corpora import Corpus
from hf_ladder.family.entries import LossRow, ScoreRow
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import Head, find_head
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.scores import score_positions
from hf_ladder.models.forward import run_to_head
from hf_ladder.models.modes import borrowed, without_side_effects
from hf_ladder.models.placement import head_device, input_device, real_tensors
from hf_ladder.utils.distributed import ALONE
from hf_ladder.utils.linalg import fast_matmuls

_BATCH_TOKENS = 2048


@contextmanager
def scoring_mode(model: PreTrainedModel) -> Iterator[None]:
    """In the model's own dtype, but for float16 on a CPU, which is emulated and far too slow."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.is_cpu and tensor.dtype == torch.float16 else tensor

    with borrowed(model, convert), without_side_effects(model), fast_matmuls(head_device(model)):
        yield


@dataclass(frozen=True)
class DensePredictions:
    """The dense model's, as the inputs of its head: for each corpus by name, those of each batch, on the CPU."""

    #: None if the model to be scored has the same head, which spares a GPU from holding two.
    head: Head | None
    hidden: dict[str, list[Tensor]]


def corpus_scores(
    model: PreTrainedModel,
    scored: ScoreRow,
    corpus: Corpus,
    batch_size: int | None,
    dense: DensePredictions | None = None,
    keep: list[Tensor] | None = None,
) -> LossRow:
    """The loss and, beside the `dense` model, the KL from it. The head's inputs are appended to `keep`."""
    length, device, head = corpus.rows.ids.shape[1], head_device(model), find_head(model)
    default = 1 if device.type == "cpu" else max(1, _BATCH_TOKENS // length)
    parts = []
    for index, rows in enumerate(corpus.batches(batch_size or default)):
        hidden = _head_inputs(model, rows.ids)
        wanted = Predictions(dense.head or head, dense.hidden[corpus.name][index].to(device)) if dense else None
        parts.append(score_positions(Predictions(head, hidden), rows.to(device), wanted))
        if keep is not None:
            keep.append(hidden.cpu())
    losses = torch.cat([part.loss for part in parts])
    loss = losses.mean().item()
    if not math.isfinite(loss):
        raise LadderError(f"The loss on {corpus.name} is not finite. If the model is float16, load it in bfloat16.")
    row = LossRow(
        **scored,
        data=corpus.name,
        loss=loss,
        perplexity=math.exp(min(loss, 700)),  # past that, a float overflows
        tokens=len(losses),
        seq_len=length,
        chat=corpus.is_chat,
        sha256=corpus.rows.digest,
    )
    if dense is not None:
        divergences = torch.cat([part.kl for part in parts]).clamp_(min=0)  # rounding can give a little less
        row["kl"] = divergences.mean().item()
        row["worst_kl"] = divergences.max().item()
        row["same_top_token"] = torch.cat([part.same_top_token for part in parts]).mean().item()
    return row


def held_out_predictions(dense: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> HeldOut:
    device, kinds = head_device(dense), held_out_rows(dense, tokenizer)
    return HeldOut(kinds, lambda ids: _head_inputs(dense, ids), _BATCH_TOKENS, ALONE, device)


def held_out_divergences(model: PreTrainedModel, held_out: HeldOut, dense: DensePredictions) -> dict[str, float]:
    head = find_head(model)
    return held_out.measure(lambda ids: Predictions(head, _head_inputs(model, ids)), dense.head or head)


def _head_inputs(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return run_to_head(model, ids.to(input_device(model))).hidden.to(head_device(model))


def dense_head(dense: PreTrainedModel, model: PreTrainedModel) -> Head | None:
    """Call this while `dense` is in its `scoring_mode`."""
    theirs, ours = (real_tensors(each.get_output_embeddings()) for each in (dense, model))
    is_same = theirs.keys() == ours.keys() and all(
        torch.equal(tensor.cpu(), ours[name].to("cpu", tensor.dtype)) for name, tensor in theirs.items()
    )
    return None if is_same and type(dense) is type(model) else find_head(dense)
