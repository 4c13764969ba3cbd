"""A rung's size: the bytes of the tensors that the sparse runtime holds for it."""

from collections.abc import Mapping
from itertools import chain

from torch import Tensor, nn

from hf_ladder.family.quantized import Quantized
from hf_ladder.models.targets import Target
from hf_ladder.runtime.bitmask import compressed_bytes
from hf_ladder.runtime.codes import code_bytes
from hf_ladder.utils.bits import count_nonzero


def held_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))


def rung_bytes(dense_bytes: int, held: Mapping[Target, int]) -> int:
    """The size of a whole rung, given the bytes that are `held` for each tensor that the runtime compresses."""
    return dense_bytes + sum(size - target.size * target.dtype.itemsize for target, size in held.items())


def pruned_bytes(target: Target, mask: Tensor) -> int:
    """The bytes held for a target whose `mask` is (outputs, inputs), or a stack of those."""
    return compressed_bytes(mask.flatten(0, -2), target.dtype.itemsize)


def quantized_bytes(matrix: Quantized) -> int:
    """The bytes held for a `matrix` of (experts, outputs, inputs)."""
    experts, outputs, inputs = matrix.mask.shape
    held = code_bytes((experts, outputs, inputs), count_nonzero(matrix.mask), matrix.width, matrix.needs_mask)
    return held + matrix.exact_places.nbytes + matrix.exact_values.nbytes
