"""The forms in which the sparse runtime holds a matrix."""

from enum import Enum

from hf_ladder.family.quantized import PARTS
from hf_ladder.utils.tensor_store import Tensors


class Layout(Enum):
    """Each is defined by the names of its parts, which bitmask.py and codes.py make."""

    DENSE = frozenset({"values"})
    BITMASK = frozenset({"values", "mask", "starts"})
    NESTED_BITMASK = frozenset({"values", "mask", "starts", "outer", "mask_starts"})
    CODES = frozenset(PARTS)
    MASKED_CODES = frozenset({*PARTS, "mask", "starts"})

    @classmethod
    def of(cls, parts: Tensors) -> "Layout":
        """The layout of some parts. Stored apart from them, it would go stale when another thread selects a rung."""
        return cls(frozenset(parts) - {"like"})

    @property
    def is_quantized(self) -> bool:
        return self in (Layout.CODES, Layout.MASKED_CODES)
