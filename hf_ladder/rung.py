"""The value that flows through a run: a rung, which is pruned, repaired, perhaps quantized, and then kept."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from hf_ladder.family.quantized import PackedCodes, Quantized
from hf_ladder.models.targets import Target
from hf_ladder.rung_names import RungName
from hf_ladder.utils.bits import count_nonzero, pack, unpack
from hf_ladder.utils.tensor_store import Resumable, Store, Tensors


class Masks(Resumable):
    """Which weights of each target survive. `masks[target]` has the shape of `target.matrix`, and True for those."""

    saved = ("_bits", "_survivors")

    def __init__(self, targets: Sequence[Target], store: Store[Tensors]) -> None:
        self.targets = targets
        #: The number of target weights, masked or not.
        self.total = sum(target.size for target in targets)
        self._bits = store
        self._survivors: dict[str, int] = {}

    def __getitem__(self, target: Target) -> Tensor:
        return unpack(self._bits[target.name]["bits"], target.matrix.shape)

    def __setitem__(self, target: Target, mask: Tensor) -> None:
        self._bits[target.name] = {"bits": pack(mask)}
        self._survivors[target.name] = count_nonzero(mask)

    def survivors(self, target: Target | None = None) -> int:
        """Count the survivors of one target, or of all."""
        return sum(self._survivors.values()) if target is None else self._survivors[target.name]

    @property
    def masked(self) -> int:
        return self.total - self.survivors()


@dataclass(frozen=True)
class Rung:
    """The rung that the model stands on. Its values are the model's own weights, since a copy would be as large."""

    name: RungName
    sparsity: float
    masks: Masks
    #: Its own values of tensors that are not targets, such as norms that were trained, by name.
    overrides: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class QuantizedRung(Rung):
    """A rung with a code for each survivor. The model's weights are what the codes stand for."""

    target_codes: Store[PackedCodes]
    #: Of the embeddings and the head.
    end_codes: Mapping[Target, Quantized]

    def codes(self) -> Iterator[tuple[Target, Quantized]]:
        """Unpack each quantized tensor in turn, as (experts, outputs, inputs)."""
        yield from self.end_codes.items()
        for target in self.masks.targets:
            yield target, Quantized.unpacked(self.target_codes[target.name], self.masks[target])
