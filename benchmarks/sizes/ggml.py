"""llama.cpp's own quantizers, one type for all the blocks' matrices, with an importance matrix."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any

import gguf
import torch
from transformers.pytorch_utils import Conv1D

from .. import protocol
from .trial import Row, Trial, block_layers


def quantize(trial: Trial, types: list[str]) -> Iterator[Row]:
    library = ctypes.CDLL(str(trial.libggml))
    library.ggml_quantize_chunk.restype = ctypes.c_size_t
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    importance = _mean_squared_inputs(trial.dense_model(), trial.calibration_rows)
    for name in types:
        model, kind, cost = trial.dense_model(), gguf.GGMLQuantizationType[name], {}
        with protocol.cost(cost):
            for layer_name, layer in block_layers(model).items():
                matrix = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
                matrix.copy_(_rounded(library, kind, matrix, importance[layer_name]))
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        yield {"setting": name, "bits": 8 * block_bytes / block_weights, **cost, **trial.scores(model)}


@torch.no_grad()
def _mean_squared_inputs(model: Any, rows: torch.Tensor) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for name, layer in block_layers(model).items():

        def add(layer: torch.nn.Module, inputs: tuple[torch.Tensor], name: str = name) -> None:
            found[name] = found.get(name, 0) + inputs[0].square().sum((0, 1)) / rows.numel()

        layer.register_forward_pre_hook(add)
    for batch in rows.split(4):
        model.base_model(batch, use_cache=False)
    return found


def _rounded(library: Any, kind: Any, matrix: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    # ggml's rows are whole blocks. Where ours are not, as many are joined as it takes.
    joined = block_weights // math.gcd(block_weights, matrix.shape[1])
    rows, importance = matrix.reshape(-1, joined * matrix.shape[1]).contiguous(), importance.repeat(joined)
    packed = torch.empty(len(rows), rows.shape[1] // block_weights * block_bytes, dtype=torch.uint8)
    written = library.ggml_quantize_chunk(
        kind, rows.data_ptr(), packed.data_ptr(), 0, *rows.shape, importance.data_ptr()
    )
    assert written == packed.numel()
    return torch.from_numpy(gguf.dequantize(packed.numpy(), kind)).view(matrix.shape)
