"""The packed layouts of the types that hold quantized safetensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.backends.cpu.formats import BlockFormat, BlockLayout, PanelFormat, bytes_by_block
from outrider.jit.emitter import F32, I16
from outrider.jit.memory import Pointer
from outrider.jit.values import Value
from outrider.system.arrays import ByteArray
from outrider.weights.types import WeightType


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


SCALED_FORMATS: dict[WeightType, type[PanelFormat]] = {WeightType.NVFP4: GlobalScaleFormat}
