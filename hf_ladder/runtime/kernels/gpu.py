"""Products with a compressed matrix on CUDA. Triton compiles the kernel on first use, and caches the result."""

import logging
import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_ladder.family.quantized import width_of
from hf_ladder.runtime.bitmask import padded, with_slack
from hf_ladder.runtime.layout import Layout
from hf_ladder.runtime.products import KernelProducts
from hf_ladder.utils.bits import ones_before
from hf_ladder.utils.tensor_store import Tensors

logger = logging.getLogger(__name__)

#: How much of a row's mask one thread takes. More needs fewer threads, but more registers in each.
_RUN_BYTES = 4
#: For each kind of matrix that the kernel has been compiled for, whether it gave torch's results.
_verdicts: dict[tuple[object, ...], bool] = {}


class Tiling(NamedTuple):
    """How the kernel shares a matrix among its programs and their threads."""

    sequences_at_once: int
    run_bytes: int
    runs: int

    @property
    def warps(self) -> int:
        return min(32, self.runs // 32)


class GpuProducts(KernelProducts):
    direct_tokens = 3
    tile_bytes = 32 << 20

    def __init__(self, parts: Tensors, columns: int) -> None:
        super().__init__(parts, columns)
        #: The compiled kernel for products, and for expanding, by whether it takes inputs.
        self._kernels: dict[bool, Any] = {}

    @property
    def uses_kernels(self) -> bool:
        return super().uses_kernels and self._is_trusted and all(_verdicts.values())

    def multiply_directly(self, inputs: Tensor, outputs: Tensor, tokens: int, rows: range) -> None:
        # The kernel is compiled for aligned tensors, which a view need not be.
        self._launch(inputs.clone() if inputs.data_ptr() % 16 else inputs, outputs, tokens, rows)

    def expand(self, tile: Tensor, rows: range) -> None:
        self._launch(None, tile, 1, rows)

    @cached_property
    def tiling(self) -> Tiling:
        """The quickest on an H100. More rows share the work on the inputs, but a small matrix needs many programs."""
        weights = self._height * self.columns
        runs = 2 ** math.ceil(math.log2(padded(self.columns) / (8 * _RUN_BYTES)))
        return Tiling(8 if weights > 1 << 25 else 4 if weights > 1 << 23 else 2, _RUN_BYTES, max(32, runs))

    @property
    def _height(self) -> int:
        """An expert's rows, or all of them if the layout does not tell the experts apart."""
        return self.parts["row_scales"].shape[1] if self.layout.is_quantized else len(self.parts["starts"]) - 1

    @cached_property
    def arguments(self) -> dict[str, object]:
        """The kernel's arguments that describe the matrix, in its order."""
        parts, is_quantized = self.parts, self.layout.is_quantized
        has_exact = is_quantized and len(parts["exact_places"]) > 0
        return {
            "survivors": self.largest_part,
            "starts": self._starts() if self.layout is Layout.MASKED_CODES else parts.get("starts"),
            **{name: parts.get(name) for name in ("mask", "outer", "mask_starts")},
            "levels": with_slack(parts["levels"]) if is_quantized else None,
            **{name: parts.get(name) for name in ("row_scales", "column_scales")},
            **{name: parts[name] if has_exact else None for name in ("exact_places", "exact_values")},
            "exact_starts": self._exact_starts() if has_exact else None,
            "height": self._height if is_quantized else 0,
            "columns": self.columns,
            "width": width_of(parts["levels"]) if is_quantized else 0,
            "sequences_at_once": self.tiling.sequences_at_once,
            "runs": self.tiling.runs,
            "run_bytes": self.tiling.run_bytes,
        }

    def _launch(self, inputs: Tensor | None, outputs: Tensor, tokens: int, rows: range) -> None:
        step, has_inputs = self.tiling.sequences_at_once, inputs is not None
        grid = (rows.stop - 1) // step - rows.start // step + 1, tokens, 1
        arguments = inputs, outputs, rows.start, rows.stop, *self.arguments.values()
        with torch.cuda.device_of(outputs):
            if (kernel := self._kernels.get(has_inputs)) is not None:
                kernel[grid](*arguments)  # for Triton to find it again would take longer than the product
                return
            from hf_ladder.runtime.kernels.gpu_code import decode_rows  # torch comes without Triton on Windows

            launch = decode_rows[grid]
            self._kernels[has_inputs] = launch(*arguments, num_warps=self.tiling.warps, enable_fp_fusion=True)

    def _starts(self) -> Tensor:
        """How many codes lie before each row. The layout itself says so for only some rows."""
        mask = self.parts["mask"]
        return ones_before(mask.flatten(), torch.arange(len(mask), device=mask.device) * padded(self.columns))

    def _exact_starts(self) -> Tensor:
        """How many exact weights lie before each program's rows."""
        places, rows, step = self.parts["exact_places"], self.parts["row_scales"].numel(), self.tiling.sequences_at_once
        firsts = torch.arange(0, rows + step, step, device=places.device) * self.columns
        return torch.searchsorted(places.long(), firsts)

    @cached_property
    def _is_trusted(self) -> bool:
        parts = self.parts
        sizes = self.tiling, self.columns, len(parts.get("levels", ())), len(parts.get("exact_places", ())) > 0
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
        parts, height = self.parts, self._height
        # Some rows of one expert, from the first that has an exact weight.
        first = int(parts["exact_places"][0]) // self.columns if len(parts.get("exact_places", ())) else 0
        rows = range(first, min(first + 3 * self.tiling.sequences_at_once, (first // height + 1) * height))
        wanted = self.decompress(rows).float()
        inputs = torch.arange(2 * self.columns, device=wanted.device).sin().view(2, -1).to(self.dtype)
        tile, outputs = inputs.new_empty(len(rows), padded(self.columns)), inputs.new_empty(2, len(rows))
        for _ in range(2):  # a kernel that has been compiled is launched in another way
            self.expand(tile.zero_(), rows)
            self.multiply_directly(inputs, outputs.zero_(), 2, rows)
        rounding = max(2 * torch.finfo(self.dtype).eps, 1e-5)
        torch.testing.assert_close(tile[:, : self.columns].float(), wanted, rtol=rounding, atol=1e-7)
        terms = inputs.float()[:, None] * wanted  # a matrix product might be taken in TF32
        allowed = 4 * rounding * float(terms.norm(dim=2).max()) + 1e-7
        torch.testing.assert_close(outputs.float(), terms.sum(2), rtol=rounding, atol=allowed)
