"""What stands in a module for its weight, so that the model's own code runs unchanged."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hf_ladder.errors import INFERENCE_ONLY, LadderError
from hf_ladder.family.quantized import Quantized, width_of
from hf_ladder.runtime.bitmask import compress, decompress
from hf_ladder.runtime.codes import compress_codes, decompress_codes, look_up
from hf_ladder.utils.linalg import MATMULS
from hf_ladder.utils.rounding import saturate
from hf_ladder.utils.tensor_store import Tensors


class Compressed(nn.Module):
    """The buffers of one target. A stack of experts is one tall matrix.

    The buffer `like` is empty. It has the dtype and the device that the model has been given.
    """

    _buffers: Any

    def __init__(self, shape: torch.Size, transposed: bool, experts: int | None) -> None:
        super().__init__()
        self.shape, self.transposed, self.experts = shape, transposed, experts

    def fill(self, weight: Tensor) -> None:
        """`weight` is in the parameter's own layout."""
        stack = weight.view(self.experts or 1, -1, weight.shape[-1])
        matrix = (stack.mT if self.transposed else stack).flatten(0, 1)
        self._hold(compress(matrix), matrix.shape, weight.dtype)

    def fill_codes(self, codes: Quantized, dtype: torch.dtype) -> None:
        """Likewise. `dtype` is that of the products."""
        if len(codes.mask) != (self.experts or 1):
            raise LadderError("The family is damaged: its scales do not fit the model's experts.")
        stack = codes.transposed() if self.transposed else codes
        self._hold(compress_codes(stack), stack.mask.flatten(0, 1).shape, dtype)

    def _hold(self, parts: Tensors, shape: torch.Size, dtype: torch.dtype) -> None:
        self.rows, self.columns = shape
        self._buffers.clear()
        for name, part in parts.items():
            self.register_buffer(name, part)
        self.register_buffer("like", torch.empty(0, dtype=dtype, device=part.device), persistent=False)

    def decompress(self, rows: range) -> Tensor:
        if "codes" in self.parts:
            return saturate(decompress_codes(self.parts, rows), self.parts["like"].dtype)
        return decompress(self.parts, rows, self.columns)

    @property
    def parts(self) -> Tensors:
        return self._buffers

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Only values follow the model's dtype. The kernels take that of every other part on trust."""
        for name, part in self.parts.items():
            follows = name in ("values", "like")
            self.parts[name] = convert(part) if follows else part.to(convert(part[:0]).device)
        return self

    def whole(self) -> "Weight":
        return Weight(self, None if self.experts else range(self.rows), self.transposed)

    def extra_repr(self) -> str:
        layout = "nested bitmask" if "outer" in self.parts else "bitmask" if "mask" in self.parts else "dense"
        width = f", {width_of(self.parts['levels'])} bits" if "codes" in self.parts else ""
        return f"{tuple(self.shape)}, {layout}{width}"


@dataclass(frozen=True, eq=False)
class Weight:
    """Acts as a tensor. Products with it use the compressed form; for anything else it is decompressed."""

    source: Compressed
    #: Of the (outputs, inputs) matrix. None for a whole stack of experts.
    rows: range | None
    #: Whether it stands for the transpose of those rows.
    flipped: bool

    @property
    def dtype(self) -> torch.dtype:
        return self.source.parts["like"].dtype

    @property
    def device(self) -> torch.device:
        return self.source.parts["like"].device

    @property
    def shape(self) -> torch.Size:
        if self.rows is None:
            return self.source.shape
        outputs, inputs = len(self.rows), self.source.columns
        return torch.Size((inputs, outputs) if self.flipped else (outputs, inputs))

    @property
    def T(self) -> "Tensor | Weight":
        return self.dense().T if self.rows is None else replace(self, flipped=not self.flipped)

    def dense(self) -> Tensor:
        source = self.source
        matrix = source.decompress(self.rows or range(source.rows))
        if self.rows is None:
            matrix = matrix.view(source.experts or 1, -1, source.columns)
        return (matrix.mT if self.flipped else matrix).reshape(self.shape)

    def __getitem__(self, index: Any) -> "Tensor | Weight":
        is_number = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        if self.rows is not None or len(self.shape) != 3 or not is_number:
            return self.dense()[index]
        height, expert = self.source.rows // self.shape[0], range(self.shape[0])[int(index)]
        return replace(self, rows=range(expert * height, (expert + 1) * height))

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.dense() @ other

    def __getattr__(self, name: str) -> object:
        # A change in place would be made to a copy, and lost.
        if name.startswith("_") or name.endswith("_") or name == "data" or not hasattr(Tensor, name):
            raise AttributeError(f"A compressed weight has no {name}. {INFERENCE_ONLY}")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is nn.functional.embedding and isinstance(args[1], Weight) and args[1]._is_a_table(kwargs):
            rows = look_up(args[1].source.parts, args[0].flatten())
            return saturate(rows, args[1].dtype).view(*args[0].shape, rows.shape[1])
        inputs: Any = None
        weight = bias = None
        if func is nn.functional.linear and len(args) > 1:
            inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        elif func is torch.addmm and not kwargs:
            bias, inputs, weight = args
        elif func in MATMULS and not kwargs:
            inputs, weight = args
        if isinstance(weight, Weight) and weight._fits(inputs, flipped=func is not nn.functional.linear):
            needs_graph = inputs.requires_grad and torch.is_grad_enabled()
            outputs = _NoGradient.apply(inputs, weight) if needs_graph else weight._product(inputs)
            return outputs if bias is None else outputs + bias
        args, kwargs = tree_map_only(Weight, Weight.dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _is_a_table(self, options: dict[str, object] | None) -> bool:
        """Whether `embedding` can decode only the rows that it needs."""
        parts = self.source.parts
        is_plain = "codes" in parts and "mask" not in parts and not len(parts["exact_places"])
        is_whole = self.rows == range(self.source.rows) and not self.flipped
        return is_plain and is_whole and (options or {}).get("max_norm") is None

    def _fits(self, inputs: object, flipped: bool) -> bool:
        """The kernels take addresses, so nothing else may reach them."""
        if self.rows is None or self.flipped != flipped or not isinstance(inputs, Tensor) or not inputs.ndim:
            return False
        return inputs.shape[-1] == self.source.columns and inputs.dtype == self.dtype and inputs.device == self.device

    def _product(self, inputs: Tensor) -> Tensor:
        assert self.rows is not None
        parts, columns = self.source.parts, self.source.columns
        is_double = torch.float64 in (inputs.dtype, parts.get("exact_values", inputs).dtype)
        if inputs.is_cpu and ("mask" in parts or "codes" in parts) and not is_double:
            from hf_ladder.runtime.kernels.cpu import multiply

            return multiply(inputs.reshape(-1, columns), parts, self.rows).view(*inputs.shape[:-1], len(self.rows))
        return nn.functional.linear(inputs, self.source.decompress(self.rows))


class _NoGradient(torch.autograd.Function):
    """Without this, training would go ahead on the norms and embeddings alone."""

    @staticmethod
    def forward(ctx: object, inputs: Tensor, weight: Weight) -> Tensor:
        return weight._product(inputs).detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> NoReturn:
        raise LadderError(INFERENCE_ONLY)
