"""Running a model to score it on a corpus, by itself or beside the dense model."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.data.self_written.author import held_out_sequences
from hf_ladder.errors import LadderError
from hf_ladder.evaluation.corpora import Corpus
from hf_ladder.family.entries import LossRow, ScoreRow
from hf_ladder.losses.comparison import Predictions
from hf_ladder.losses.heads import find_head
from hf_ladder.losses.held_out import HeldOut
from hf_ladder.losses.scores import score_positions
from hf_ladder.models.forward import run_to_head
from hf_ladder.models.modes import borrowed, without_side_effects
from hf_ladder.models.placement import head_device, input_device, real_tensors
from hf_ladder.utils.distributed import ALONE
from hf_ladder.utils.linalg import fast_matmuls

#: Tokens in a batch by default. More keep a GPU busier, but take more memory.
_BATCH_TOKENS = 2048


@contextmanager
def scoring_mode(model: PreTrainedModel) -> Iterator[None]:
    """Have a model ready to score: in its own dtype, but for float16 on a CPU, which is emulated and far too slow."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.is_cpu and tensor.dtype == torch.float16 else tensor

    with borrowed(model, convert), without_side_effects(model), fast_matmuls(head_device(model)):
        yield


class DensePredictions:
    """The dense model's predictions, as its head's inputs, so that it need not stay in memory beside `model`.

    Make and fill this while `dense` is in its `scoring_mode`.
    """

    def __init__(self, dense: PreTrainedModel, model: PreTrainedModel) -> None:
        #: None if `model` has the same head, which spares a GPU from holding two.
        self.head = None if _have_same_head(dense, model) else find_head(dense)
        #: For each corpus by name, those of each batch, on the CPU.
        self.hidden: dict[str, list[Tensor]] = defaultdict(list)
        self._held_out: HeldOut | None = None

    def write_held_out(self, dense: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        """Have the dense model write text of each kind, and keep its predictions on that too."""
        kinds = held_out_sequences(dense, tokenizer)
        self._held_out = HeldOut(kinds, partial(_head_inputs, dense), _BATCH_TOKENS, ALONE, head_device(dense))

    def held_out_kl(self, model: PreTrainedModel) -> dict[str, float]:
        assert self._held_out is not None
        head = find_head(model)
        return self._held_out.measure(lambda ids: Predictions(head, _head_inputs(model, ids)), self.head or head)


def corpus_scores(
    model: PreTrainedModel,
    scored: ScoreRow,
    corpus: Corpus,
    batch_size: int | None,
    dense: DensePredictions | None = None,
    keep: list[Tensor] | None = None,
) -> LossRow:
    """The loss and, beside the `dense` model, the KL from it. The head's inputs are appended to `keep`."""
    length, device, head = corpus.sequences.ids.shape[1], head_device(model), find_head(model)
    default = 1 if device.type == "cpu" else max(1, _BATCH_TOKENS // length)
    parts = []
    for index, batch in enumerate(corpus.batches(batch_size or default)):
        hidden = _head_inputs(model, batch.ids)
        wanted = Predictions(dense.head or head, dense.hidden[corpus.name][index].to(device)) if dense else None
        parts.append(score_positions(Predictions(head, hidden), batch.to(device), wanted))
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
        sha256=corpus.sequences.digest,
    )
    if dense is not None:
        divergences = torch.cat([part.kl for part in parts]).clamp_(min=0)  # rounding can give a little less
        row["kl"] = divergences.mean().item()
        row["worst_kl"] = divergences.max().item()
        row["same_top_token"] = torch.cat([part.same_top_token for part in parts]).mean().item()
    return row


def _head_inputs(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return run_to_head(model, ids.to(input_device(model))).hidden.to(head_device(model))


def _have_same_head(dense: PreTrainedModel, model: PreTrainedModel) -> bool:
    theirs, ours = (real_tensors(each.get_output_embeddings()) for each in (dense, model))
    is_same = theirs.keys() == ours.keys() and all(
        torch.equal(tensor.cpu(), ours[name].to("cpu", tensor.dtype)) for name, tensor in theirs.items()
    )
    return is_same and type(dense) is type(model)
