"""Checking a saved family's tensors and settings before they are used. A downloaded one may hold anything."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from hf_ladder.config import NARROWEST, WIDEST
from hf_ladder.errors import LadderError, explained
from hf_ladder.family.family import Family
from hf_ladder.family.quantized import SCALE_DTYPE, PackedCodes, place_dtype, width_of
from hf_ladder.rung_names import RungName
from hf_ladder.sparsity import masked_count
from hf_ladder.utils.bits import count_bits, packed_bytes
from hf_ladder.utils.typed_json import MALFORMED, read_json

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

#: Given the name of a repo, these have transformers fetch a kernel from it.
_KERNEL_SETTINGS = ("attn_implementation", "experts_implementation")
#: These would bring in a quantizer, or other files in place of those that were checked.
_FORBIDDEN = ("quantization_config", "configuration_files", "fast_tokenizer_files")
#: Where a tokenizer reads its vocabulary. Old checkpoints have stale paths under other keys, which are never read.
_VOCABULARY_FILES = ("vocab", "merges", "vocab_file", "merges_file", "tokenizer_file", "spm_file", "gguf_file")
#: Limits on a config. Higher ones would let a stranger's use up the memory, and lower ones would refuse real models.
_MAX_LABELS = 100_000
_MAX_REPEATS = 4096
_MAX_SIZE = 1 << 31


class VerifiedSections:
    """Reads a family's sections, after checking once that a rung's sizes agree and give its sparsity."""

    def __init__(self, family: Family) -> None:
        self._family = family
        #: Each matrix's masked weights, by rung. None stands for what lies beyond the last rung, where all are.
        self._masked: dict[RungName | None, dict[str, int]] = {
            None: {name: math.prod(shape) for name, shape in family.shapes.items()}
        }
        self._next = dict(pairwise([*family.rungs, None]))
        self._has_good_values: set[RungName] = set()

    def __call__(self, rung: RungName, name: str, section: str) -> Tensor:
        self._verify_positions(rung)
        if section != "positions" and rung not in self._has_good_values:
            self._verify_values(rung)
            self._has_good_values.add(rung)
        return self._family.section(rung, name, section)

    def _verify_positions(self, rung: RungName | None) -> None:
        if rung is None or rung in self._masked:
            return
        self._verify_positions(self._next[rung])
        masked = {
            name: free
            - _count_bits(self._family.section(rung, name, "positions"), free, f"the mask of {name} at {rung}")
            for name, free in self._masked[self._next[rung]].items()
        }
        total = sum(self._masked[None].values())
        if sum(masked.values()) != masked_count(self._family.rungs[rung], total):
            raise LadderError(
                f"The family is damaged: rung {rung} masks {sum(masked.values()):,} of {total:,} weights."
            )
        self._masked[rung] = masked

    def _verify_values(self, rung: RungName) -> None:
        for name in self._family.quantized:
            shape = self._family.shape(rung, name)
            survivors = math.prod(shape) - self._masked[rung].get(name, 0)
            packed = self._family.packed(rung, name)
            if not _codes_fit(packed, shape, survivors) or not self._survive(packed["exact_places"], rung, name):
                raise LadderError(f"The family is damaged: the codes of {name} do not fit its mask at {rung}.")
        if self._family.quantized:
            return
        # Shared values are those of the places that a rung adds to the next one.
        counted_from = self._next[rung] if self._family.shared_values else None
        for name, free in self._masked[counted_from].items():
            values = self._family.section(rung, name, "values")
            if values.shape != (free - self._masked[rung][name],) or values.dtype not in _DTYPES:
                raise LadderError(f"The family is damaged: the values of {name} do not fit its mask at {rung}.")

    def _survive(self, places: Tensor, rung: RungName, name: str) -> bool:
        """Whether the rung keeps all of these places. Only a survivor may have an exact value."""
        if not len(places):
            return True
        places, mask = places.long(), self._family.packed_mask(rung, name)
        return bool((mask[places // 8] >> places % 8 & 1).all())


def _codes_fit(packed: PackedCodes, shape: tuple[int, ...], survivors: int) -> bool:
    """Whether all the parts of some codes have the right sizes and places, which the kernels take on trust."""
    levels, rows, columns = packed["levels"], packed["row_scales"], packed["column_scales"]
    places, values, size = packed["exact_places"], packed["exact_values"], math.prod(shape)
    if (
        levels.shape not in [(2**width,) for width in range(NARROWEST, WIDEST + 1)]
        or not rows.ndim == columns.ndim == 2
    ):
        return False
    dtypes = [each.dtype for each in (packed["codes"], levels, rows, columns, places)]
    return (
        dtypes == [torch.uint8, torch.int8, SCALE_DTYPE, SCALE_DTYPE, place_dtype(size)]
        and values.dtype in _DTYPES
        and packed["codes"].shape == (packed_bytes(survivors, width_of(levels)),)
        and len(rows) == len(columns)
        and (columns.shape[1],) == shape[-1:]
        and rows.numel() * columns.shape[1] == size > 0
        and places.shape == values.shape == (places.numel(),)
        and bool(((places >= 0) & (places < size)).all() and (places.diff() > 0).all())
        and all(part.isfinite().all() for part in (rows, columns, values))
    )


def verify_shapes(found: Mapping[str, tuple[int, ...]], expected: Mapping[str, Tensor]) -> None:
    for name, shape in found.items():
        if name not in expected or expected[name].shape != shape:
            raise LadderError(f"The family's {name} of shape {shape} does not fit the model in its config.json.")


def _count_bits(bitmap: Tensor, length: int, what: str) -> int:
    if bitmap.dtype != torch.uint8 or bitmap.shape != ((length + 7) // 8,):
        raise LadderError(f"The family is damaged: {what} has the wrong size.")
    if length % 8 and int(bitmap[-1]) >> length % 8:
        raise LadderError(f"The family is damaged: {what} goes on past its end.")
    return count_bits(bitmap)


def check_settings(path: Path, allowed: Collection[str] = ()) -> None:
    """Refuse a model's, generation's or tokenizer's config that would have transformers run code or build too much."""
    with explained(f"The family's {path.name} is damaged", *MALFORMED):
        entries = list(_entries(dict(read_json(path))))
    for key, value in entries:
        names_kernel = any(word in key for word in _KERNEL_SETTINGS) and "/" in str(value)
        if names_kernel or (value and key in _FORBIDDEN and key not in allowed):
            raise LadderError(f"The family's {path.name} sets {key}, which a family may not: it could run code.")
        if key in _VOCABULARY_FILES and isinstance(value, str) and Path(value).name != value:
            raise LadderError(f"The family's {path.name} names a file outside the family: {value!r}.")
        if path.name == "config.json" and type(value) is int and value > _limit(key):
            raise LadderError(f"The family's config.json has an absurd {key} of {value:,}.")


def _limit(key: str) -> float:
    """The most that a setting may be. Even on the meta device, a model builds each layer, and some each position."""
    if key == "num_labels":
        return _MAX_LABELS
    words = set(key.split("_"))
    if words & {"layers", "layer", "blocks", "depth"} and not words & {"size", "dim", "vocab"}:
        return _MAX_REPEATS
    return _MAX_SIZE if words & {"positions", "position", "size", "dim"} else float("inf")


def _entries(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key, inner
            yield from _entries(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _entries(inner)
