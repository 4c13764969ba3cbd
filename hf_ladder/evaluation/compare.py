"""The zeros of checkpoints from any tool, and whether they nest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Zeros:
    label: str
    #: For each target, packed: where it keeps a weight.
    kept: Tensors
    target_weights: int
    parameters: int
    bytes: int

    @property
    def masked(self) -> int:
        return self.target_weights - sum(map(count_bits, self.kept.values()))


class ComparisonRow(TypedDict):
    checkpoint: str
    masked: int
    target_sparsity: float
    model_sparsity: float
    bytes: int
    nesting_violations: int | None


def compare(names: Sequence[str], options: LoadOptions) -> list[ComparisonRow]:
    """A row for each checkpoint or rung, densest first. A violation is a weight that the row before has pruned."""
    found = sorted((zeros for name in names for zeros in _read(name, options)), key=lambda zeros: zeros.masked)
    violations: list[int | None] = [None]
    for denser, sparser in pairwise(found):
        if {name: bits.shape for name, bits in denser.kept.items()} != {n: b.shape for n, b in sparser.kept.items()}:
            raise LadderError(f"{denser.label} and {sparser.label} do not have the same matrices to compare.")
        violations.append(sum(count_bits(bits & ~denser.kept[name]) for name, bits in sparser.kept.items()))
    return [
        {
            "checkpoint": zeros.label,
            "masked": zeros.masked,
            "target_sparsity": zeros.masked / zeros.target_weights,
            "model_sparsity": zeros.masked / zeros.parameters,
            "bytes": zeros.bytes,
            "nesting_violations": count,
        }
        for zeros, count in zip(found, violations, strict=True)
    ]


def comparison_table(rows: Sequence[ComparisonRow]) -> str:
    table = [["checkpoint", "masked weights", "of targets", "of all weights", "to load", "nesting violations"]]
    for row in rows:
        shares = f"{row['target_sparsity']:.1%}", f"{row['model_sparsity']:.1%}"
        count = "" if row["nesting_violations"] is None else f"{row['nesting_violations']:,}"
        table.append([row["checkpoint"], f"{row['masked']:,}", *shares, show_bytes(row["bytes"]), count])
    if len(rows) == 1:
        return align(table)
    return align(table) + "\nA violation is a weight that a row keeps and the row above has pruned."


def _read(name: str, options: LoadOptions) -> Iterator[Zeros]:
    if is_family(name, options.revision):
        stored = StoredFamily(name, revision=options.revision)
        family, model = stored.family(), stored.report["model"]
        needed = stored.manifest.needed_bytes(stored.file_sizes(), stored.rungs)
        for rung in family.rungs:
            kept = {target: pack(family.mask(rung, target)) for target in family.shapes}
            yield Zeros(
                f"{name} at {show_rung(rung)}", kept, model["target_weights"], model["parameters"], needed[rung]
            )
        return
    plain = load_model(name, options)
    targets = find_targets(plain)
    with torch.no_grad():
        kept = {target.name: pack(target.parameter != 0) for target in targets}
    weights = sum(parameter.nbytes for parameter in plain.parameters())
    yield Zeros(name, kept, sum(target.size for target in targets), plain.num_parameters(), weights)
