"""A run's working files, from which it goes on after being killed."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any, TypedDict, cast

import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.data.sealed import read_sealed, write_sealed
from hf_ladder.errors import LadderError, require_same_run
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.entries import DataOrigin
from hf_ladder.family.family import Family
from hf_ladder.family.shards import checksum, read_shards, write_shards
from hf_ladder.models.identity import identity_of
from hf_ladder.pruning.run_rows import RunRows
from hf_ladder.pruning.state import SearchLog, SearchState
from hf_ladder.rung_names import file_stem, parse_rung
from hf_ladder.utils.atomic import is_vacant, staged, taking_turns
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.tensor_store import Bundle, Store, Tensors, as_tensors
from hf_ladder.utils.typed_json import check_json

logger = logging.getLogger(__name__)

_INDEX_FILE, _ROWS_FILE = "checkpoint.json", "rows.sealed"
#: Between rungs, checkpoints are at least this far apart, and take at most this share of the time.
_MIN_SECONDS = 60.0
_MAX_TIME_SHARE = 0.05
#: A rung gets one whenever it ends, unless they take longer than this. A large model's are tens of gigabytes.
_QUICK_SECONDS = 10.0


class _Index(TypedDict):
    """The contents of `checkpoint.json`. Each list of files holds one set of tensors."""

    serial: int
    identity: dict[str, object]
    log: dict[str, object]
    origin: DataOrigin
    weight_files: list[str]
    rung_files: dict[str, list[str]]
    store_files: dict[str, list[str]]
    digests: dict[str, str]


class Checkpoint:
    """Each finished rung is written once. The search's state is replaced whole each time.

    All the processes have the same state, so the first writes it and each reads it.
    """

    def __init__(self, folder: Path, ranks: Ranks, identity: dict[str, object], key: bytes) -> None:
        """`identity` tells this run from another, whose checkpoint is refused. `key` seals the rows."""
        self._ranks = ranks
        self._folder = folder
        self._identity = identity
        self._key = key
        self._due, self._last_took = time.monotonic() + _MIN_SECONDS, 0.0
        self._index = self._open() if (folder / _INDEX_FILE).is_file() else None
        digests = self._index["digests"] if self._index else None
        ranks.require_same(digests, f"what they find in {folder}, which must be on a shared disk")

    def _open(self) -> _Index:
        folder = self._folder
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
        for leftover in folder.glob("state-[0-9]*"):
            if leftover.name != f"state-{index['serial']}" and self._ranks.is_first:
                shutil.rmtree(leftover, ignore_errors=True)
        return index

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    @property
    def is_due_after_a_rung(self) -> bool:
        return self.is_due or self._last_took < _QUICK_SECONDS

    def rows(self, write: Callable[[], RunRows]) -> RunRows:
        """The run's rows, which are written only once: on other hardware, the model would write other ones."""
        if self._index:
            flat = read_sealed(self._folder / f"state-{self._index['serial']}" / _ROWS_FILE, self._key)
            self._rows = RunRows.unflattened(flat, self._index["origin"])
        else:
            self._rows = write()
        return self._rows

    def restore(self, state: SearchState, builder: FamilyBuilder) -> None:
        """Bring a state that was just prepared to where the checkpoint was made, if there is one."""
        if not self._index:
            return
        state.log = SearchLog(**cast(Any, self._index["log"]))
        for name, store in state.stores.by_name().items():
            store.update(self._read(self._index["store_files"][name]))
        for sparsity, files in self._index["rung_files"].items():
            builder.rung(parse_rung(sparsity)).update(self._read(files))
        weights = read_shards(self._folder.joinpath, self._index["weight_files"])
        for target in state.targets:
            target.write(weights[target.name])
        self._ranks.gather(None)  # nothing is replaced until all have read it
        logger.warning("Resuming from %s, at %.1f%% sparsity.", self._folder, 100 * state.masked / state.total)

    def save(self, state: SearchState, builder: FamilyBuilder) -> None:
        if not self._ranks.is_first:
            return
        began = time.monotonic()
        try:
            self._write(state, builder)
        except (OSError, LadderError) as error:  # the run itself is worth more than its insurance
            logger.warning("No checkpoint could be written to %s; the run goes on: %s", self._folder, error)
        self._last_took = time.monotonic() - began
        self._due = began + max(_MIN_SECONDS, self._last_took / _MAX_TIME_SHARE)

    def _write(self, state: SearchState, builder: FamilyBuilder) -> None:
        serial, rung_files, digests = 1, {}, {}
        if self._index:  # the finished rungs' files stay as they are
            serial, rung_files = self._index["serial"] + 1, dict(self._index["rung_files"])
            digests = {name: self._index["digests"][name] for name in chain(*rung_files.values())}
        with staged(self._folder, _INDEX_FILE, replaces=[f"state-{serial - 1}"]) as staging:

            def write(name: str, tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
                return write_shards(staging, f"state-{serial}/{name}", tensors)

            for key in {str(rung["rung"]) for rung in state.log.rungs} - rung_files.keys():
                rung_files[key] = write_shards(
                    staging, f"{file_stem(key)}/rung", _flatten(builder.rung(parse_rung(key)))
                )
            index = _Index(
                serial=serial,
                identity=self._identity,
                log=asdict(state.log),
                origin=self._rows.origin,
                weight_files=write("weights", ((each.name, each.matrix.to(each.dtype)) for each in state.targets)),
                rung_files=rung_files,
                store_files={name: write(name, _flatten(store)) for name, store in state.stores.by_name().items()},
                digests=digests,
            )
            write_sealed(rows := staging / f"state-{serial}" / _ROWS_FILE, self._rows.flattened(), self._key)
            for path in (rows, *staging.rglob("*.safetensors")):
                digests[path.relative_to(staging).as_posix()] = _digest(path)
            (staging / _INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")
        self._index = index

    def _read(self, files: list[str]) -> Iterator[tuple[str, Tensors]]:
        bundles: dict[str, Tensors] = {}
        for path, tensor in read_shards(self._folder.joinpath, files).items():
            name, _, key = path.rpartition("/")
            bundles.setdefault(name, {})[key] = tensor
        for name, bundle in bundles.items():
            # Copies, because the files are about to be replaced.
            yield name, {key: tensor.clone() for key, tensor in bundle.items()}


@contextmanager
def reserved(folder: Path, ranks: Ranks) -> Iterator[None]:
    """Hold a checkpoint's folder for one run, since two would replace each other's state."""
    if not (folder / _INDEX_FILE).is_file() and not is_vacant(folder):
        raise LadderError(f"{folder} exists, and is neither an empty folder nor a checkpoint: choose another.")
    with taking_turns(folder, waits=False) if ranks.is_first else nullcontext():
        ranks.gather(None)  # the first process may have had a killed save to undo
        yield


def fingerprint(model: PreTrainedModel) -> dict[str, object]:
    """The model's config and the identity of its weights."""
    settings = json.loads(model.config.to_json_string())
    settings.pop("transformers_version", None)
    config_digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return {"config": config_digest, "dtype": str(model.dtype), **identity_of(model)}


def family_fingerprint(family: Family) -> str:
    """Of every rung. A model's own fingerprint covers only the one that it stands on."""
    digest = hashlib.sha256()
    for sparsity in family.rungs:
        digest.update(checksum({name: family.section(sparsity, name, "positions") for name in family.shapes}).encode())
        for name in family.names:
            digest.update(checksum({name: family.section(sparsity, name, "values")}).encode())
    return digest.hexdigest()


def _digest(path: Path) -> str:
    """It need only notice damage. SHA-256 would take longer than writing the file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()


def _flatten(store: Store[Bundle]) -> Iterator[tuple[str, Tensor]]:
    for name, bundle in store.items():
        for key, tensor in as_tensors(bundle).items():
            yield f"{name}/{key}", tensor
