"""Products with a compressed matrix on CUDA. Triton compiles the kernel on first use, and caches the result."""

import logging
from functools import cached_property

import torch
from torch import Tensor

from hf_ladder.family.quantized import width_of
from hf_ladder.runtime.bitmask import padded
from hf_ladder.runtime.codes import ROWS_PER_START
from hf_ladder.runtime.products import KernelProducts, Products

logger = logging.getLogger(__name__)

#: For each kind of matrix that the kernel has been compiled for, whether it gave torch's results.
_verdicts: dict[tuple[object, ...], bool] = {}


class GpuProducts(KernelProducts):
    direct_tokens = 4
    tile_bytes = 32 << 20

    def multiply(self, inputs: Tensor, rows: range) -> Tensor:
        if self.is_dense or not self._is_trusted or not all(_verdicts.values()):
            return Products.multiply(self, inputs, rows)
        return super().multiply(inputs, rows)

    def multiply_directly(self, inputs: Tensor, outputs: Tensor, tokens: int, rows: range) -> None:
        self._launch(inputs, outputs, tokens, rows)

    def expand(self, tile: Tensor, rows: range) -> None:
        self._launch(None, tile, 1, rows)

    def arguments(self, inputs: Tensor | None, outputs: Tensor, rows: range) -> dict[str, object]:
        """Of the kernel."""
        parts, is_quantized = self.parts, "codes" in self.parts
        has_exact = is_quantized and len(parts["exact_places"]) > 0
        expert = rows.start // parts["row_scales"].shape[1] if is_quantized else 0
        return {
            "inputs": inputs,
            "outputs": outputs,
            "survivors": self.largest_part,
            **{name: parts.get(name) for name in ("mask", "starts", "outer", "mask_starts", "levels", "row_scales")},
            "column_scales": parts["column_scales"][expert] if is_quantized else None,
            **{name: parts[name] if has_exact else None for name in ("exact_places", "exact_values")},
            "exact_starts": self._exact_starts if has_exact else None,
            "start": rows.start,
            "stop": rows.stop,
            "columns": self.columns,
            "width": width_of(parts["levels"]) if is_quantized else 0,
        }

    def _launch(self, inputs: Tensor | None, outputs: Tensor, tokens: int, rows: range) -> None:
        from hf_ladder.runtime.kernels.gpu_code import decode_rows  # torch comes without Triton on Windows

        blocks = (rows.stop - 1) // ROWS_PER_START - rows.start // ROWS_PER_START + 1
        with torch.cuda.device_of(outputs):
            decode_rows[blocks, tokens](**self.arguments(inputs, outputs, rows), num_warps=8)

    @cached_property
    def _exact_starts(self) -> Tensor:
        """How many exact weights lie before each block of rows."""
        places, rows = self.parts["exact_places"], self.parts["row_scales"].numel()
        firsts = torch.arange(0, rows + ROWS_PER_START, ROWS_PER_START, device=places.device) * self.columns
        return torch.searchsorted(places.long(), firsts)

    @cached_property
    def _is_trusted(self) -> bool:
        parts = self.parts
        sizes = self.columns, len(parts.get("levels", ())), len(parts.get("exact_places", ())) > 0
        kind = self.largest_part.device, *((name, part.dtype) for name, part in parts.items()), *sizes
        if kind not in _verdicts:
            _verdicts[kind] = all(_verdicts.values()) and self._passes_its_check()
        return _verdicts[kind]

    def _passes_its_check(self) -> bool:
        try:
            self._compare_with_torch()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its C compiler and the driver each fail in their own way
            logger.warning(
                "The Triton kernel for compressed matrices does not work here, so torch's own operations are used. "
                "They give the same results, far more slowly. %s: %s",
                type(error).__name__,
                error,
            )
            return False
        return True

    def _compare_with_torch(self) -> None:
        parts = self.parts
        height = parts["row_scales"].shape[1] if "codes" in parts else len(parts["starts"]) - 1
        # Some rows of one expert, from the first that has an exact weight.
        first = int(parts["exact_places"][0]) // self.columns if len(parts.get("exact_places", ())) else 0
        rows = range(first, min(first + 3 * ROWS_PER_START, (first // height + 1) * height))
        wanted = self.decompress(rows).float()
        inputs = torch.arange(2 * self.columns, device=wanted.device).sin().view(2, -1).to(self.dtype)
        tile, outputs = inputs.new_empty(len(rows), padded(self.columns)), inputs.new_empty(2, len(rows))
        self.expand(tile, rows)
        self.multiply_directly(inputs, outputs, 2, rows)
        rounding = max(2 * torch.finfo(self.dtype).eps, 1e-5)
        torch.testing.assert_close(tile[:, : self.columns].float(), wanted, rtol=rounding, atol=1e-7)
        terms = inputs.float()[:, None] * wanted  # a matrix product might be taken in TF32
        allowed = 4 * rounding * float(terms.norm(dim=2).max()) + 1e-7
        torch.testing.assert_close(outputs.float(), terms.sum(2), rtol=rounding, atol=allowed)
