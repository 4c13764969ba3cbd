"""A model's loss on some text and its KL from the dense model there, position by position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_ladder.data.sequences import Sequences
from hf_ladder.losses.comparison import Predictions, chunks
from hf_ladder.losses.heads import NoHead

#: What transformers calls a label that does not count.
IGNORED = -100


@dataclass(frozen=True)
class Scores:
    """One value for each position that counts. Without the dense model's predictions, only `loss` is measured."""

    loss: Tensor
    kl: Tensor
    same_top_token: Tensor


def counted_positions(is_prompt: Tensor) -> Tensor:
    """True where a next token follows that is not part of a prompt."""
    return torch.nn.functional.pad(~is_prompt[:, 1:], (0, 1))


def score_positions(predicted: Predictions, sequences: Sequences, dense: Predictions | None = None) -> Scores:
    counted = counted_positions(sequences.is_prompt)
    labels = sequences.ids.roll(-1, 1)[counted]
    loss, kl, same = torch.zeros(3, len(labels), dtype=torch.float64, device=labels.device)
    for chunk in chunks(predicted.at(counted), None if dense is None else dense.at(counted)):
        loss[chunk.positions] = chunk.log_loss(labels[chunk.positions])
        if dense is not None:
            kl[chunk.positions] = chunk.kl()
            same[chunk.positions] = chunk.has_same_top_token()
    return Scores(loss, kl, same)


def label_log_probabilities(logits: Tensor | tuple[Tensor, ...], labels: Tensor) -> Tensor:
    """For Trainer's `preprocess_logits_for_metrics`: at each position but the first, the label's log-probability."""
    scores = logits[0] if isinstance(logits, tuple) else logits
    labels = labels.to(scores.device)
    has_label = labels != IGNORED
    result = torch.zeros(labels.shape, device=scores.device)
    for number in range(len(labels)):
        next_tokens = labels[number, 1:].clamp(min=0)
        for chunk in chunks(Predictions(NoHead(scores.shape[-1]), scores[number, :-1])):
            result[number, 1:][chunk.positions] = -chunk.log_loss(next_tokens[chunk.positions])
    return result.masked_fill_(~has_label, 0)
