"""The products of one decoding step in ggml, llama.cpp's tensor library, with nothing around them."""

import ctypes
import time
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

#: ggml's numbers for them.
TYPES = {"F32": 0, "Q2_K": 10, "Q4_K": 12, "IQ2_XXS": 16}
#: Its slowest quantizer would take minutes on whole matrices, so this many random rows are repeated.
_DISTINCT_ROWS = 32


class _Settings(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("allocates_later", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (c_void_p, _Settings),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class Products:
    """`repacked` interleaves the rows, as llama.cpp does when it loads a type that has such a kernel."""

    def __init__(self, library: Path, kind: str, shapes: list[torch.Size], tokens: int, repacked: bool) -> None:
        self._ggml = ggml = ctypes.CDLL(str(library))
        for name, (result, *arguments) in _SIGNATURES.items():
            getattr(ggml, name).restype, getattr(ggml, name).argtypes = result, arguments
        self._backend = ggml.ggml_backend_cpu_init()
        ggml.ggml_backend_cpu_set_n_threads(self._backend, torch.get_num_threads())
        weights, rest = (ggml.ggml_init(_Settings(1 << 22, None, True)) for _ in range(2))
        self._graph = ggml.ggml_new_graph(rest)
        contents, self.bytes = [], 0
        for rows, columns in shapes:
            matrix = ggml.ggml_new_tensor_2d(weights, TYPES[kind], columns, rows)
            inputs = ggml.ggml_new_tensor_2d(rest, TYPES["F32"], columns, tokens)
            ggml.ggml_build_forward_expand(self._graph, ggml.ggml_mul_mat(rest, matrix, inputs))
            packed = self._random_rows(TYPES[kind], columns).repeat(rows // _DISTINCT_ROWS, 1)
            contents += [(matrix, packed), (inputs, torch.randn(tokens, columns))]
            self.bytes += packed.nbytes
        plain = ggml.ggml_backend_cpu_buffer_type()
        ggml.ggml_backend_alloc_ctx_tensors_from_buft(weights, self._repacking_memory() if repacked else plain)
        ggml.ggml_backend_alloc_ctx_tensors_from_buft(rest, plain)
        for tensor, values in contents:
            ggml.ggml_backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)

    def seconds_a_step(self, steps: int) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            assert self._ggml.ggml_backend_graph_compute(self._backend, self._graph) == 0
        return (time.perf_counter() - began) / steps

    def _random_rows(self, kind: int, columns: int) -> torch.Tensor:
        rows, importance = torch.randn(_DISTINCT_ROWS, columns) / 50, torch.ones(columns)
        packed = torch.empty(_DISTINCT_ROWS, self._ggml.ggml_row_size(kind, columns), dtype=torch.uint8)
        self._ggml.ggml_quantize_chunk(kind, rows.data_ptr(), packed.data_ptr(), 0, *rows.shape, importance.data_ptr())
        return packed

    def _repacking_memory(self) -> int:
        registry = self._ggml.ggml_backend_cpu_reg()
        address = self._ggml.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
        return ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(None)[0]
