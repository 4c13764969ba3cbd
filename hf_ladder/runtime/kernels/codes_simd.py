"""The inner loops for quantized matrices: from codes to int8 levels, and from those to integer products.

Each is written once, in terms of a byte shuffle. The instruction sets differ in how many bytes a vector has, and in
how far a shuffle reaches, which is called a segment here.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext

from hf_ladder.config import WIDEST
from hf_ladder.runtime.bitmask import WORD
from hf_ladder.runtime.kernels.emitter import I8, I16, I32, I64, Emitter, emitted, lane_sources

#: The largest int16 that is two signed bytes.
MOST_INPUT = 127 * 257
#: Vectors that share one pass over two rows.
GROUP = 4
#: The mask is fetched this far ahead.
_PREFETCH_BYTES = 2048


class _Bytes(Emitter):
    """Emits operations on vectors of bytes, with the best instructions that this processor has."""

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
        #: An instruction that sums the products of four bytes, if there is one. x86's needs unsigned inputs, so they
        #: are held with an offset.
        self.byte_product, self.input_offset = None, 0
        if "avx512vnni" in self.features or ("avxvnni" in self.features and self.lanes == 32):
            self.byte_product, self.input_offset = f"llvm.x86.avx512.vpdpbusd.{8 * self.lanes}", 128
        elif "dotprod" in self.features:
            self.byte_product = "llvm.aarch64.neon.sdot.v4i32.v16i8"

    def shuffle(self, table: ir.Value, indices: ir.Value) -> ir.Value:
        """Pick bytes of `table` by their indices, within each segment."""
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

    def code_reader(self, width: ir.Value) -> Callable[[ir.Value], ir.Value]:
        """A function from packed codes to a byte for each, whose higher bits are left as they fall."""
        builder = self.builder

        def constants(name: str, kind: ir.VectorType, entry: Callable[[int, int], int]) -> ir.Value:
            def rows() -> list[list[int]]:
                return [[entry(lane, each) for lane in range(kind.count)] for each in range(WIDEST + 1)]

            return self.table_row(name, kind, rows, width)

        if self.segment == WORD:  # each eight codes get eight bytes, from which one instruction cuts them
            groups = constants("code_groups", self.bytes, lambda lane, width: lane // 8 * width + lane % 8)
            shifts = constants("code_shifts", self.bytes, lambda lane, width: lane % 8 * width)
            cut = "llvm.x86.avx512.pmultishift.qb.512"
            return lambda packed: self.call(cut, self.bytes, shifts, self.shuffle(packed, groups))

        def placer(parity: int) -> Callable[[ir.Value], ir.Value]:
            """A function that moves each even or odd code to the higher byte of a pair, by multiplying."""

            def bit(pair: int, width: int) -> int:
                return (2 * pair + parity) % self.segment * width

            pairs = constants(f"pairs.{parity}", self.bytes, lambda lane, width: bit(lane // 2, width) // 8 + lane % 2)
            factors = constants(f"factors.{parity}", self.pairs, lambda pair, width: 256 >> bit(pair, width) % 8)
            return lambda packed: builder.mul(builder.bitcast(self.shuffle(packed, pairs), self.pairs), factors)

        even, odd = placer(0), placer(1)
        eight, higher = (self.pairs([each] * self.pairs.count) for each in (8, -256))
        return lambda packed: builder.bitcast(
            builder.or_(builder.lshr(even(packed), eight), builder.and_(odd(packed), higher)), self.bytes
        )

    def row(
        self, cursor: ir.Value, mask: ir.Value | None, words: ir.Value, unrolled: int = 1
    ) -> Iterator[tuple[ir.Value, ir.Value, bool]]:
        """For each vector of a row, as it is emitted: its first column, its levels, and if it begins a turn of a loop.

        `cursor` points past those levels. A turn takes `unrolled` vectors, while so many are left.
        """
        builder, start, stop = self.builder, I64(0), self.builder.mul(words, I64(WORD // self.lanes))
        for step in sorted({unrolled, 1}, reverse=True):
            whole = builder.and_(stop, I64(-step))
            with cgutils.for_range_slice(builder, start, whole, I64(step)) as (first, _):
                for number in range(step):
                    address, index = builder.load(cursor), builder.add(first, I64(number))
                    if mask is None:
                        levels, address = self.load(address, self.bytes), builder.add(address, I64(self.lanes))
                    else:
                        levels, address = self._expand(address, self.offset(mask, index, self.lanes // 8))
                    builder.store(address, cursor)
                    yield builder.mul(index, I64(self.lanes)), levels, number == 0
            start = whole

    def _expand(self, address: ir.Value, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Spread the next levels under a mask, and return them with the address after them."""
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

    def input_halves(self, vectors: ir.Value, words: ir.Value, number: int, column: ir.Value) -> list[ir.Value]:
        start, kind = self.builder.add(vectors, column), self.bytes if self.byte_product else self.pairs
        return [self.load(self.offset(start, words, (2 * number + half) * WORD), kind) for half in range(2)]

    def factors(self, levels: ir.Value) -> tuple[ir.Value, ir.Value]:
        """What the two halves of an input vector are multiplied by. Shifts give the even and the odd ones as int16."""
        if self.byte_product:
            return levels, levels
        builder, eight = self.builder, self.pairs([8] * self.pairs.count)
        both = builder.bitcast(levels, self.pairs)
        if self.lanes == 32:  # one instruction in the place of two shifts
            evens = self.call("llvm.x86.avx2.pmadd.ub.sw", self.pairs, self.bytes([1, 0] * 16), levels)
            return evens, builder.ashr(both, eight)
        return builder.ashr(builder.shl(both, eight), eight), builder.ashr(both, eight)

    def add_products(self, sums: ir.Value, inputs: ir.Value, factors: ir.Value) -> ir.Value:
        """Add the products of `inputs` and `factors` to `sums`, those of neighbours in one int32."""
        builder = self.builder
        if self.byte_product:
            kind = self.sums if self.input_offset else self.bytes
            return self.call(self.byte_product, self.sums, sums, *(builder.bitcast(x, kind) for x in (inputs, factors)))
        # LLVM knows the instructions for this.
        count = self.pairs.count
        products = builder.mul(*(builder.sext(each, ir.VectorType(I32, count)) for each in (inputs, factors)))
        return builder.add(sums, builder.add(*(self.pick(products, products, range(odd, count, 2)) for odd in (0, 1))))


class _Dots:
    """The running products of one row with some vectors. Sums take `turns`, so that no addition waits for the last."""

    def __init__(self, simd: _Bytes, vectors: int, turns: int) -> None:
        self._simd, self._builder = simd, simd.builder

        def new_sum() -> list[ir.Value]:
            return [cgutils.alloca_once_value(simd.builder, simd.sums(None)) for _ in range(turns)]

        # A high byte counts for more than a low one. Even and odd inputs can share a sum, which spares registers.
        self._sums = [[new_sum(), new_sum()] if simd.byte_product else [new_sum()] * 2 for _ in range(vectors)]
        self._of_offsets = new_sum()

    def add(self, levels: ir.Value, halves: Sequence[Sequence[ir.Value]]) -> None:
        simd, factors = self._simd, self._simd.factors(levels)
        if simd.input_offset:
            self._add(self._of_offsets, simd.splat(I64(simd.input_offset)), levels)
        for sums, inputs in zip(self._sums, halves, strict=True):
            for half in range(2):
                self._add(sums[half], inputs[half], factors[half])

    def store(self, output: ir.Value) -> None:
        simd, builder = self._simd, self._builder
        for number, (low, high) in enumerate(self._sums):
            lanes = self._lanes(low)
            if simd.byte_product:
                lanes = builder.add(lanes, builder.shl(self._lanes(high), simd.sums([8] * simd.sums.count)))
            total = simd.call(f"llvm.vector.reduce.add.v{simd.sums.count}i32", I32, lanes)
            simd.store(total, builder.add(output, I64(4 * number)))

    def _add(self, slots: Sequence[ir.Value], inputs: ir.Value, factors: ir.Value) -> None:
        oldest, *others = map(self._builder.load, slots)
        for slot, value in zip(slots, [*others, self._simd.add_products(oldest, inputs, factors)], strict=True):
            self._builder.store(value, slot)

    def _lanes(self, slots: Sequence[ir.Value]) -> ir.Value:
        total, offsets = (
            reduce(self._builder.add, map(self._builder.load, each)) for each in (slots, self._of_offsets)
        )
        return self._builder.sub(total, offsets)


@emitted(by=_Bytes)
def arrange_inputs(simd: _Bytes, integers: ir.Value, words: ir.Value, output: ir.Value) -> None:
    """Write int16 inputs, 64 for each word, as a vector of two halves. None may exceed `MOST_INPUT`.

    The halves are the low and the high bytes if the processor multiplies bytes, and otherwise the even and odd inputs.
    """
    builder, half_bytes = simd.builder, simd.builder.mul(words, I64(WORD))
    wide = ir.VectorType(I16, simd.lanes)
    with cgutils.for_range_slice(builder, I64(0), half_bytes, I64(simd.lanes)) as (column, _):
        values = simd.load(simd.offset(integers, column, 2), wide)
        if simd.byte_product:
            high = builder.ashr(builder.add(values, wide([128] * simd.lanes)), wide([8] * simd.lanes))
            offset = simd.splat(I64(simd.input_offset))
            halves = [builder.add(builder.trunc(each, simd.bytes), offset) for each in (values, high)]
        else:
            halves = [simd.pick(values, values, range(odd, simd.lanes, 2)) for odd in (0, 1)]
        for number, half in enumerate(halves):
            simd.store(half, simd.offset(builder.add(output, column), half_bytes, number))


@emitted(by=_Bytes)
def unpack_levels(
    simd: _Bytes, codes: ir.Value, width: ir.Value, count: ir.Value, table: ir.Value, output: ir.Value
) -> None:
    """Write the levels of `count` codes, and of up to 63 more. `table` has the levels, in at least 64 bytes."""
    builder = simd.builder
    read_codes = simd.code_reader(width)
    level_count = builder.shl(I64(1), width)
    low_bits = simd.splat(builder.sub(level_count, I64(1)))
    first_levels = simd.load_segments([table] * simd.segments)
    segment_bytes = builder.mul(width, I64(simd.segment // 8))
    levels = cgutils.alloca_once(builder, simd.bytes)

    with cgutils.for_range_slice(builder, I64(0), count, I64(simd.lanes)) as (first, turn):
        address = builder.add(codes, builder.mul(turn, builder.mul(width, I64(simd.lanes // 8))))
        packed = simd.load_segments([simd.offset(address, segment_bytes, each) for each in range(simd.segments)])
        indices = builder.and_(read_codes(packed), low_bits)
        builder.store(simd.shuffle(first_levels, indices), levels)
        # Codes of many bits have more levels than one shuffle reaches.
        with cgutils.for_range_slice(builder, I64(simd.segment), level_count, I64(simd.segment)) as (level, _):
            later_levels = simd.load_segments([builder.add(table, level)] * simd.segments)
            found = simd.shuffle(later_levels, builder.sub(indices, simd.splat(level)))
            is_later = builder.icmp_unsigned(">=", indices, simd.splat(level))
            builder.store(builder.select(is_later, found, builder.load(levels)), levels)
        simd.store(builder.load(levels), builder.add(output, first))


@emitted(types.int64, by=_Bytes)
def row_dot(
    simd: _Bytes,
    has_mask: bool,
    levels: ir.Value,
    mask: ir.Value,
    words: ir.Value,
    vector: ir.Value,
    output: ir.Value,
    ahead: ir.Value,
    width: ir.Value,
) -> ir.Value:
    """Write a row's int32 product with one vector, and return the address after its levels.

    Memory would be idle meanwhile, so the next block's codes are fetched: for the level at the address L, the byte at
    `ahead` + L × `width` / 8.
    """
    builder, cursor = simd.builder, cgutils.alloca_once_value(simd.builder, levels)
    dots, mask = _Dots(simd, vectors=1, turns=2), mask if has_mask else None
    for column, found, begins_a_turn in simd.row(cursor, mask, words, unrolled=4):
        if begins_a_turn or (mask is None and simd.lanes == WORD):
            simd.prefetch(builder.add(ahead, builder.lshr(builder.mul(builder.load(cursor), width), I64(3))))
        if begins_a_turn and mask is not None:
            simd.prefetch(builder.add(builder.add(mask, I64(_PREFETCH_BYTES)), builder.lshr(column, I64(3))))
        dots.add(found, [simd.input_halves(vector, words, 0, column)])
    dots.store(output)
    return builder.load(cursor)


@emitted(by=_Bytes)
def pair_dots(
    simd: _Bytes,
    upper: ir.Value,
    lower: ir.Value,
    words: ir.Value,
    vectors: ir.Value,
    output: ir.Value,
    row_bytes: ir.Value,
) -> None:
    """Write the int32 products of two rows of levels, zeros included, with `GROUP` vectors that follow each other.

    The lower row's go `row_bytes` after the upper's. Loading the vectors takes longest, so each load serves both rows.
    """
    builder = simd.builder
    both = [_Dots(simd, GROUP, turns=1) for _ in range(2)]
    with cgutils.for_range_slice(builder, I64(0), builder.mul(words, I64(WORD)), I64(simd.lanes)) as (column, _):
        halves = [simd.input_halves(vectors, words, number, column) for number in range(GROUP)]
        for row, dots in zip((upper, lower), both, strict=True):
            dots.add(simd.load(builder.add(row, column), simd.bytes), halves)
    for index, dots in enumerate(both):
        dots.store(simd.offset(output, row_bytes, index))


@emitted(types.int64, by=_Bytes)
def row_levels(simd: _Bytes, levels: ir.Value, mask: ir.Value, words: ir.Value, output: ir.Value) -> ir.Value:
    """Write a row's levels with its zeros, and return the address after those that it took."""
    builder, cursor = simd.builder, cgutils.alloca_once_value(simd.builder, levels)
    for column, vector, _ in simd.row(cursor, mask, words):
        simd.store(vector, builder.add(output, column))
    return builder.load(cursor)
