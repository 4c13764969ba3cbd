"""What can be done with a compressed matrix, by torch's own operations. A device's kernels are a subclass."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from hf_ladder.runtime.bitmask import decompress, padded
from hf_ladder.runtime.codes import decompress_codes, look_up
from hf_ladder.runtime.layout import Layout
from hf_ladder.utils.linalg import matmul
from hf_ladder.utils.rounding import saturate
from hf_ladder.utils.tensor_store import Tensors


class Products:
    """Multiplies by a compressed matrix, or decompresses it. The `rows` that a method takes are of one expert."""

    def __init__(self, parts: Tensors, columns: int) -> None:
        self.parts, self.columns, self.like, self.dtype = parts, columns, parts["like"], parts["like"].dtype
        self.layout = Layout.of(parts)
        self.largest = "codes" if self.layout.is_quantized else "values"
        self.largest_part = parts[self.largest]

    def decompress(self, rows: range) -> Tensor:
        if self.layout.is_quantized:
            return saturate(decompress_codes(self.layout, self.parts, rows), self.dtype)
        return decompress(self.layout, self.parts, rows, self.columns)

    def multiply(self, inputs: Tensor, rows: range) -> Tensor:
        """`inputs` (..., columns) times the transpose of those rows."""
        return torch.nn.functional.linear(inputs, self.decompress(rows))

    def look_up(self, numbers: Tensor) -> Tensor:
        """The numbered rows of quantized embeddings."""
        return saturate(look_up(self.parts, numbers), self.dtype)


class KernelProducts(Products, ABC):
    """Products by a device's kernels: directly for a few tokens, and by expanding tiles of rows for many."""

    #: With more tokens than this, it is quicker to expand the rows once and take a dense product.
    direct_tokens: int
    #: Rows are expanded this many bytes at a time, so that the product finds them in the cache.
    tile_bytes: int

    @property
    def uses_kernels(self) -> bool:
        return self.layout is not Layout.DENSE

    @abstractmethod
    def multiply_directly(self, inputs: Tensor, outputs: Tensor, tokens: int, rows: range) -> None:
        """Write the products into `outputs`. Both tensors are contiguous."""

    @abstractmethod
    def expand(self, tile: Tensor, rows: range) -> None:
        """Write the rows with their zeros, each padded to whole words."""

    def multiply(self, inputs: Tensor, rows: range) -> Tensor:
        if not self.uses_kernels:
            return super().multiply(inputs, rows)
        tokens, shape = inputs.numel() // self.columns, (*inputs.shape[:-1], len(rows))
        if tokens > self.direct_tokens:
            return self._multiply_by_tiles(inputs.reshape(tokens, -1), rows).view(shape)
        outputs = inputs.new_empty(shape)
        if tokens:
            self.multiply_directly(inputs.contiguous(), outputs, tokens, rows)
        return outputs

    def _multiply_by_tiles(self, inputs: Tensor, rows: range) -> Tensor:
        columns = padded(self.columns)
        if columns > self.columns:
            inputs = torch.nn.functional.pad(inputs, (0, columns - self.columns))
        step = padded(max(self.tile_bytes // (columns * inputs.element_size()), len(inputs)))
        tile, outputs = inputs.new_empty(min(step, len(rows)), columns), inputs.new_empty(len(inputs), len(rows))
        for first in range(0, len(rows), step):
            some = rows[first : first + step]
            self.expand(tile, some)
            matmul(inputs.detach(), tile[: len(some)].T, out=outputs[:, first : first + step])
        return outputs
