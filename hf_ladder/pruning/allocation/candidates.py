"""How fast search holds its candidates while they wait. Together they have as many numbers as the model."""

import torch
from torch import Tensor

from hf_ladder.pruning.stores import FastCandidate
from hf_ladder.utils.bits import pack


def as_candidate(change: Tensor, mask: Tensor, in_bytes: bool) -> FastCandidate:
    """The float32 `change` is used up. A byte for each weight errs by about 1% of it."""
    if not in_bytes:
        return {"change": change, "bits": pack(mask)}
    columns = _divide_by_largest(change, -2)
    rows = _divide_by_largest(change, -1) / 127
    return {"change": change.mul_(127).round_().to(torch.int8), "rows": rows, "columns": columns, "bits": pack(mask)}


def change_of(candidate: FastCandidate, dtype: torch.dtype) -> Tensor:
    change = candidate["change"].to(dtype)
    if "rows" in candidate:
        change.mul_(candidate["rows"].to(dtype)).mul_(candidate["columns"].to(dtype))
    return change


def _divide_by_largest(change: Tensor, axis: int) -> Tensor:
    """In place. Returns the sizes that it divided by."""
    largest = change.abs().amax(axis, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    change /= largest
    return largest
