"""What the kernels' inner loops share. They are written as LLVM vector code, as no compiler finds them by itself."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

FLOAT32, BFLOAT16, FLOAT16 = range(3)
#: A dtype as a number that a kernel can take.
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


class Emitter:
    """Writes LLVM code for this processor. Memory is given by its address, as a 64-bit integer."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        triple, _, features = context.codegen().magic_tuple()
        self.context, self.builder = context, builder
        self.features = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
        #: The instruction that shuffles 16 bytes, and gives 0 for a negative index.
        self.byte_shuffle = None
        if triple.startswith(("aarch64", "arm64")):
            self.byte_shuffle = "llvm.aarch64.neon.tbl1.v16i8"
        elif "ssse3" in self.features:
            self.byte_shuffle = "llvm.x86.ssse3.pshuf.b.128"

    def offset(self, address: ir.Value, index: ir.Value, size: int) -> ir.Value:
        return self.builder.add(address, self.builder.mul(index, I64(size)))

    def load(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), typ=kind, align=1)

    def store(self, value: ir.Value, address: ir.Value) -> None:
        self.builder.store(value, self.builder.inttoptr(address, value.type.as_pointer()), align=1)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def prefetch(self, address: ir.Value) -> None:
        pointer = self.builder.inttoptr(address, I8.as_pointer())
        # Weights are read once. An AMD core, known by its SSE4a, is quicker when told so. Others may drop them early.
        locality = I32(0 if "sse4a" in self.features else 3)
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), locality, I32(1))

    def table_row(self, name: str, kind: ir.Type, rows: Callable[[], list[list[int]]], index: ir.Value) -> ir.Value:
        """One vector of a constant table, which is made the first time that its `name` is used."""
        builder, name = self.builder, f"hf_ladder.{name}"
        if name not in builder.module.globals:
            vectors = [kind(row) for row in rows()]
            cgutils.global_constant(builder.module, name, ir.ArrayType(kind, len(vectors))(vectors))
        return builder.load(builder.gep(builder.module.globals[name], [I64(0), builder.zext(index, I64)]))

    def expand_load(self, address: ir.Value, bits: ir.Value, vector: ir.Type) -> ir.Value:
        """The next few values, each in the lane of its bit. AVX-512 has an instruction for it."""
        builder, lanes, lane_bits = self.builder, vector.count, vector.element.width
        flags = builder.bitcast(builder.trunc(bits, ir.IntType(lanes)), ir.VectorType(ir.IntType(1), lanes))
        pointer, zeros = builder.inttoptr(address, vector.element.as_pointer()), vector(None)
        if lanes * lane_bits == 512:
            # In a register cleared afresh. Asked to zero lanes itself, an AMD core waits for the register's last value.
            binding.initialize_native_asmparser()
            zeros = builder.asm(ir.FunctionType(vector, []), "vpxord $0, $0, $0", "=v", [], side_effect=True)
        return self.call(f"llvm.masked.expandload.v{lanes}i{lane_bits}", vector, pointer, flags, zeros)


def lane_sources(bits: int, lanes: int) -> list[int]:
    """For each lane, which of the next values it gets under the mask `bits`, or -1 for none."""
    return [(bits & (1 << lane) - 1).bit_count() if bits >> lane & 1 else -1 for lane in range(lanes)]


def emitted(
    result: types.Type = types.void, each: types.Type = types.int64, by: type[Emitter] = Emitter
) -> Callable[[Callable[..., Any]], Any]:
    """Turn a function that writes LLVM code into an intrinsic, which a Numba kernel can call.

    The function is given an emitter of the class `by`, and then the call's arguments as values of the type `each`.
    One that it annotates as `int` or `bool` must be a constant in the call, and is given as that constant.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        parameters = list(inspect.signature(emit).parameters.values())[1:]
        constants = [place for place, parameter in enumerate(parameters) if parameter.annotation in (int, bool)]

        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[Any]) -> Any:
            arguments = list(values)
            for place in constants:
                arguments[place] = signature.args[place].literal_value
            returned = emit(by(context, builder), *arguments)
            return context.get_dummy_value() if returned is None else returned

        @wraps(emit)
        def typed(typing: Context, *given: types.Type) -> tuple[Signature, Callable[..., Any]] | None:
            if not all(isinstance(given[place], types.Literal) for place in constants):
                return None  # Numba then tries again with literal types
            return result(*(kind if place in constants else each for place, kind in enumerate(given))), generate

        return intrinsic(prefer_literal=bool(constants))(typed)

    return decorate


@emitted(types.voidptr)
def pointer(emitter: Emitter, address: ir.Value) -> ir.Value:
    return emitter.builder.inttoptr(address, cgutils.voidptr_t)


@emitted()
def prefetch(emitter: Emitter, start: ir.Value, stop: ir.Value) -> None:
    """Have the bytes between two addresses brought into the cache. They need not be readable."""
    with cgutils.for_range_slice(emitter.builder, start, stop, I64(64)) as (address, _):
        emitter.prefetch(address)


@emitted(types.float32, each=types.uint16)
def from_half(emitter: Emitter, bits: ir.Value) -> ir.Value:
    """The float32 for the bits of a float16, which Numba does not have on a CPU."""
    return emitter.builder.fpext(emitter.builder.bitcast(bits, ir.HalfType()), F32)


@emitted(types.uint16, each=types.float32)
def to_half(emitter: Emitter, value: ir.Value) -> ir.Value:
    return emitter.builder.bitcast(emitter.builder.fptrunc(value, ir.HalfType()), I16)
