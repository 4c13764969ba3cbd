"""All that is saved, exported or pushed of a model and its family."""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.family.entries import Report
from hf_ladder.family.family import Family
from hf_ladder.family.original import Original
from hf_ladder.models.base_checkpoint import recover_original
from hf_ladder.models.checks import require_described_by_config
from hf_ladder.runtime.attachment import Attachment


@dataclass(frozen=True)
class Contents:
    model: PreTrainedModel
    family: Family
    tokenizer: PreTrainedTokenizerBase | None
    report: Report
    original: Original | None


def contents_of(attachment: Attachment, rungs: Sequence[float] | None = None) -> Contents:
    """With `rungs`, the report is of those alone."""
    attachment.require_dense()
    model = attachment.model
    require_described_by_config(model)
    report = attachment.sized_report(rungs)
    attachment.original = attachment.original or recover_original(model, report["model"]["origin"])
    return Contents(model, attachment.family, attachment.tokenizer, report, attachment.original)
