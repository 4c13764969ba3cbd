"""What binds a family to a model: the rung that it stands on, and whether its weights are still that rung's.

Users see this through `model.ladder`. The rest of the package reaches it with `attached(model)`.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

from accelerate.utils.modeling import get_non_persistent_buffers
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ladder.errors import INFERENCE_ONLY, LadderError, quantize_last
from hf_ladder.family.entries import Report
from hf_ladder.family.family import Family
from hf_ladder.family.original import Original
from hf_ladder.family.report import after_fine_tuning, restricted, with_sizes
from hf_ladder.family.verify import verify_shapes
from hf_ladder.models.base_checkpoint import recover_original
from hf_ladder.models.checks import require_described_by_config
from hf_ladder.models.identity import Identity, Imprint, digests
from hf_ladder.models.placement import real_tensors, with_offloaded_weights
from hf_ladder.models.targets import Target, find_ends, find_targets
from hf_ladder.rung_names import RungName, find_rung
from hf_ladder.runtime.size import held_bytes, pruned_bytes, quantized_bytes, rung_bytes
from hf_ladder.utils.bits import picked
from hf_ladder.utils.rounding import is_cast_of
from hf_ladder.utils.tensor_store import Tensors

#: Lets one thread select at a time. Two would leave some matrices of each rung.
_selecting = threading.RLock()


def _digest(tensor: Tensor) -> Identity | None:
    """A hash of a tensor, far quicker than decoding a rung's values to compare. None on a GPU, where it is not."""
    return digests({"": tensor}, [tensor.dtype]) if tensor.is_cpu else None


def attached(model: PreTrainedModel) -> "Attachment":
    return model.ladder._attachment


def require_dense_runtime(model: PreTrainedModel) -> None:
    if hasattr(model, "ladder"):
        attached(model).require_dense()


class Attachment:
    """A family, attached to a model that holds its targets as ordinary parameters."""

    is_compressed = False

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        rung: RungName,
        report: Report,
        tokenizer: PreTrainedTokenizerBase | None,
        original: Original | None = None,
        source_repo: str | None = None,
    ) -> None:
        self.model = model
        self.family = family
        #: The rung that the model stands on.
        self.rung = rung
        self.tokenizer = tokenizer
        #: What the family carries of its base checkpoint.
        self.original = original
        #: The Hub repo that the family was loaded from, which may be private.
        self.source_repo = source_repo
        self.record(report)
        #: By rung and name, the digest of a tensor that was known to hold that rung's values.
        self._digests: dict[tuple[RungName, str], Identity | None] = {}

    def record(self, report: Report) -> None:
        """Take `report` as the description of the model as it is now."""
        self.recorded_report = report
        self._shared = Imprint(self._shared_tensors())

    def current_report(self) -> Report:
        """Check the weights that all rungs share, and return the report: without its scores, if those have changed."""
        is_changed = self._shared.differs_from(self._shared_tensors())
        return after_fine_tuning(self.recorded_report) if is_changed else self.recorded_report

    def find(self, wanted: object) -> RungName:
        """The name of the rung that a user means. None is the current one."""
        return self.rung if wanted is None else find_rung(wanted, self.family.rungs)

    def select(self, rung: RungName, discard_changes: bool = False) -> None:
        """Write a rung into the model. After an error, the model is on the rung that it was on."""
        with _selecting:
            if not discard_changes:
                self.require_unchanged()
                if rung == self.rung:
                    return
            try:
                self._write(rung)
            except BaseException:  # a failed download or Ctrl-C must not leave half of each rung
                self._write(self.rung)
                raise
            self.rung = rung
            self.note_unchanged()

    @contextmanager
    def visiting(self, rung: RungName) -> Iterator[None]:
        home = self.rung
        if rung != home:
            self.select(rung)
        try:
            yield
        finally:
            if self.rung != home:
                self.select(home)

    def replace_family(self, family: Family, report: Report, shared: Mapping[str, Tensor]) -> None:
        """Take on new values, with `shared` for tensors that are the same in every rung."""
        tensors = real_tensors(self.model)
        self.family, self._digests = family, {}
        for name, value in shared.items():
            tensors[name].copy_(value)
        self._write(self.rung)
        self.note_unchanged()
        self.record(report)

    def changed_tensor(self) -> str | None:
        """The name of a tensor that no longer holds the current rung's values, if there is one."""
        for name, tensor in self.tensors_of(self.model).items():
            digest = _digest(tensor)
            if digest is None or digest != self._digests.get((self.rung, name)):
                if not is_cast_of(tensor, self.family.tensor(self.rung, name, tensor.device)):
                    return name
                self._digests[self.rung, name] = digest
        return None

    def note_unchanged(self) -> None:
        """Note that the model has just been given the rung's values, so that no check need decode them again."""
        self._digests = {(self.rung, name): _digest(each) for name, each in self.tensors_of(self.model).items()}

    def require_unchanged(self) -> None:
        if name := self.changed_tensor():
            raise LadderError(
                f"{name} was changed after rung {self.rung} was selected, and the family does not hold the new "
                "values. Save them with model.save_pretrained(). Then either go back to the family's own, with "
                "model.ladder.select(rung, discard_changes=True), or drop the other rungs and keep this one, "
                "with model.ladder.adopt_weights()."
            )

    def require_dense(self) -> None:
        if self.is_compressed:
            raise LadderError(INFERENCE_ONLY)

    def require_unquantized(self, verb: str) -> None:
        if self.family.quantized:
            raise quantize_last(verb)

    def require_zeros(self) -> None:
        tensors = self.tensors_of(self.model)
        for name in self.family.shapes:
            if picked(tensors[name], ~self.family.mask(self.rung, name, tensors[name].device)).any():
                raise LadderError(
                    f"{name} has lost the zeros of rung {self.rung}, as after merging an adapter, so the export "
                    "would not be that sparse. To write the model as it is, use model.save_pretrained(). To mask it "
                    "again first, which drops the other rungs, call model.ladder.adopt_weights()."
                )

    def prepare_to_write(self) -> None:
        """Refuse a model that cannot be saved, and look for its base's files if the family does not carry them."""
        self.require_dense()
        require_described_by_config(self.model)
        self.original = self.original or recover_original(self.model, self.recorded_report["model"]["origin"])

    def sized_report(self, rungs: Sequence[RungName] | None = None) -> Report:
        """The current report, of all the rungs or of some, with sizes. Format 1 has none, and a dtype changes them."""
        report = self.current_report() if rungs is None else restricted(self.current_report(), rungs)
        dense_bytes, sizes = self._dense_bytes(), {}
        for entry in report["rungs"]:
            is_known = "bytes" in entry and report["model"].get("bytes") == dense_bytes
            sizes[entry["rung"]] = entry["bytes"] if is_known else self._measure_size(entry["rung"], dense_bytes)
        return with_sizes(report, dense_bytes, sizes)

    def tensors_of(self, model: nn.Module) -> Tensors:
        """The tensors that depend on the rung, of this model or of another with the same shapes."""
        tensors = real_tensors(model)
        for name in self._names_in(model):
            shape = self.family.shapes.get(name)
            if name not in tensors or shape not in (None, tensors[name].shape):
                hint = " Merge its adapter first." if hasattr(model, "peft_config") else ""
                raise LadderError(f"The model has no tensor {name} of shape {shape}, as this family needs.{hint}")
            if tensors[name].is_meta:
                raise LadderError(f"{name} has no values, so it cannot be changed: load the rung with load_ladder.")
            if hasattr(tensors[name], "device_mesh"):
                raise LadderError(
                    f"{name} is sharded. Save it with trainer.save_model(), and make a family of that checkpoint "
                    "with apply_ladder at the same sparsity."
                )
        return {name: tensors[name] for name in self._names_in(model)}

    def _write(self, rung: RungName) -> None:
        for name, tensor in self.tensors_of(self.model).items():
            value = self.family.tensor(rung, name, tensor.device)
            verify_shapes({name: tuple(value.shape)}, {name: tensor})
            tensor.copy_(value)

    def _names_in(self, model: nn.Module) -> tuple[str, ...]:
        return self.family.names

    def _targets(self) -> list[Target]:
        """The tensors that the sparse runtime compresses."""
        with with_offloaded_weights(self.model):
            targets = [target for target in find_targets(self.model) if target.name in self.family.shapes]
            return targets + [end for end in find_ends(self.model) if end.name in self.family.quantized]

    def _dense_bytes(self) -> int:
        return held_bytes(self.model)

    def _measure_size(self, rung: RungName, dense_bytes: int) -> int:
        def held(target: Target) -> int:
            if target.name in self.family.quantized:
                codes = self.family.codes(rung, target.name)
                return quantized_bytes(codes.transposed() if target.transposed else codes)
            return pruned_bytes(target, target.orient(self.family.mask(rung, target.name)))

        return rung_bytes(dense_bytes, {target: held(target) for target in self._targets()})

    def _shared_tensors(self) -> Tensors:
        """Collect the weights that all the rungs share. Reading a sharded one would wait for the other processes."""
        others = {*self.family.names, *get_non_persistent_buffers(self.model, recurse=True, fqns=True)}
        return {
            name: tensor.detach()
            for name, tensor in chain(self.model.named_parameters(), self.model.named_buffers())
            if name not in others and not tensor.is_meta and not hasattr(tensor, "device_mesh")
        }
