"""The last stage: scoring a finished rung, and putting it into the family and the report."""

from hf_ladder.calibration.calibration import Calibration
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import CodesEntry, Report, RungEntry
from hf_ladder.models.targets import Target
from hf_ladder.rung import QuantizedRung, Rung
from hf_ladder.rung_names import file_stem, is_size
from hf_ladder.runtime.size import pruned_bytes, quantized_bytes, rung_bytes
from hf_ladder.sparsity import parse_pattern
from hf_ladder.utils.tensor_store import Resumable, Store, Tensors


class Keeper(Resumable):
    """`report` is the family's before the run, and `kl_from` says which model the held-out KL is measured from."""

    saved = ("entries",)

    def __init__(self, calibration: Calibration, builder: FamilyBuilder, report: Report, kl_from: str) -> None:
        self._calibration, self._builder = calibration, builder
        self._dense_bytes, self._kl_from = report["model"]["bytes"], kl_from
        #: For the report, one for each rung that is kept.
        self.entries: list[RungEntry] = []

    @property
    def latest_loss(self) -> float:
        return (self.entries[-1]["calibration_loss"] if self.entries else None) or self._calibration.initial_loss

    def kept(self) -> dict[str, Store[Tensors]]:
        """Find the tensors of each rung that is kept, under a name that suits a file."""
        return {file_stem(entry["rung"]): self._builder.rung(entry["rung"]) for entry in self.entries}

    def keep(self, rung: Rung, calibration_loss: float | None) -> None:
        """Keep the rung that the model stands on."""
        masks = rung.masks
        for name, tensor in rung.overrides.items():
            self._builder.add(rung.name, name, tensor, None)
        held, codes = self._keep_codes(rung) if isinstance(rung, QuantizedRung) else (self._keep_values(rung), None)
        entry: RungEntry = {
            "rung": rung.name,
            "sparsity": rung.sparsity,
            "masked": masks.masked,
            "bytes": rung_bytes(self._dense_bytes, held),
            "calibration_loss": calibration_loss,
            "held_out_kl": self._calibration.held_out_kl(),
            "kl_from": self._kl_from,
            "matrices": {target.name: 1 - masks.survivors(target) / target.size for target in masks.targets},
        }
        if pattern := parse_pattern(rung.name):
            entry["pattern"] = str(pattern)
        if codes:
            entry["codes"] = codes
        self.entries.append(entry)

    def _keep_values(self, rung: Rung) -> dict[Target, int]:
        """Add the targets' survivors to the family, and return the bytes that each takes in the sparse runtime."""
        held = {}
        for target in rung.masks.targets:
            weight, mask = target.parameter.data.to(target.dtype), rung.masks[target]
            self._builder.add(rung.name, target.name, weight, target.stored(mask).to(weight.device))
            held[target] = pruned_bytes(target, mask)
        return held

    def _keep_codes(self, rung: QuantizedRung) -> tuple[dict[Target, int], CodesEntry]:
        """Do the same for codes, and describe them too."""
        masks, held, widths, exact_weights = rung.masks, {}, {}, 0
        for target, codes in rung.codes():
            self._builder.add_quantized(rung.name, target.name, codes.transposed() if target.transposed else codes)
            held[target], widths[target.name] = quantized_bytes(codes), codes.width
            exact_weights += len(codes.exact_places)
        entry = CodesEntry(
            bits=sum(masks.survivors(target) * widths[target.name] for target in masks.targets) / masks.survivors(),
            widths=widths,
            exact_weights=exact_weights,
            target_bytes=sum(held[target] for target in masks.targets),
            bytes=sum(held.values()),
        )
        if is_size(rung.name):
            entry["fits"] = str(rung.name)
        return held, entry
