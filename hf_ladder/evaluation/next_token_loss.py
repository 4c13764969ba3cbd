"""A metric for `evaluate.load`, which copies this file elsewhere: it can import nothing from its package."""

import math

import datasets
import evaluate

_IGNORED = -100
_INPUTS = """
Args:
    predictions: for each sequence, the log-probability of the label at each position, as
        `hf_ladder.label_log_probabilities` gives it.
    references: the labels, not shifted, with -100 where there is none.
    dense_loss: optional; the dense model's loss on the same sequences.
Returns:
    loss, perplexity, tokens and, given dense_loss, gap_to_dense.
"""


class NextTokenLoss(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="The mean next-token loss over a corpus, weighted by tokens, and its perplexity.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features(
                predictions=datasets.List(datasets.Value("float64")), references=datasets.List(datasets.Value("int64"))
            ),
        )

    def _compute(
        self, predictions: list[list[float]], references: list[list[int]], dense_loss: float | None = None
    ) -> dict[str, float]:
        scored = [
            value
            for values, labels in zip(predictions, references, strict=True)
            for value, label in zip(values[1:], labels[1:], strict=True)
            if label != _IGNORED
        ]
        if not scored:
            raise ValueError("No position has a label to score.")
        loss = -math.fsum(scored) / len(scored)
        gap = {} if dense_loss is None else {"gap_to_dense": loss - dense_loss}
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": len(scored)} | gap
