"""A rung's size: the bytes of the tensors that the sparse runtime holds for it."""

from collections.abc import Callable, Sequence
from itertools import chain

from torch import Tensor, nn

from hf_ladder.models.targets import Target
from hf_ladder.runtime.bitmask import compressed_bytes


def held_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))


def rung_bytes(dense_bytes: int, targets: Sequence[Target], mask: Callable[[Target], Tensor]) -> int:
    """`mask` gives each target's mask as (outputs, inputs), or as a stack of those."""
    total = dense_bytes
    for target in targets:
        item_size = target.dtype.itemsize
        total += compressed_bytes(mask(target).flatten(0, -2), item_size) - target.size * item_size
    return total
