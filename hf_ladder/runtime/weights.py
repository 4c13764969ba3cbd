"""What stands in a module for its weight, so that the model's own code runs unchanged."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_ladder.errors import INFERENCE_ONLY, LadderError
from hf_ladder.runtime.compressed import Compressed
from hf_ladder.runtime.layout import Layout
from hf_ladder.utils.linalg import MATMULS

Function = Callable[..., Any]

#: These are answered without decompressing: some from the shape, and some from the model's present dtype and device.
_OF_THE_SHAPE = {"shape", "ndim", "dim", "size", "numel", "nelement", "__len__", "stride", "is_contiguous", "layout"}
_OF_THE_SHAPE |= {"requires_grad", "grad", "grad_fn", "is_leaf", "is_sparse", "is_nested", "is_quantized", "__hash__"}
_OF_THE_TYPE = {"dtype", "device", "is_cpu", "is_cuda", "is_meta", "is_floating_point", "element_size", "itemsize"}
_OF_THE_TYPE |= {"get_device", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
_CHANGES = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class Weight(Tensor):
    """A tensor with no memory of its own. Products use the compressed form; for other values it is decompressed."""

    source: Compressed
    #: Of the (outputs, inputs) matrix. None for a whole stack of experts.
    rows: range | None
    #: Whether it stands for the transpose of those rows.
    flipped: bool
    _views: dict[object, "Weight"]

    def __new__(cls, source: Compressed, rows: range | None, flipped: bool) -> Self:
        shape = source.shape if rows is None else (len(rows), source.columns)[:: -1 if flipped else 1]
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=source.like.dtype, device=source.like.device)
        weight.source, weight.rows, weight.flipped, weight._views = source, rows, flipped, {}
        return weight

    @classmethod
    def of(cls, source: Compressed) -> Self:
        return cls(source, None if source.experts else range(source.rows), source.transposed)

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return Weight, (self.source, self.rows, self.flipped)

    __deepcopy__ = None  # type: ignore[assignment]  # so that a copy is made as above

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Weight({self.source.extra_repr()})"

    def dense(self) -> Tensor:
        """A decompressed copy."""
        source, products = self.source, self.source.products
        matrix = products.decompress(self.rows or range(source.rows))
        matrix = matrix.clone() if products.layout is Layout.DENSE else matrix
        if self.rows is None:
            matrix = matrix.view(source.experts or 1, -1, source.columns)
        return (matrix.mT if self.flipped else matrix).reshape(self.shape).contiguous()

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Function, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if (result := _product(func, args, kwargs)) is not None:
            return result
        if func is nn.functional.embedding and _is_a_table(args[1], args[0], kwargs):
            table = args[1].source
            return table.products.look_up(args[0].flatten()).view(*args[0].shape, table.columns)
        name = _name_of(func)
        if args and isinstance(args[0], Weight):
            if name in _OF_THE_SHAPE:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name in _OF_THE_TYPE:
                return func(args[0].source.like, *args[1:], **kwargs)
            if (view := args[0]._view(name, args[1:])) is not None:
                return view
        return _read_only(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Function, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        return _read_only(func, args, kwargs or {})

    def _view(self, name: str, arguments: tuple[Any, ...]) -> "Weight | None":
        """The result of an operation, if that can stay compressed."""
        if name in ("data", "detach") or (name == "requires_grad_" and arguments == (False,)):
            return self
        if name in ("T", "mT", "t") and self.rows is not None:
            return self._kept_view(self.rows, not self.flipped)
        if name == "__getitem__" and self.rows is None and len(self.source.shape) == 3 and _is_a_number(arguments[0]):
            experts = self.source.shape[0]
            height, expert = self.source.rows // experts, range(experts)[int(arguments[0])]
            return self._kept_view(range(expert * height, (expert + 1) * height), self.flipped)
        return None

    def _kept_view(self, rows: range, flipped: bool) -> "Weight":
        if rows not in self._views:
            self._views[rows] = Weight(self.source, rows, flipped)
        return self._views[rows]


class WeightView(Tensor):
    """A slice or another view of a `Weight`. Its memory is a copy, so it refuses a write that would be lost."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Function, types: object, args: Any = (), kwargs: Any = None) -> object:
        return _read_only(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def _read_only(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Call `func` with plain tensors for weights and their views. It may not write to one, nor may its result."""
    name = _name_of(func).partition(".")[0]  # an operator's name ends in its overload's
    is_in_place = name in _CHANGES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    written = (args[0] if args else kwargs.get("tensor")) if is_in_place else kwargs.get("out")
    if any(isinstance(each, Weight | WeightView) for each in tree_leaves(written)):
        raise LadderError(f"A compressed weight cannot be changed. {INFERENCE_ONLY}")
    copies: list[Tensor] = []

    def as_plain(weight: Weight | WeightView) -> Tensor:
        if isinstance(weight, Weight):
            copies.append(weight.dense())
        else:
            with torch._C.DisableTorchFunctionSubclass():
                copies.append(weight.as_subclass(Tensor))
        return copies[-1]

    def guarded(result: Tensor) -> Tensor:
        is_plain_memory = type(result) is Tensor and result.layout == torch.strided
        is_a_view = is_plain_memory and any(result.untyped_storage() is copy.untyped_storage() for copy in copies)
        return result.as_subclass(WeightView) if is_a_view else result

    args, kwargs = tree_map_only((Weight, WeightView), as_plain, (args, kwargs))
    result = func(*args, **kwargs)
    if isinstance(result, numpy.ndarray):
        result.flags.writeable = result.flags.owndata
    return result if isinstance(result, torch.Size) else tree_map_only(Tensor, guarded, result)


def _name_of(func: Function) -> str:
    """The name of a function, or of the attribute that it reads."""
    return func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]


def _product(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call that is a product with a compressed matrix, if the kernels can take it. Else None."""
    if func is nn.functional.linear and len(args) > 1:
        inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else kwargs.get("bias")
    elif func is torch.addmm and not kwargs:
        bias, inputs, weight = args
    elif func in MATMULS and not kwargs:
        (inputs, weight), bias = args, None
    else:
        return None
    if type(weight) is not Weight or weight.rows is None or weight.flipped == (func is nn.functional.linear):
        return None
    source = weight.source
    is_autocast = type(inputs) is Tensor and torch.is_autocast_enabled(source.like.device.type)
    inputs = inputs.to(source.like.dtype) if is_autocast else inputs
    if not is_plain(inputs, source.like) or inputs.shape[-1:] != (source.columns,):
        return None
    if inputs.requires_grad and torch.is_grad_enabled():
        outputs = _NoGradient.apply(inputs, source, weight.rows)
    else:
        outputs = source.products.multiply(inputs, weight.rows)
    outputs = outputs if bias is None else outputs + bias
    return outputs.to(torch.get_autocast_dtype(outputs.device.type)) if is_autocast else outputs


def is_plain(tensor: object, like: Tensor) -> bool:
    """Whether a kernel may read `tensor` as numbers of the type of `like`."""
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return False
    return tensor.dtype == like.dtype and (tensor.is_cpu if like.is_cpu else tensor.device == like.device)


def _is_a_number(index: object) -> bool:
    if isinstance(index, Tensor):
        return index.ndim == 0 and index.dtype in (torch.int32, torch.int64)
    return type(index) is int


def _is_a_table(weight: object, numbers: Tensor, options: dict[str, object]) -> bool:
    """Whether `embedding` can decode only the rows that it needs."""
    if not isinstance(weight, Weight) or weight.rows != range(weight.source.rows) or weight.flipped:
        return False
    products = weight.source.products
    is_simple = products.layout is Layout.CODES and not len(products.parts["exact_places"])
    are_ids = numbers.device == weight.source.like.device and numbers.dtype in (torch.int32, torch.int64)
    return is_simple and are_ids and options.get("max_norm") is None


class _NoGradient(torch.autograd.Function):
    """A product that refuses a backward pass, or training would go ahead on the norms and embeddings alone."""

    @staticmethod
    def forward(ctx: object, inputs: Tensor, source: Compressed, rows: range) -> Tensor:
        return source.products.multiply(inputs, rows).detach()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> NoReturn:
        raise LadderError(INFERENCE_ONLY)
