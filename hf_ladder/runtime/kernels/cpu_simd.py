"""The kernels' inner loops, written as LLVM vector code because no compiler finds them by itself.

All rest on one step: load the next few values, and move each to the lane of its bit in the mask. AVX-512 has an
instruction for that. Elsewhere it is a byte shuffle, whose pattern is looked up by the mask's bits.
"""

from collections.abc import Callable, Iterator, Sequence

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from hf_ladder.runtime.bitmask import WORD

FLOAT32, BFLOAT16, FLOAT16 = range(3)
_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
#: The hardware's own prefetching does not keep up with loads of uneven length.
_PREFETCH_BYTES = 2048

#: A signature, and the function that emits the code for it. None has Numba try again with literal types.
_Intrinsic = tuple[Signature, Callable[..., ir.Value]] | None


class _Expander:
    """Emits the loop over one row, for values of `size` bytes."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, size: int) -> None:
        triple, _, features = context.codegen().magic_tuple()
        has = set(features.split(","))
        self.builder, self.size = builder, size
        self._shuffle = None
        if "+avx512f" in has and (size == 4 or "+avx512vbmi2" in has):
            self.lanes = 64 // size
        elif "+avx2" in has and size == 4:
            self.lanes, self._shuffle = 8, "llvm.x86.avx2.permd"
        else:
            self.lanes = min(8, 16 // size)
            is_arm = triple.startswith(("aarch64", "arm64"))
            self._shuffle = (
                "llvm.aarch64.neon.tbl1.v16i8" if is_arm else "llvm.x86.ssse3.pshuf.b.128" if "+ssse3" in has else None
            )
        self.vector = ir.VectorType(ir.IntType(8 * size), self.lanes)

    def row(self, values: ir.Value, mask: ir.Value, words: ir.Value) -> Iterator[tuple[int, ir.Value, ir.Value]]:
        """For each vector of a word, as it is emitted: its number, its first column and its expanded values."""
        builder, bits_type = self.builder, ir.IntType(max(8, self.lanes))
        cursor = cgutils.alloca_once_value(builder, values)
        with cgutils.for_range(builder, words) as loop:
            address = builder.load(cursor)
            self._prefetch(builder.add(address, _I64(_PREFETCH_BYTES)))
            for number in range(WORD // self.lanes):
                column = builder.add(builder.mul(loop.index, _I64(WORD)), _I64(number * self.lanes))
                bits = self.load(builder.add(mask, builder.lshr(column, _I64(3))), bits_type)
                if self.lanes == 4:
                    bits = builder.and_(builder.lshr(bits, _I8(4 * (number % 2))), _I8(15))
                yield number, column, self._expand(address, bits)
                count = builder.ctpop(bits if self.lanes == 64 else builder.zext(bits, _I64))
                address = builder.add(address, builder.mul(count, _I64(self.size)))
            builder.store(address, cursor)

    def load(self, address: ir.Value, kind: ir.Type) -> ir.Value:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), typ=kind, align=1)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def _zeros(self) -> ir.Value:
        """In a register cleared afresh. Asked to zero lanes itself, an AMD core waits for the register's last value."""
        if self.lanes * self.size < 64:
            return self.vector(None)
        binding.initialize_native_asmparser()
        return self.builder.asm(ir.FunctionType(self.vector, []), "vpxord $0, $0, $0", "=v", [], side_effect=True)

    def _prefetch(self, address: ir.Value) -> None:
        pointer = self.builder.inttoptr(address, _I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    def _expand(self, address: ir.Value, bits: ir.Value) -> ir.Value:
        builder, vector = self.builder, self.vector
        if self._shuffle is None:
            flags = builder.trunc(bits, ir.IntType(4)) if self.lanes == 4 else bits
            flags = builder.bitcast(flags, ir.VectorType(ir.IntType(1), self.lanes))
            pointer = builder.inttoptr(address, vector.element.as_pointer())
            return self.call(
                f"llvm.masked.expandload.v{self.lanes}i{8 * self.size}", vector, pointer, flags, self._zeros()
            )
        if "permd" in self._shuffle:
            pattern = self._pattern(bits, vector, 1)
            moved = self.call(self._shuffle, vector, self.load(address, vector), pattern)
            return builder.select(builder.icmp_signed("<", pattern, vector(None)), vector(None), moved)
        sixteen = ir.VectorType(_I8, 16)
        moved = self.call(self._shuffle, sixteen, self.load(address, sixteen), self._pattern(bits, sixteen, self.size))
        if self.size == 1:
            return builder.shuffle_vector(moved, moved, ir.VectorType(_I32, 8)(list(range(8))))
        return builder.bitcast(moved, vector)

    def _pattern(self, bits: ir.Value, kind: ir.Type, width: int) -> ir.Value:
        """Which element of the load goes to each place; -1 for none. A value is `width` elements."""
        builder, name = self.builder, f"hf_ladder.patterns.{self.size}"
        if name not in builder.module.globals:
            rows = [
                [
                    (choice & (1 << lane) - 1).bit_count() * width + part if choice >> lane & 1 else -1
                    for lane, part in (divmod(place, width) for place in range(kind.count))
                ]
                for choice in range(1 << self.lanes)
            ]
            cgutils.global_constant(builder.module, name, ir.ArrayType(kind, len(rows))([kind(row) for row in rows]))
        return builder.load(builder.gep(builder.module.globals[name], [_I64(0), builder.zext(bits, _I64)]))


@intrinsic(prefer_literal=True)
def row_dot(
    typing: Context, kind: types.Type, values: types.Type, mask: types.Type, words: types.Type, inputs: types.Type
) -> _Intrinsic:
    """A row times float32 `inputs`, all given as addresses. For bfloat16, the even inputs come before the odd."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        _, values, mask, words, inputs = arguments
        code = kind.literal_value
        expander = _Expander(context, builder, 4 if code == FLOAT32 else 2)
        lanes = expander.lanes // 2 if code == BFLOAT16 else expander.lanes
        floats, pairs = ir.VectorType(_F32, lanes), ir.VectorType(_I32, lanes)
        # Several sums, so that no addition waits for the one before.
        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(4)]
        odd_inputs = builder.add(inputs, builder.mul(words, _I64(2 * WORD)))

        def add(slot: int, weights: ir.Value, base: ir.Value, offset: ir.Value) -> None:
            operands = weights, expander.load(builder.add(base, offset), floats), builder.load(sums[slot % 4])
            builder.store(expander.call(f"llvm.fmuladd.v{lanes}f32", floats, *operands), sums[slot % 4])

        for number, column, vector in expander.row(values, mask, words):
            if code == BFLOAT16:  # it is the upper half of a float32, so a shift or a mask widens it
                both, offset = builder.bitcast(vector, pairs), builder.mul(column, _I64(2))
                even, odd = builder.shl(both, pairs([16] * lanes)), builder.and_(both, pairs([-65536] * lanes))
                add(2 * number, builder.bitcast(even, floats), inputs, offset)
                add(2 * number + 1, builder.bitcast(odd, floats), odd_inputs, offset)
            elif code == FLOAT16:
                halves = builder.bitcast(vector, ir.VectorType(ir.HalfType(), lanes))
                add(number, builder.fpext(halves, floats), inputs, builder.mul(column, _I64(4)))
            else:
                add(number, builder.bitcast(vector, floats), inputs, builder.mul(column, _I64(4)))
        first, second, third, fourth = map(builder.load, sums)
        total = builder.fadd(builder.fadd(first, second), builder.fadd(third, fourth))
        result = expander.call(f"llvm.vector.reduce.fadd.v{lanes}f32", _F32, _F32(0), total)
        result.fastmath.add("reassoc")
        return result

    return (types.float32(kind, *[types.int64] * 4), emit) if isinstance(kind, types.IntegerLiteral) else None


@intrinsic(prefer_literal=True)
def row_expand(
    typing: Context, size: types.Type, values: types.Type, mask: types.Type, words: types.Type, output: types.Type
) -> _Intrinsic:
    """Write a row of values of `size` bytes with its zeros, 64 for each word of the mask."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        _, values, mask, words, output = arguments
        expander = _Expander(context, builder, size.literal_value)
        for _, column, vector in expander.row(values, mask, words):
            address = builder.add(output, builder.mul(column, _I64(expander.size)))
            builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return (types.void(size, *[types.int64] * 4), emit) if isinstance(size, types.IntegerLiteral) else None


@intrinsic
def pointer(typing: Context, address: types.Type) -> _Intrinsic:
    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit
