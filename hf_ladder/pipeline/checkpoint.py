"""A run's working files, from which it goes on after being killed."""

import copy
import hashlib
import inspect
import json
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict, cast

import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.calibration.text import RunText
from hf_ladder.data.sealed import key_of, read_sealed, write_sealed
from hf_ladder.errors import LadderError, require_same_run
from hf_ladder.family.entries import DataOrigin
from hf_ladder.family.family import Family
from hf_ladder.family.shards import checksum, read_shards, write_shards
from hf_ladder.models.identity import identity_of
from hf_ladder.models.placement import head_device
from hf_ladder.pipeline.keeper import Keeper
from hf_ladder.pipeline.plan import Plan
from hf_ladder.utils.atomic import is_vacant, staged, taking_turns
from hf_ladder.utils.tensor_store import Resumable, Store, Tensors
from hf_ladder.utils.typed_json import check_json
from hf_ladder.utils.version import __version__

logger = logging.getLogger(__name__)

_INDEX_FILE, _TEXT_FILE = "checkpoint.json", "sequences.sealed"
#: Between rungs, checkpoints are at least this far apart, and take at most this share of the time.
_MIN_SECONDS, _MAX_TIME_SHARE = 60.0, 0.05
#: A rung gets one whenever it ends, unless they take longer than this. A large model's are tens of gigabytes.
QUICK_SECONDS = 10.0


class _Index(TypedDict):
    """The contents of `checkpoint.json`. Each list of files holds one set of tensors."""

    serial: int
    identity: dict[str, object]
    origin: DataOrigin
    #: The stages' state: what is plain JSON, and their stores.
    values: dict[str, object]
    store_files: dict[str, list[str]]
    weight_files: list[str]
    rung_files: dict[str, list[str]]
    digests: dict[str, str]


class Checkpoint:
    """Saves the text, the targets' weights and each stage's state, whole each time, and each finished rung once.

    All the processes have the same state, so the first writes it and each reads it. With no `folder`, it writes
    nothing, and only holds the text. `open_checkpoint` makes one.
    """

    def __init__(self, plan: Plan, folder: Path | None, identity: dict[str, object], key: bytes) -> None:
        """`identity` tells this run from another, whose checkpoint is refused. `key` seals the text."""
        self._ranks, self._targets = plan.ranks, plan.targets
        self._folder, self._identity, self._key = folder, identity, key
        self._due, self._last_took = time.monotonic() + _MIN_SECONDS, 0.0
        #: The run's text, which is written only once: on other hardware, the model would write another.
        self.text: RunText | None = None
        self._index = self._open(folder) if folder and (folder / _INDEX_FILE).is_file() else None
        digests = self._index["digests"] if self._index else None
        plan.ranks.require_same(digests, f"what they find in {folder}, which must be on a shared disk")

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @property
    def is_due_after_a_rung(self) -> bool:
        return self.is_due or self._last_took < QUICK_SECONDS

    def restore(self, stages: Mapping[str, Resumable], keeper: Keeper) -> None:
        """Bring stages that were just made to where the checkpoint was saved, if there is one."""
        if not self._folder or not (index := self._index):
            return
        stores = {name: _bundles(self._folder, files) for name, files in index["store_files"].items()}
        state = copy.deepcopy(index["values"]) | stores  # a retry needs the index as it is now
        for name, stage in stages.items():
            stage.load_state_dict(state, f"{name}.")
        for name, rung in keeper.kept().items():
            rung.update(_bundles(self._folder, index["rung_files"][name]))
        weights = read_shards(self._folder.joinpath, index["weight_files"])
        for target in self._targets:
            target.write(weights[target.name])
        self._ranks.gather(None)  # nothing is replaced until all have read it
        logger.warning("Resuming from %s, with %d rungs finished.", self._folder, len(keeper.entries))

    def save(self, stages: Mapping[str, Resumable], keeper: Keeper) -> None:
        if not self._folder or not self._ranks.is_first:
            return
        began = time.monotonic()
        state = {f"{name}.{key}": value for name, stage in stages.items() for key, value in stage.state_dict().items()}
        try:
            self._write(self._folder, state, keeper.kept())
        except (OSError, LadderError) as error:  # the run itself is worth more than its insurance
            logger.warning("No checkpoint could be written to %s; the run goes on: %s", self._folder, error)
        self._last_took = time.monotonic() - began
        self._due = began + max(_MIN_SECONDS, self._last_took / _MAX_TIME_SHARE)

    def _open(self, folder: Path) -> _Index:
        try:
            index: _Index = json.loads((folder / _INDEX_FILE).read_bytes())
            require_same_run(index["identity"], self._identity, folder)
            check_json(index, _Index, _INDEX_FILE)
            is_whole = all(_digest(folder / name) == digest for name, digest in index["digests"].items())
        except LadderError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            is_whole = False
        if not is_whole:
            raise LadderError(f"The checkpoint in {folder} is damaged: delete that folder to start afresh.")
        state = folder / f"state-{index['serial']}"
        for leftover in folder.glob("state-[0-9]*"):
            if leftover != state and self._ranks.is_first:
                shutil.rmtree(leftover, ignore_errors=True)
        self.text = RunText.unflattened(read_sealed(state / _TEXT_FILE, self._key), index["origin"])
        return index

    def _write(self, folder: Path, state: dict[str, Any], rungs: Mapping[str, Store[Tensors]]) -> None:
        assert self.text
        serial, rung_files, digests = 1, {}, {}
        if self._index:  # the finished rungs' files stay as they are
            serial, rung_files = self._index["serial"] + 1, dict(self._index["rung_files"])
            digests = {name: self._index["digests"][name] for name in chain(*rung_files.values())}
        stores = {name: value for name, value in state.items() if isinstance(value, Store)}
        values = {name: value for name, value in state.items() if name not in stores}
        for name, value in values.items():  # a user's own allocation may save what would come back as something else
            if repr(json.loads(json.dumps(value, default=repr))) != repr(value):
                raise LadderError(f"{name} is not plain JSON: use only lists, dicts with text keys, text and numbers.")
        with staged(folder, _INDEX_FILE, replaces=[f"state-{serial - 1}"]) as staging:

            def write(name: str, tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
                return write_shards(staging, f"state-{serial}/{name}", tensors)

            for name in rungs.keys() - rung_files.keys():
                rung_files[name] = write_shards(staging, f"{name}/rung", _flatten(rungs[name]))
            index = _Index(
                serial=serial,
                identity=self._identity,
                origin=self.text.origin,
                values=values,
                store_files={name: write(name, _flatten(store)) for name, store in stores.items()},
                weight_files=write("weights", ((each.name, each.matrix.to(each.dtype)) for each in self._targets)),
                rung_files=rung_files,
                digests=digests,
            )
            write_sealed(text_file := staging / f"state-{serial}" / _TEXT_FILE, self.text.flattened(), self._key)
            for path in (text_file, *staging.rglob("*.safetensors")):
                digests[path.relative_to(staging).as_posix()] = _digest(path)
            (staging / _INDEX_FILE).write_text(as_json := json.dumps(index), encoding="utf-8")
        self._index = json.loads(as_json)  # a copy, since the stages go on changing their own


@contextmanager
def open_checkpoint(folder: Path | None, plan: Plan, family: Family | None) -> Iterator[Checkpoint]:
    """Hold `folder` for one run, since two would replace each other's state. `family` is one that it quantizes."""
    if folder is None:
        yield Checkpoint(plan, None, {}, b"")
        return
    if not (folder / _INDEX_FILE).is_file() and not is_vacant(folder):
        raise LadderError(f"{folder} exists, and is neither an empty folder nor a checkpoint: choose another.")
    with taking_turns(folder, waits=False) if plan.ranks.is_first else nullcontext():
        plan.ranks.gather(None)  # the first process may have had a killed save to undo
        yield Checkpoint(plan, folder, _identity(plan, family), key_of(plan.given))


def _identity(plan: Plan, family: Family | None) -> dict[str, object]:
    """Collect what must be the same for a run to go on from another's checkpoint."""
    # The text stands for its source, which may have moved. A run that ran out of memory needs smaller batches.
    settings = plan.config.to_dict()
    del settings["calibration"], settings["batch_size"]
    for option, own_class in plan.config.own_classes.items():
        with suppress(OSError, TypeError):  # a class that was typed at a prompt has no file
            settings[option] += " " + _digest(Path(inspect.getfile(own_class)))
    return {
        "hf_ladder_version": __version__,
        **settings,
        "size_or_bits": [repr(budget) for budget in plan.budgets.values()],
        "family": _family_fingerprint(family) if family else None,
        "device": head_device(plan.model).type,
        "model": _fingerprint(plan.model),
        "dense_model": _fingerprint(plan.dense_model) if plan.dense_model else None,
        "number_of_processes": plan.ranks.count,
        "calibration_set": plan.given.digest if plan.given else None,
    }


def _fingerprint(model: PreTrainedModel) -> dict[str, object]:
    settings = json.loads(model.config.to_json_string())
    settings.pop("transformers_version", None)
    config_digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return {"config": config_digest, "dtype": str(model.dtype), **identity_of(model)}


def _family_fingerprint(family: Family) -> str:
    """Hash every rung. A model's own fingerprint covers only the one that it stands on."""
    digest = hashlib.sha256()
    for rung in family.rungs:
        digest.update(checksum({name: family.section(rung, name, "positions") for name in family.shapes}).encode())
        for name in family.names:
            digest.update(checksum({name: family.section(rung, name, "values")}).encode())
    return digest.hexdigest()


def _digest(path: Path) -> str:
    """Hash a file, only to notice damage. SHA-256 would take longer than writing it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()


def _flatten(store: Store[Tensors]) -> Iterator[tuple[str, Tensor]]:
    for name, bundle in store.items():
        for key, tensor in bundle.items():
            yield f"{name}/{key}", tensor


def _bundles(folder: Path, files: list[str]) -> Iterator[tuple[str, Tensors]]:
    """Read back what `_flatten` gave, as copies, because the files are about to be replaced."""
    bundles: dict[str, Tensors] = {}
    for path, tensor in read_shards(folder.joinpath, files).items():
        name, _, key = path.rpartition("/")
        bundles.setdefault(name, {})[key] = tensor
    for name, bundle in bundles.items():
        yield name, {key: tensor.clone() for key, tensor in bundle.items()}
