"""Telling one model from another by all of its weights, whichever dtype each was loaded in."""

from collections.abc import Iterable, Mapping

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from hf_ladder.models.placement import embedding_table, real_tensors
from hf_ladder.utils.bits import raw_bytes
from hf_ladder.utils.rounding import dtype_name, is_cast_of

#: For each dtype, by its name: a digest of all of a model's weights, rounded to that dtype.
Identity = dict[str, str]

_16_BIT_DTYPES = (torch.bfloat16, torch.float16)
#: Values are rounded this many at a time, so that they are still in the processor's cache when they are hashed.
_VALUES_AT_ONCE = 1 << 19
#: An imprint keeps about this many values of a tensor, and at least a few from each of its rows.
_SAMPLED_VALUES, _SAMPLED_PER_ROW = 1021, 4


def identity_of(model: PreTrainedModel) -> Identity:
    """Digest all of a model's weights in each 16-bit dtype and, if its values need that precision, in float32."""
    weights = {name: tensor for name, tensor in real_tensors(model).items() if tensor.is_floating_point()}
    return digests(weights, (*_16_BIT_DTYPES, torch.float32) if _needs_float32(model) else _16_BIT_DTYPES)


def is_same_model(first: Identity, second: Identity) -> bool:
    """Whether the weights are equal or, if either model has only 16 bits of them, equal once both are rounded."""
    shared = first.keys() & second.keys()
    if "float32" in shared:
        return first["float32"] == second["float32"]
    return any(first[dtype] == second[dtype] for dtype in shared)


def digests(tensors: Mapping[str, Tensor], dtypes: Iterable[torch.dtype]) -> Identity:
    """For each of `dtypes`, a digest of the tensors' names and shapes, and of all their values rounded to it."""
    hashes = {dtype: xxhash.xxh3_128() for dtype in dtypes}
    for name, tensor in sorted(tensors.items()):
        for running in hashes.values():
            running.update(f"{name} {list(tensor.shape)}\n".encode())
        for values in tensor.detach().flatten().split(_VALUES_AT_ONCE):
            values = values.cpu()
            for dtype, running in hashes.items():
                running.update(raw_bytes(values.to(dtype)))
    return {dtype_name(dtype): running.hexdigest() for dtype, running in hashes.items()}


def _needs_float32(model: PreTrainedModel) -> bool:
    """Whether the embeddings need over 16 bits. Norms and routers may be kept in 32 even in a 16-bit model."""
    values = embedding_table(model).flatten()[:_VALUES_AT_ONCE].float()
    return not any(torch.equal(values.to(dtype).float(), values) for dtype in _16_BIT_DTYPES)


class Imprint:
    """Tells whether some tensors have been changed since, other than by giving them another dtype.

    The digests notice a change to any value that rounding does not hide. A sample notices finer ones too.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._samples = {name: _sample(tensor) for name, tensor in tensors.items()}
        self._digests = {name: digests({name: tensor}, _16_BIT_DTYPES) for name, tensor in tensors.items()}

    def differs_from(self, tensors: Mapping[str, Tensor]) -> bool:
        return not all(self._is_same(name, tensors[name]) for name in tensors.keys() & self._samples.keys())

    def _is_same(self, name: str, tensor: Tensor) -> bool:
        # One dtype at a time, since the first nearly always settles it.
        roundings = (digests({name: tensor}, [dtype]) for dtype in _16_BIT_DTYPES)
        is_alike = is_cast_of(_sample(tensor), self._samples[name])
        return is_alike and any(is_same_model(each, self._digests[name]) for each in roundings)


def _sample(tensor: Tensor) -> Tensor:
    """A few values from every row, since training may change the embeddings of only a few tokens."""
    rows = torch.atleast_2d(tensor).flatten(1)
    per_row = max(_SAMPLED_PER_ROW, _SAMPLED_VALUES // max(1, len(rows)))
    return rows[:, :: 1 + rows.shape[1] // per_row].to("cpu", copy=True)
