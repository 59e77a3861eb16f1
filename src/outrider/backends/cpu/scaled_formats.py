"""The packed layouts of the types that hold quantized safetensors."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.backends.cpu.codes import Index
from outrider.backends.cpu.formats import BlockFormat, BlockLayout, PanelFormat, bytes_by_block
from outrider.jit.emitter import F32, I16, I32
from outrider.jit.flow import Variable, loop
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant
from outrider.system.arrays import ByteArray
from outrider.weights.blocks import BLOCK, SCHEMES
from outrider.weights.scaled_blocks import SCALED_SCHEMES, unpack_scaled
from outrider.weights.scheme import Scheme
from outrider.weights.types import WeightType

_E4M3_BITS = 0xBF80  # Its places in a half float, which is then 256 times too small.
_HALF_TO_E4M3 = np.float32(256)
# Times this, the 256 values of a word's other bits give 256 different bytes in those places.
_TO_SECOND = 258
_RUN_STEPS, _SUMS_ABREAST = 4, 4


class GlobalScaleFormat(BlockFormat):
    """NVFP4. A scale is an E4M3 byte, and a panel begins with its lanes' global scales."""

    @property
    def dot_bits(self) -> int:
        """Five would do, but with six it shares Q6_K's activations, which have blocks of 16."""
        return 6

    @property
    def mean_block_bytes(self) -> int:
        return self.block_bytes

    def panel_bytes(self, inputs: Any) -> Any:
        return super().panel_bytes(inputs) + self.type.header_bytes * self.isa.lanes

    def blocks(self, panel: Pointer, inputs: Value) -> Iterator[BlockLayout]:
        lanes = self.isa.lanes
        multiplier, divisor = ((panel.view(F32) + at).load(lanes) for at in (0, lanes))
        # The levels are twice too large, and an E4M3 read as a half float is 256 times too small.
        multiplier *= 128.0
        shared = multiplier / divisor, multiplier, divisor
        for block in super().blocks(panel + self.panel_bytes(0), inputs):
            yield block._replace(shared=shared)

    def factors(self, block: BlockLayout) -> tuple[Value, ...]:
        return (self._scales(block) * block.shared[0],)

    def pack(self, rows: ByteArray) -> tuple[bytes, NDArray[Any]]:
        global_scales = rows[:, : self.type.header_bytes].copy().view(np.float32)
        global_scales[global_scales[:, 1] == 0, 1] = 1  # Rows of padding must not divide by zero.
        heads = bytes_by_block(self._across_lanes(global_scales, len(rows), 2))
        blocks = np.frombuffer(super().pack(rows)[0], np.uint8).reshape(len(heads), -1)
        return np.hstack([heads, blocks]).tobytes(), global_scales

    def _exact_factors(self, block: BlockLayout) -> tuple[Value, ...]:
        _, multiplier, divisor = block.shared
        return (self._scales(block) * multiplier / divisor,)

    def _scales(self, block: BlockLayout) -> Value:
        return self.isa.from_half(block.start.load(self.isa.lanes).to(I16) << 7)

    def _packed_scales(self, stored: ByteArray) -> tuple[NDArray[Any], NDArray[Any]]:
        return stored, stored

    @property
    def _scale_bytes(self) -> int:
        return self.isa.lanes


class _GroupFormat(PanelFormat):
    """A type whose groups of one or more blocks each begin with their lanes' factors."""

    @property
    def block_bytes(self) -> int:
        return self.isa.lanes * BLOCK * SCALED_SCHEMES[self.type].bits // 8

    def panel_bytes(self, inputs: Any) -> Any:
        return inputs // self.type.block_size * (self.type.block_bytes * self.isa.lanes)

    def blocks(self, panel: Pointer, inputs: Value) -> Iterator[BlockLayout]:
        count, group_bytes = self.type.block_size // BLOCK, self.panel_bytes(self.type.block_size)
        factor_bytes = group_bytes - count * self.block_bytes
        for group in loop(inputs // self.type.block_size):
            start = panel + group * group_bytes
            shared, first = self._group_factors(start), start + factor_bytes
            for number in loop(count):
                yield BlockLayout(group * count + number, first + number * self.block_bytes, shared)

    @abstractmethod
    def _group_factors(self, start: Pointer) -> tuple[Value, ...]: ...

    def _joined(self, factors: Sequence[NDArray[Any]], blocks: ByteArray) -> bytes:
        """Put each group's factors, which are given by row and group, before its blocks."""
        heads = [bytes_by_block(self._across_lanes(each, len(each), 1)) for each in factors]
        return np.hstack([*heads, blocks.reshape(len(heads[0]), -1)]).tobytes()


class GroupedIntegerFormat(_GroupFormat, BlockFormat):
    """Integers whose groups have a float32 or bfloat16 scale, and perhaps a zero point.

    The tile takes the zero point times the scale as a minimum. Bytes count from their middle code,
    as Q8_0's do, so that in a symmetric file the minimum is zero.
    """

    @property
    def scheme(self) -> Scheme:
        stored = SCALED_SCHEMES[self.type]
        like = SCHEMES[WeightType.Q4_0 if stored.bits == 4 else WeightType.Q8_0]
        if stored.has_zero_points and stored.bits == 4:
            return replace(like, zero_point=0, has_minimums=True)
        return like

    def factors(self, block: BlockLayout) -> tuple[Value, ...]:
        return block.shared[:2]

    def weights(self, block: BlockLayout, step: Index) -> list[tuple[Index, Value]]:
        (scales, *others), weights = block.shared, []
        for first, codes in self.codes(block, step):
            signed = (codes - self.zero_point).view(I32)
            for byte in range(4):
                level = (signed << (24 - 8 * byte) >> 24).to(F32)
                weights.append((first + byte, (level - others[1] if others else level) * scales))
        return weights

    def pack(self, rows: ByteArray) -> tuple[bytes, NDArray[Any]]:
        stored = SCALED_SCHEMES[self.type]
        codes, scales, zero_points = unpack_scaled(rows, self.type)
        factors = [scales if stored.scale_bytes == 4 else scales.view(np.uint16)[:, 1::2]]
        if stored.has_zero_points:
            factors.append(zero_points - np.uint8(self.scheme.zero_point))
        return self._joined(factors, self._packed_codes(codes.view(np.uint32), len(rows))), scales

    def _group_factors(self, start: Pointer) -> tuple[Value, ...]:
        """Load the scales, and where there are zero points, the minimums and then those."""
        lanes, stored = self.isa.lanes, SCALED_SCHEMES[self.type]
        if stored.scale_bytes == 4:
            scales = start.view(F32).load(lanes)
        else:
            scales = (start.view(I16).load(lanes).to(I32) << 16).view(F32)
        if not stored.has_zero_points:
            return (scales,)
        zero_points = (start + stored.scale_bytes * lanes).load(lanes).to(I32).to(F32)
        return scales, zero_points * scales, zero_points

    @property
    def _scale_bytes(self) -> int:
        return 0


class Fp8Format(_GroupFormat):
    """FP8, which spans 18 bits and so suits no integer tile. It is widened to floats, exactly.

    A word of 16 bits holds one weight with its bits in a half float's places. The other eight bits
    are chosen so that one multiplication puts a second weight there, which beats shifting.
    """

    @property
    def steps(self) -> int:
        return BLOCK // 4

    def weights(self, block: BlockLayout, step: Index) -> list[tuple[Index, Value]]:
        return [(feature, x * block.shared[0]) for feature, x in self._unscaled(block, step)]

    def add_products(
        self, block: BlockLayout, rows: Sequence[Pointer], totals: Sequence[Variable]
    ) -> None:
        """Sum each run of steps apart, and then scale it.

        With few rows the runs take turns, so that no sum waits for its last addition.
        """
        isa, starts = self.isa, range(0, self.steps, _RUN_STEPS)
        abreast, zeros = max(1, _SUMS_ABREAST // len(rows)), constant(0, F32, isa.lanes)
        for at in range(0, len(starts), abreast):
            sums: dict[tuple[int, int], Value] = {}
            for offset, start in product(range(_RUN_STEPS), starts[at : at + abreast]):
                for feature, weights in self._unscaled(block, start + offset):
                    for number, row in enumerate(rows):
                        earlier = sums.get((start, number), zeros)
                        sums[start, number] = isa.multiply_add(weights, row[feature], earlier)
            for (_, number), run in sums.items():
                totals[number].value = isa.multiply_add(run, block.shared[0], totals[number].value)

    def pack(self, rows: ByteArray) -> tuple[bytes, NDArray[Any]]:
        codes, scales, _ = unpack_scaled(rows, self.type)
        words = self._across_lanes(_words_of_pairs()[codes.view(np.uint16)], len(rows), BLOCK // 2)
        return self._joined([scales * _HALF_TO_E4M3], bytes_by_block(words)), scales

    def _group_factors(self, start: Pointer) -> tuple[Value, ...]:
        return (start.view(F32).load(self.isa.lanes),)

    def _unscaled(self, block: BlockLayout, step: Index) -> list[tuple[Index, Value]]:
        lanes = self.isa.lanes
        words = (block.start.view(I16) + step * 2 * lanes).load(2 * lanes)
        halves = words & _E4M3_BITS, words * _TO_SECOND & _E4M3_BITS
        return [
            (4 * step + 2 * pair + which, self.isa.from_half(half.pick(range(at, at + lanes))))
            for which, half in enumerate(halves)
            for pair, at in enumerate((0, lanes))
        ]


@cache
def _words_of_pairs() -> NDArray[np.uint16]:
    """Return the word for each two E4M3 bytes, by reading every word."""
    words = np.arange(1 << 16, dtype=np.uint16)
    first, second = (x >> 8 & 0x80 | x >> 7 & 0x7F for x in (words, words * np.uint16(_TO_SECOND)))
    return words[np.argsort(first | second << 8)]


SCALED_FORMATS: dict[WeightType, type[PanelFormat]] = {
    WeightType.NVFP4: GlobalScaleFormat,
    **{
        kind: Fp8Format if scheme.is_float else GroupedIntegerFormat
        for kind, scheme in SCALED_SCHEMES.items()
    },
}
