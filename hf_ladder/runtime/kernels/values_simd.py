"""The inner loops for matrices of floating-point values.

All rest on one step: load the next few values, and move each to the lane of its bit in the mask. AVX-512 has an
instruction for that. Elsewhere it is a byte shuffle, whose pattern is looked up by the mask's bits.
"""

from collections.abc import Iterator
from functools import reduce

from llvmlite import ir
from numba.core import cgutils

from hf_ladder.runtime.bitmask import WORD
from hf_ladder.runtime.kernels.emitter import (
    BFLOAT16,
    F32,
    FLOAT16,
    FLOAT32,
    I8,
    I32,
    I64,
    Emitter,
    emitted,
    lane_sources,
)

#: Values are fetched this far ahead. The hardware's own prefetching does not keep up with loads of uneven length.
_PREFETCH_BYTES = 2048


class _Expander(Emitter):
    """Emits the loop over one row, for values of `size` bytes."""

    def __init__(self, emitter: Emitter, size: int) -> None:
        super().__init__(emitter.context, emitter.builder)
        self.size, self._shuffle = size, None
        if "avx512f" in self.features and (size == 4 or "avx512vbmi2" in self.features):
            self.lanes = 64 // size
        elif "avx2" in self.features and size == 4:
            self.lanes, self._shuffle = 8, "llvm.x86.avx2.permd"
        else:
            self.lanes, self._shuffle = min(8, 16 // size), self.byte_shuffle
        self.vector = ir.VectorType(ir.IntType(8 * size), self.lanes)

    def row(self, values: ir.Value, mask: ir.Value, words: ir.Value) -> Iterator[tuple[int, ir.Value, ir.Value]]:
        """For each vector of a word, as it is emitted: its number, its first column and its expanded values."""
        builder, bits_type = self.builder, ir.IntType(max(8, self.lanes))
        cursor = cgutils.alloca_once_value(builder, values)
        with cgutils.for_range(builder, words) as loop:
            address = builder.load(cursor)
            self.prefetch(builder.add(address, I64(_PREFETCH_BYTES)))
            for number in range(WORD // self.lanes):
                column = builder.add(builder.mul(loop.index, I64(WORD)), I64(number * self.lanes))
                bits = self.load(builder.add(mask, builder.lshr(column, I64(3))), bits_type)
                if self.lanes == 4:
                    bits = builder.and_(builder.lshr(bits, I8(4 * (number % 2))), I8(15))
                yield number, column, self._expand(address, bits)
                count = builder.ctpop(bits if self.lanes == 64 else builder.zext(bits, I64))
                address = builder.add(address, builder.mul(count, I64(self.size)))
            builder.store(address, cursor)

    def _expand(self, address: ir.Value, bits: ir.Value) -> ir.Value:
        builder, vector = self.builder, self.vector
        if self._shuffle is None:
            return self.expand_load(address, bits, vector)
        if "permd" in self._shuffle:
            pattern = self._pattern(bits, vector, 1)
            moved = self.call(self._shuffle, vector, self.load(address, vector), pattern)
            return builder.select(builder.icmp_signed("<", pattern, vector(None)), vector(None), moved)
        sixteen = ir.VectorType(I8, 16)
        moved = self.call(self._shuffle, sixteen, self.load(address, sixteen), self._pattern(bits, sixteen, self.size))
        if self.size == 1:
            return builder.shuffle_vector(moved, moved, ir.VectorType(I32, 8)(list(range(8))))
        return builder.bitcast(moved, vector)

    def _pattern(self, bits: ir.Value, kind: ir.Type, elements: int) -> ir.Value:
        """Which element of the load goes to each place; -1 for none. A value has that many `elements`."""

        def patterns() -> list[list[int]]:
            lanes = [lane_sources(choice, kind.count // elements) for choice in range(1 << self.lanes)]
            return [
                [-1 if lane < 0 else lane * elements + part for lane in each for part in range(elements)]
                for each in lanes
            ]

        return self.table_row(f"patterns.{self.size}", kind, patterns, bits)


@emitted()
def row_dots(
    emitter: Emitter,
    kind: int,
    count: int,
    values: ir.Value,
    mask: ir.Value,
    words: ir.Value,
    inputs: ir.Value,
    output: ir.Value,
) -> None:
    """Write a row's products with `count` float32 vectors, which follow each other. All are given as addresses.

    For bfloat16, a vector's even inputs come before its odd ones.
    """
    builder, expander = emitter.builder, _Expander(emitter, 4 if kind == FLOAT32 else 2)
    lanes = expander.lanes // 2 if kind == BFLOAT16 else expander.lanes
    floats, pairs = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    # Several sums for each vector, so that no addition waits for the one before.
    turns = 4 if count == 1 else 2
    sums = [[cgutils.alloca_once_value(builder, floats(None)) for _ in range(turns)] for _ in range(count)]
    odd_inputs = builder.add(inputs, builder.mul(words, I64(2 * WORD)))

    def add(turn: int, weights: ir.Value, base: ir.Value, offset: ir.Value) -> None:
        for index, slots in enumerate(sums):
            given = expander.load(expander.offset(builder.add(base, offset), words, 4 * WORD * index), floats)
            operands = weights, given, builder.load(slots[turn % turns])
            builder.store(expander.call(f"llvm.fmuladd.v{lanes}f32", floats, *operands), slots[turn % turns])

    for number, column, vector in expander.row(values, mask, words):
        if kind == BFLOAT16:  # it is the upper half of a float32, so a shift or a mask widens it
            both, offset = builder.bitcast(vector, pairs), builder.mul(column, I64(2))
            even, odd = builder.shl(both, pairs([16] * lanes)), builder.and_(both, pairs([-65536] * lanes))
            add(2 * number, builder.bitcast(even, floats), inputs, offset)
            add(2 * number + 1, builder.bitcast(odd, floats), odd_inputs, offset)
        elif kind == FLOAT16:
            halves = builder.bitcast(vector, ir.VectorType(ir.HalfType(), lanes))
            add(number, builder.fpext(halves, floats), inputs, builder.mul(column, I64(4)))
        else:
            add(number, builder.bitcast(vector, floats), inputs, builder.mul(column, I64(4)))
    for index, slots in enumerate(sums):
        total = reduce(builder.fadd, map(builder.load, slots))
        result = expander.call(f"llvm.vector.reduce.fadd.v{lanes}f32", F32, F32(0), total)
        result.fastmath.add("reassoc")
        expander.store(result, builder.add(output, I64(4 * index)))


@emitted()
def row_expand(
    emitter: Emitter, size: int, values: ir.Value, mask: ir.Value, words: ir.Value, output: ir.Value
) -> None:
    """Write a row of values of `size` bytes with its zeros, 64 for each word of the mask."""
    expander = _Expander(emitter, size)
    for _, column, vector in expander.row(values, mask, words):
        expander.store(vector, expander.offset(output, column, size))
