"""The packed layouts of GGUF's types of under four bits.

A block has 32 inputs, even where its halves have multipliers of their own. Those are applied to
the integer sums, so that a tile converts to floats no more often than for the wider types.

In a skewed panel, the activations' eight words of four inputs lie in `SKEWED_ORDER`, and so do the
steps. Wherever a lane begins, its first four steps then share a half, and each two a run of eight.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.backends.cpu.codes import SKEWED_ORDER, Codes, Index
from outrider.backends.cpu.formats import BlockFormat, BlockLayout, bytes_by_block
from outrider.jit.emitter import F32, I8, I16, I32, I64
from outrider.jit.memory import Pointer, constant_table
from outrider.jit.values import Value, as_value, constants, select, vector_of
from outrider.system.arrays import ByteArray, round_up
from outrider.weights.blocks import BLOCK, SUPERBLOCK
from outrider.weights.scheme import EACH_BYTE, Unpacked
from outrider.weights.types import WeightType

# Where each of eight inputs lies in a word of nibbles, which then unpacks to inputs 0-3 and 4-7.
_NIBBLE_PLACES = np.array([0, 8, 16, 24, 4, 12, 20, 28], np.uint32)
# For each of four runs, the bit of a nibble that has its signs. Shifts bring them to the top.
_SIGN_PLACES = np.array([[3], [2], [1], [0]], np.uint32)
_SIGN_BITS = 0x88 * EACH_BYTE - 2**32


class LowBitFormat(BlockFormat):
    """Codes of two or three bits. A block begins with a byte for each of a lane's multipliers.

    In Q2_K that byte holds the scale's multiplier, and above it the minimum's.
    """

    @property
    def block_size(self) -> int:
        return BLOCK

    @property
    def steps(self) -> int:
        return BLOCK // 4

    @property
    def dot_bits(self) -> int:
        return 4

    @property
    def zero_point(self) -> int:
        return 0 if self.isa.multiplies_signed_bytes else self.scheme.zero_point

    @property
    def largest_code(self) -> int:
        return (1 << self.scheme.bits) - 1

    @property
    def words(self) -> NDArray[np.int64]:
        """Return which four inputs are multiplied, by step and lane."""
        order = np.array(SKEWED_ORDER if self.skewed else range(self.steps))
        starts = self.skewed * np.arange(self.isa.lanes)
        return np.asarray(order[(order[:, None] + starts) % self.steps])

    def input_of(self, lane: Value, number: Index) -> Index:
        words = constant_table(f"words_{self.name}", self.words.astype(np.uint8).tobytes())
        return 4 * words[number // 4 * self.isa.lanes + lane].to(I64) + number % 4

    def all_codes(self, block: BlockLayout) -> Iterator[Value]:
        """Load a block's vectors of four codes a lane, one for each step."""
        lanes, groups = self.isa.lanes, (block.start + self._scale_bytes).view(I32)
        for _, words in self._coding.read(lambda at: (groups + at * lanes).load(lanes), 0):
            yield words.view(I8) - (self.scheme.zero_point - self.zero_point)

    def multipliers(self, block: BlockLayout) -> list[Value]:
        """Load the scales' multipliers, and then any minimums'. Each has 16 bits for each half."""
        stored = block.start.load(self._scale_bytes).to(I16)
        if self.scheme.block == BLOCK:
            stored = stored.pick(half // 2 for half in range(2 * self.isa.lanes))
        fields = [stored & 15, stored >> 4 & 15] if self.scheme.has_minimums else [stored]
        return [each.view(I32) for each in fields]

    def codes(self, block: BlockLayout, step: Index) -> Codes:
        chosen, *others = self.all_codes(block)
        for number, codes in enumerate(others, start=1):
            chosen = select(as_value(step).equals(number), codes, chosen)
        return [(4 * step, chosen)]

    def _factors_of_step(self, block: BlockLayout, step: Index) -> tuple[Value, ...]:
        first_half = constants((self.words[0] // 4).tolist(), I32)
        to_top = 16 - 16 * (first_half ^ as_value(step // 4).to(I32))
        both = zip(block.shared, self.multipliers(block), strict=True)
        return tuple(half * (pairs << to_top >> 16).to(F32) for half, pairs in both)

    def _packed_blocks(self, parts: Unpacked, rows: int) -> ByteArray:
        return bytes_by_block(self._coding.write(self._picked(parts.codes, rows, self.words)))

    def _superblocks(
        self, heads: ByteArray, own: ByteArray, blocks: ByteArray, rows: int
    ) -> ByteArray:
        if self.scheme.has_minimums:
            own = own[:, ::2] | own[:, 1::2] << np.uint8(4)
        by_lane = self._across_lanes(own, rows, BLOCK // self.scheme.block).swapaxes(2, 3)
        blocks = np.hstack([bytes_by_block(by_lane), blocks])
        return np.hstack([heads, blocks.reshape(len(heads), -1)])

    def _picked(self, items: NDArray[Any], rows: int, order: NDArray[np.int64]) -> NDArray[Any]:
        """Reorder row-major items to the axes panel, block, item and lane, in each lane's order."""
        return self._across_lanes(items, rows, len(order))[:, :, order, np.arange(self.isa.lanes)]

    def _halves(self, start: Pointer) -> tuple[Value, ...]:
        return tuple(half * float(self.scheme.unit) for half in super()._halves(start))

    @property
    def _scale_bytes(self) -> int:
        return BLOCK // self.scheme.block * self.isa.lanes


class _LookedUpFormat(LowBitFormat):
    """An IQ type whose codes would be too large, so that a kernel looks them up in the codebook.

    A block ends with four indices for each lane, bit after bit.
    """

    @property
    def zero_point(self) -> int:
        return 0 if self.isa.multiplies_signed_bytes else max(self.scheme.levels)

    @property
    def largest_code(self) -> int:
        return 2 * max(self.scheme.levels)

    def _levels(self, codes: Value) -> Value:
        table = [level + self.zero_point for level in self.scheme.levels]
        return self.isa.look_up(table, (codes & 15 * EACH_BYTE).view(I8))

    def _entries(self, block: BlockLayout) -> Iterator[Value]:
        """Look up each run's codes, as nibbles. On Zen 3, gathers are slower than these loads."""
        entries = self._codebook << _NIBBLE_PLACES[: self._codebook.shape[1]]
        table = constant_table(f"codebook_{self.name}", entries.sum(1, np.uint32).tobytes())
        lanes, bits = self.isa.lanes, self._index_bits
        first = block.start + (self.block_bytes - self._index_bytes * lanes)
        for byte, bit in (divmod(run * bits, 8) for run in range(4)):
            places = (first + lane * self._index_bytes + byte for lane in range(lanes))
            stored = (place.view(I8 if bits == 8 else I16)[0].to(I64) for place in places)
            yield vector_of([table.view(I32)[each >> bit & 2**bits - 1] for each in stored])

    def _packed_indices(self, parts: Unpacked, rows: int, runs: NDArray[np.int64]) -> ByteArray:
        assert parts.indices is not None
        by_block = self._across_lanes(parts.indices, rows, BLOCK // self._codebook.shape[1])
        places = self._index_bits * np.arange(4, dtype=np.uint64)[:, None]
        joined = (by_block[:, :, runs, np.arange(self.isa.lanes)] << places).sum(2)
        octets = np.ascontiguousarray(joined)[..., None].view(np.uint8)
        return bytes_by_block(octets[..., : self._index_bytes])

    @property
    def _codebook(self) -> ByteArray:
        assert self.scheme.codebook
        return self.scheme.codebook()

    @property
    def _index_bits(self) -> int:
        return round_up((len(self._codebook) - 1).bit_length(), 2)

    @property
    def _index_bytes(self) -> int:
        return self._index_bits // 2


class RunsOfEightFormat(_LookedUpFormat):
    """IQ1 and IQ2. In IQ2, a word of signs for each lane stands before the indices."""

    @property
    def block_bytes(self) -> int:
        return self._scale_bytes + (4 * self.scheme.has_signs + self._index_bytes) * self.isa.lanes

    def all_codes(self, block: BlockLayout) -> Iterator[Value]:
        signs = (block.start + self._scale_bytes).view(I32)
        for run, nibbles in enumerate(self._entries(block)):
            if self.scheme.has_signs:
                nibbles |= signs.load(self.isa.lanes) << run & _SIGN_BITS
            for words in self.words[2 * run : 2 * run + 2]:
                yield self._levels(nibbles >> constants((words % 2 * 4).tolist(), I32))

    def _packed_blocks(self, parts: Unpacked, rows: int) -> ByteArray:
        runs = self.words[::2] // 2
        indices = self._packed_indices(parts, rows, runs)
        if not self.scheme.has_signs:
            return indices
        bits = parts.codes >> 3 & EACH_BYTE
        of_runs = self._picked(bits[:, ::2] | bits[:, 1::2] << 4, rows, runs)
        signs = (of_runs << _SIGN_PLACES).sum(2, np.uint32)
        return np.hstack([bytes_by_block(signs), indices])


class RunsOfFourFormat(_LookedUpFormat):
    """IQ3_XXS. Look-ups are slow, so the first four steps' codes are stored, as nibbles.

    That makes it 24.5% larger than its file. The other steps' signs follow, in 16 bits a lane.
    """

    @property
    def block_bytes(self) -> int:
        return self._scale_bytes + (8 + 2 + self._index_bytes) * self.isa.lanes

    def all_codes(self, block: BlockLayout) -> Iterator[Value]:
        lanes, groups = self.isa.lanes, (block.start + self._scale_bytes).view(I32)
        for step in range(4):
            yield self._levels((groups + step // 2 * lanes).load(lanes) >> step % 2 * 4)
        signs = (groups + 2 * lanes).view(I16).load(lanes).to(I32) & 0xFFFF
        signs |= signs << 12  # Each byte's low nibble then has its own.
        for run, codes in enumerate(self._entries(block)):
            yield self._levels(codes | signs << run & 8 * EACH_BYTE)

    def _packed_blocks(self, parts: Unpacked, rows: int) -> ByteArray:
        codes = self._picked(parts.codes, rows, self.words)
        nibbles = codes[:, :, 0:4:2] | codes[:, :, 1:4:2] << 4
        signs = ((codes[:, :, 4:] >> 3 & EACH_BYTE) << _SIGN_PLACES).sum(2, np.uint32)
        fields = map(bytes_by_block, (nibbles, (signs | signs >> 12).astype(np.uint16)))
        return np.hstack([*fields, self._packed_indices(parts, rows, self.words[4:])])


class OddMultiplierFormat(BlockFormat):
    """IQ3_S, with its codes looked up when it is packed, which makes it 22% larger than its file.

    So that it is no more, a superblock's eight odd multipliers share a word, after its half float.
    """

    def factors(self, block: BlockLayout) -> tuple[Value, ...]:
        half, word = block.shared
        nibble = word >> (block.number % (SUPERBLOCK // BLOCK) * 4).to(I32) & 15
        return (half * (2 * nibble + 1).to(F32),)

    def _superblocks(
        self, heads: ByteArray, own: ByteArray, blocks: ByteArray, rows: int
    ) -> ByteArray:
        word = (own[:, ::2] >> 1 | own[:, 1::2] >> 1 << 4).view(np.uint32)
        words = bytes_by_block(self._across_lanes(word, rows, 1))
        return np.hstack([heads, words, blocks.reshape(len(heads), -1)])

    def _halves(self, start: Pointer) -> tuple[Value, ...]:
        lanes = self.isa.lanes
        return *super()._halves(start), (start + 2 * lanes).view(I32).load(lanes)

    @property
    def _half_bytes(self) -> int:
        return 6 * self.isa.lanes

    @property
    def _scale_bytes(self) -> int:
        return 0


LOW_BIT_FORMATS: dict[WeightType, type[BlockFormat]] = {
    WeightType[name]: layout
    for layout, names in (
        (LowBitFormat, ("Q3_K", "Q2_K", "TQ2_0", "TQ1_0")),
        (OddMultiplierFormat, ("IQ3_S",)),
        (RunsOfFourFormat, ("IQ3_XXS",)),
        (RunsOfEightFormat, ("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")),
    )
    for name in names
}
