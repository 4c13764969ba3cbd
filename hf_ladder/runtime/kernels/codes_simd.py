"""The inner loops for quantized matrices: from codes to int8 levels, and from those to integer products.

Each is written once, in terms of a byte shuffle. The instruction sets differ in how many bytes a vector has, and in
how far a shuffle reaches, which is called a segment here.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from hf_ladder.config import WIDEST
from hf_ladder.runtime.bitmask import WORD
from hf_ladder.runtime.kernels.emitter import I8, I16, I32, I64, Arguments, Emitter, Intrinsic, lane_sources

#: Bytes of codes that are fetched ahead of the loop that unpacks them.
_PREFETCH_BYTES = 4096


class _Bytes(Emitter):
    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        super().__init__(context, builder)
        self.lanes, self.segment, self._shuffle = 16, 16, self.byte_shuffle
        if {"avx512vbmi", "avx512vbmi2"} <= self.features:
            self.lanes, self.segment, self._shuffle = 64, 64, "llvm.x86.avx512.permvar.qi.512"
        elif "avx2" in self.features:
            self.lanes, self._shuffle = 32, "llvm.x86.avx2.pshuf.b"
        self.segments = self.lanes // self.segment
        self.bytes, self.pairs = ir.VectorType(I8, self.lanes), ir.VectorType(I16, self.lanes // 2)
        self.sums = ir.VectorType(I32, self.lanes // 4)

    def shuffle(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        """Within each segment."""
        if self._shuffle:
            return self.call(self._shuffle, self.bytes, table, indices)
        builder, result = self.builder, self.bytes(None)
        for lane in map(I32, range(self.lanes)):
            index = builder.and_(builder.extract_element(indices, lane), I8(self.segment - 1))
            result = builder.insert_element(result, builder.extract_element(table, index), lane)
        return result

    def joined(self, segments: Sequence[ir.Value]) -> ir.Value:
        return segments[0] if len(segments) == 1 else self.pick(segments[0], segments[1], range(self.lanes))

    def pick(self, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))

    def load_segments(self, addresses: Sequence[ir.Value]) -> ir.Value:
        return self.joined([self.load(address, ir.VectorType(I8, self.segment)) for address in addresses])

    def splat(self, byte: ir.Value) -> ir.Value:
        first = self.builder.insert_element(self.bytes(None), self.builder.trunc(byte, I8), I32(0))
        return self.pick(first, first, [0] * self.lanes)

    def code_placers(self, width: ir.Value, parity: int) -> tuple[ir.Value, ir.Value]:
        """A shuffle that gives each even or odd code a pair of bytes, and factors that move it to the higher one."""

        def first_bits(width: int) -> list[int]:
            return [code % self.segment * width for code in range(parity, self.lanes, 2)]

        def patterns() -> list[list[int]]:
            return [[bit // 8 + byte for bit in first_bits(each) for byte in (0, 1)] for each in range(WIDEST + 1)]

        def factors() -> list[list[int]]:
            return [[256 >> bit % 8 for bit in first_bits(each)] for each in range(WIDEST + 1)]

        return (
            self.table_row(f"code_patterns.{parity}", self.bytes, patterns, width),
            self.table_row(f"code_factors.{parity}", self.pairs, factors, width),
        )

    def row(self, cursor: ir.Value, mask: ir.Value | None, words: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        """For each vector of a row, as it is emitted: its first column and its levels. `cursor` points past them."""
        builder = self.builder
        with cgutils.for_range(builder, builder.mul(words, I64(WORD // self.lanes))) as loop:
            address = builder.load(cursor)
            if mask is None:
                levels, address = self.load(address, self.bytes), builder.add(address, I64(self.lanes))
            else:
                levels, address = self._expand(address, self.offset(mask, loop.index, self.lanes // 8))
            builder.store(address, cursor)
            yield builder.mul(loop.index, I64(self.lanes)), levels

    def _expand(self, address: ir.Value, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        """With the address after the levels that it took."""
        builder, addresses, bits = self.builder, [address], []
        for segment in range(self.segments):
            bits.append(self.load(builder.add(mask, I64(segment * self.segment // 8)), ir.IntType(self.segment)))
            addresses.append(builder.add(addresses[-1], builder.ctpop(builder.zext(bits[-1], I64))))
        if self.segment == WORD or not self._shuffle:
            return self.expand_load(address, bits[0], self.bytes), addresses[-1]
        # A table for all 16 bits would not stay in the cache, so the pattern is the sum of one for each byte.
        halves = [self.joined([self._half_pattern(each, half) for each in bits]) for half in (0, 1)]
        return self.shuffle(self.load_segments(addresses[:-1]), builder.add(*halves)), addresses[-1]

    def _half_pattern(self, bits: ir.Value, half: int) -> ir.Value:
        def patterns() -> list[list[int]]:
            own = [[-128 if lane < 0 else lane for lane in lane_sources(byte, 8)] for byte in range(256)]
            return [[0] * 8 + lanes if half else lanes + [byte.bit_count()] * 8 for byte, lanes in enumerate(own)]

        byte = self.builder.trunc(self.builder.lshr(bits, I16(8 * half)), I8)
        return self.table_row(f"byte_patterns.{half}", ir.VectorType(I8, 16), patterns, byte)

    def by_parity(self, levels: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The even and the odd ones as int16. Shifts do that, so no shuffle is needed."""
        builder, eight = self.builder, self.pairs([8] * self.pairs.count)
        both = builder.bitcast(levels, self.pairs)
        return builder.ashr(builder.shl(both, eight), eight), builder.ashr(both, eight)

    def pair_products(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """int16 products, with each two neighbours added in int32. LLVM knows the instructions for that."""
        builder, count = self.builder, self.pairs.count
        products = builder.mul(*(builder.sext(each, ir.VectorType(I32, count)) for each in (left, right)))
        return builder.add(*(self.pick(products, products, range(parity, count, 2)) for parity in (0, 1)))


@intrinsic
def unpack_levels(
    typing: Context, codes: types.Type, width: types.Type, count: types.Type, table: types.Type, output: types.Type
) -> Intrinsic:
    """Write the levels of `count` codes, and of up to 63 more. `table` has the levels, in at least 64 bytes."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        codes, width, count, table, output = arguments
        simd = _Bytes(context, builder)
        placers = [simd.code_placers(width, parity) for parity in (0, 1)]
        level_count = builder.shl(I64(1), width)
        low_bits = simd.splat(builder.sub(level_count, I64(1)))
        first_levels = simd.load_segments([table] * simd.segments)
        segment_bytes = builder.mul(width, I64(simd.segment // 8))
        levels = cgutils.alloca_once(builder, simd.bytes)

        with cgutils.for_range_slice(builder, I64(0), count, I64(simd.lanes)) as (first, _):
            address = builder.add(codes, builder.mul(builder.lshr(first, I64(3)), width))
            simd.prefetch(builder.add(address, I64(_PREFETCH_BYTES)))
            packed = simd.load_segments([simd.offset(address, segment_bytes, each) for each in range(simd.segments)])
            even, odd = (
                builder.mul(builder.bitcast(simd.shuffle(packed, pattern), simd.pairs), factors)
                for pattern, factors in placers
            )
            even = builder.lshr(even, simd.pairs([8] * simd.pairs.count))
            odd = builder.and_(odd, simd.pairs([-256] * simd.pairs.count))
            indices = builder.and_(builder.bitcast(builder.or_(even, odd), simd.bytes), low_bits)
            builder.store(simd.shuffle(first_levels, indices), levels)
            # Wide codes have more levels than one shuffle reaches.
            with cgutils.for_range_slice(builder, I64(simd.segment), level_count, I64(simd.segment)) as (level, _):
                later_levels = simd.load_segments([builder.add(table, level)] * simd.segments)
                found = simd.shuffle(later_levels, builder.sub(indices, simd.splat(level)))
                is_later = builder.icmp_unsigned(">=", indices, simd.splat(level))
                builder.store(builder.select(is_later, found, builder.load(levels)), levels)
            simd.store(builder.load(levels), builder.add(output, first))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5), emit


@intrinsic(prefer_literal=True)
def row_dots(
    typing: Context,
    count: types.Type,
    has_mask: types.Type,
    levels: types.Type,
    mask: types.Type,
    words: types.Type,
    inputs: types.Type,
    output: types.Type,
) -> Intrinsic:
    """Write a row's int32 product with each of `count` int16 vectors, and return the address after its levels.

    The vectors follow each other, each with its even columns before its odd ones.
    """

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        _, _, levels, mask, words, inputs, output = arguments
        simd, cursor = _Bytes(context, builder), cgutils.alloca_once_value(builder, levels)
        # Four sums in all, which take turns, so that no addition waits for the one before.
        turns = 4 // count.literal_value
        sums = [
            [cgutils.alloca_once_value(builder, simd.sums(None)) for _ in range(turns)]
            for _ in range(count.literal_value)
        ]
        for column, vector in simd.row(cursor, mask if has_mask.literal_value else None, words):
            for parity, weights in enumerate(simd.by_parity(vector)):
                for number, slots in enumerate(sums):
                    address = simd.offset(builder.add(inputs, column), words, (2 * number + parity) * WORD)
                    oldest, *others = map(builder.load, slots)
                    newest = builder.add(oldest, simd.pair_products(weights, simd.load(address, simd.pairs)))
                    for slot, value in zip(slots, [*others, newest], strict=True):
                        builder.store(value, slot)
        for number, slots in enumerate(sums):
            lanes = reduce(builder.add, map(builder.load, slots))
            total = simd.call(f"llvm.vector.reduce.add.v{simd.sums.count}i32", I32, lanes)
            simd.store(total, builder.add(output, I64(4 * number)))
        return builder.load(cursor)

    is_literal = isinstance(count, types.IntegerLiteral) and isinstance(has_mask, types.BooleanLiteral)
    return (types.int64(count, has_mask, *[types.int64] * 5), emit) if is_literal else None


@intrinsic
def row_levels(
    typing: Context, levels: types.Type, mask: types.Type, words: types.Type, output: types.Type
) -> Intrinsic:
    """Write a row's levels with its zeros, and return the address after those that it took."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Arguments) -> ir.Value:
        levels, mask, words, output = arguments
        simd, cursor = _Bytes(context, builder), cgutils.alloca_once_value(builder, levels)
        for column, vector in simd.row(cursor, mask, words):
            simd.store(vector, builder.add(output, column))
        return builder.load(cursor)

    return types.int64(*[types.int64] * 4), emit
