"""A run's working files, from which it goes on after being killed."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.data.rows import kinds_from_tensors, kinds_to_tensors
from hf_ladder.errors import LadderError
from hf_ladder.family.builder import FamilyBuilder
from hf_ladder.family.shards import read_shards, write_shards
from hf_ladder.pruning.run_rows import RunRows
from hf_ladder.pruning.state import Ledger, SearchState
from hf_ladder.utils.atomic import is_vacant, staged, taking_turns
from hf_ladder.utils.distributed import Ranks
from hf_ladder.utils.tensor_store import Store, Tensors

logger = logging.getLogger(__name__)

_INDEX_FILE = "checkpoint.json"
#: Between rungs, checkpoints are at least this far apart, and take at most this share of the time.
_MIN_SECONDS = 60.0
_MAX_TIME_SHARE = 0.05


class Checkpoint:
    """Each finished rung is written once. The search's state is replaced whole each time.

    All the processes have the same state, so the first writes it and each reads it.
    """

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self._ranks = ranks
        self._folder = folder
        self._identity: dict[str, Any] = {}
        self._index: dict[str, Any] = {"serial": 0, "rung_files": {}, "digests": {}}
        self._due = time.monotonic() + _MIN_SECONDS
        if (folder / _INDEX_FILE).is_file():
            self._open()
        ranks.require_same(self._index["digests"], f"what they find in {folder}, which must be on a shared disk")

    def _open(self) -> None:
        folder = self._folder
        try:
            self._index = json.loads((folder / _INDEX_FILE).read_bytes())
            current = f"state-{self._index['serial']}"
            is_whole = all(_digest(folder / name) == digest for name, digest in self._index["digests"].items())
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            is_whole = False
        if not is_whole:
            raise LadderError(f"The checkpoint in {folder} is damaged: delete that folder to start afresh.")
        for leftover in folder.glob("state-[0-9]*"):
            if leftover.name != current and self._ranks.is_first:
                shutil.rmtree(leftover, ignore_errors=True)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def require(self, **facts: Any) -> None:
        """Note what this run is, and refuse a checkpoint that another made."""
        self._identity |= facts
        for name, value in facts.items():
            if "identity" in self._index and self._index["identity"].get(name) != value:
                raise LadderError(
                    f"{self._folder} holds the checkpoint of a run with a different {name}. Repeat that run to "
                    "finish it, or delete the folder to start afresh."
                )

    def rows(self, write: Callable[[], RunRows]) -> RunRows:
        """The run's rows, which are written only once: on other hardware, the model would write other ones."""
        if "row_files" in self._index:
            flat = kinds_from_tensors(read_shards(self._folder.joinpath, self._index["row_files"]))
            self._rows = RunRows.unflattened(flat, self._index["origin"])
        else:
            self._rows = write()
        return self._rows

    def restore(self, state: SearchState, builder: FamilyBuilder) -> None:
        """Bring a state that was just prepared to where the checkpoint was made, if there is one."""
        if "ledger" not in self._index:
            return
        state.ledger = Ledger(**self._index["ledger"])
        for name, store in state.stores.items():
            store.update(self._read(self._index["store_files"][name]))
        for sparsity, files in self._index["rung_files"].items():
            builder.rung(float(sparsity)).update(self._read(files))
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
        except OSError as error:  # the run itself is worth more than its insurance
            logger.warning("No checkpoint could be written to %s; the run goes on: %s", self._folder, error)
        self._due = began + max(_MIN_SECONDS, (time.monotonic() - began) / _MAX_TIME_SHARE)

    def _write(self, state: SearchState, builder: FamilyBuilder) -> None:
        serial, rung_files = self._index["serial"] + 1, dict(self._index["rung_files"])
        prefix = f"state-{serial}"
        with staged(self._folder, _INDEX_FILE, replaces=[f"state-{serial - 1}"]) as staging:
            for key in {str(rung["sparsity"]) for rung in state.ledger.rungs} - rung_files.keys():
                rung_files[key] = write_shards(staging, f"rung-{key}/rung", _flatten(builder.rung(float(key))))
            weights = ((target.name, target.matrix.to(target.dtype)) for target in state.targets)
            index = {
                "serial": serial,
                "identity": self._identity,
                "ledger": asdict(state.ledger),
                "origin": self._rows.origin,
                "row_files": write_shards(staging, f"{prefix}/rows", kinds_to_tensors(self._rows.flattened()).items()),
                "rung_files": rung_files,
                "weight_files": write_shards(staging, f"{prefix}/weights", weights),
                "store_files": {
                    name: write_shards(staging, f"{prefix}/{name}", _flatten(store))
                    for name, store in state.stores.items()
                },
            }
            kept = {
                name: self._index["digests"][name] for names in self._index["rung_files"].values() for name in names
            }
            new = {path.relative_to(staging).as_posix(): _digest(path) for path in staging.rglob("*.safetensors")}
            index["digests"] = kept | new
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


def fingerprint(model: PreTrainedModel) -> str:
    settings = json.loads(model.config.to_json_string())
    settings.pop("transformers_version", None)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flatten(store: Store) -> Iterator[tuple[str, Tensor]]:
    for name, bundle in store.items():
        for key, tensor in bundle.items():
            yield f"{name}/{key}", tensor
