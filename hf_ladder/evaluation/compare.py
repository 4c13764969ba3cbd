"""The zeros of checkpoints from any tool, and whether they nest."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypedDict

import torch

from hf_ladder.display.tables import align
from hf_ladder.errors import LadderError
from hf_ladder.family.reader import StoredFamily, is_family
from hf_ladder.loading.checkpoints import LoadOptions, load_model
from hf_ladder.models.targets import find_targets
from hf_ladder.rung_names import show_rung
from hf_ladder.utils.bits import count_bits, pack
from hf_ladder.utils.sizes import show_bytes
from hf_ladder.utils.tensor_store import Tensors


class ComparisonRow(TypedDict):
    checkpoint: str
    masked: int
    target_sparsity: float
    model_sparsity: float
    bytes: int
    nesting_violations: int | None


def compare(names: Sequence[str], options: LoadOptions) -> list[ComparisonRow]:
    """A row for each checkpoint or rung, densest first. A violation is a weight that the row before has pruned."""
    found = sorted((each for name in names for each in _read(name, options)), key=lambda each: each[0]["masked"])
    for (denser, kept_before), (sparser, kept) in pairwise(found):
        if kept.keys() != kept_before.keys() or any(kept[name].shape != kept_before[name].shape for name in kept):
            labels = f"{denser['checkpoint']} and {sparser['checkpoint']}"
            raise LadderError(f"{labels} do not have the same matrices to compare.")
        sparser["nesting_violations"] = sum(count_bits(bits & ~kept_before[name]) for name, bits in kept.items())
    return [row for row, _ in found]


def comparison_table(rows: Sequence[ComparisonRow]) -> str:
    table = [["checkpoint", "masked weights", "of targets", "of all weights", "to load", "nesting violations"]]
    for row in rows:
        shares = f"{row['target_sparsity']:.1%}", f"{row['model_sparsity']:.1%}"
        count = "" if row["nesting_violations"] is None else f"{row['nesting_violations']:,}"
        table.append([row["checkpoint"], f"{row['masked']:,}", *shares, show_bytes(row["bytes"]), count])
    if len(rows) == 1:
        return align(table)
    return align(table) + "\nA violation is a weight that a row keeps and the row above has pruned."


def _read(name: str, options: LoadOptions) -> Iterator[tuple[ComparisonRow, Tensors]]:
    """The row of a checkpoint, or of each rung of a family, with its targets' packed masks."""
    if is_family(name, options.revision):
        stored = StoredFamily(name, revision=options.revision)
        family, model = stored.family(), stored.report["model"]
        needed = stored.manifest.needed_bytes(stored.file_sizes(), stored.rungs)
        counts = model["target_weights"], model["parameters"]
        for rung in family.rungs:
            kept = {target: pack(family.mask(rung, target)) for target in family.shapes}
            yield _row(f"{name} at {show_rung(rung)}", kept, *counts, needed[rung]), kept
        return
    plain = load_model(name, options)
    targets = find_targets(plain)
    with torch.no_grad():
        kept = {target.name: pack(target.parameter != 0) for target in targets}
    weights = sum(parameter.nbytes for parameter in plain.parameters())
    yield _row(name, kept, sum(target.size for target in targets), plain.num_parameters(), weights), kept


def _row(label: str, kept: Tensors, target_weights: int, parameters: int, size: int) -> ComparisonRow:
    masked = target_weights - sum(map(count_bits, kept.values()))
    return {
        "checkpoint": label,
        "masked": masked,
        "target_sparsity": masked / target_weights,
        "model_sparsity": masked / parameters,
        "bytes": size,
        "nesting_violations": None,
    }
