"""From a family's tensors to the parts that the sparse runtime holds, on the device where they will stay.

Files keep a matrix's survivors in the runtime's own order, so most are never made dense on the way.
"""

import torch
from torch import Tensor

from hf_ladder.errors import LadderError
from hf_ladder.family.family import Family
from hf_ladder.rung_names import RungName
from hf_ladder.runtime.bitmask import compress
from hf_ladder.runtime.codes import compress_codes
from hf_ladder.runtime.compressed import Compressed
from hf_ladder.utils.bits import pack, picked
from hf_ladder.utils.tensor_store import Tensors


def build_parts(
    family: Family, rung: RungName, name: str, holder: Compressed, device: torch.device, dtype: torch.dtype
) -> Tensors:
    if name in family.quantized:
        return _of_codes(family, rung, name, holder, device)
    if family.shared_values or holder.transposed:

        def as_held(tensor: Tensor) -> Tensor:
            return tensor.view(holder.experts or 1, -1, tensor.shape[-1]).mT if holder.transposed else tensor

        kept = as_held(family.mask(rung, name, device)).contiguous()
        values, mask = picked(as_held(family.tensor(rung, name, device)), kept), pack(kept)
    else:
        values, mask = family.section(rung, name, "values"), family.packed_mask(rung, name, device)
    return compress(values.to(device, dtype), mask, holder.rows, holder.columns)


def _of_codes(family: Family, rung: RungName, name: str, holder: Compressed, device: torch.device) -> Tensors:
    stored = family.packed(rung, name)
    if len(stored["row_scales"]) != (holder.experts or 1):
        raise LadderError("The family is damaged: its scales do not fit the model's experts.")
    if holder.transposed:
        codes = family.codes(rung, name, device).transposed()
        return compress_codes(codes.packed(), pack(codes.mask))
    return compress_codes(stored, family.packed_mask(rung, name, device))
