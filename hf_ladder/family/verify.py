"""Checking a saved family before its tensors are used. A downloaded one may hold anything."""

import math
from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor

from hf_ladder.config import NARROWEST, WIDEST
from hf_ladder.errors import LadderError
from hf_ladder.family.family import Family
from hf_ladder.family.quantized import SCALE_DTYPE, PackedCodes, place_dtype, width_of
from hf_ladder.rung_names import RungName
from hf_ladder.sparsity import masked_count
from hf_ladder.utils.bits import count_bits, packed_bytes

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class VerifiedSections:
    """Before a rung's section is first read, checks that its sizes agree and give its sparsity, allocating nothing."""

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
