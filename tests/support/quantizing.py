"""What the tests of quantization share."""

from itertools import chain

from hf_ladder import LadderPruningConfig, quantize_ladder
from tests.support.tiny import QUICK, make_ids, make_model, prune

#: Wide enough for the scales and the masks' padding not to outweigh the codes.
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.12}
NO_SEEDED_ROWS = LadderPruningConfig(seeded_rows=0)


def wide_model(architecture="llama", **overrides):
    return make_model(architecture, **WIDE | overrides)


def quantize(family, bits=3, dense=False, rows=None):
    return quantize_ladder(family, bits, make_ids() if rows is None else rows, config=NO_SEEDED_ROWS, dense_model=dense)


def quantized_family(architecture="llama", bits=3, sparsities=(0.1, 0.6), **overrides):
    family = prune(make_model(architecture, **overrides), sparsities=sparsities, **QUICK)
    return quantize(family, bits, make_model(architecture, **overrides))


def held_bytes(model, part=""):
    return sum(tensor.nbytes for name, tensor in chain(model.named_parameters(), model.named_buffers()) if part in name)
