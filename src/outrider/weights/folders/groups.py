"""Builds a tensor of integers or FP8 from a file's codes and the scales of their groups."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from outrider.api.errors import ModelError
from outrider.system.arrays import ByteArray, FloatArray, ceil_div
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.quantization import decode
from outrider.weights.scaled_blocks import ScaledRows, pack_scaled
from outrider.weights.tensor import StoredTensor, in_pieces, in_rows
from outrider.weights.types import WeightType

_SMALL_BLOCK, _LARGE_BLOCK = 32, 128
_LARGEST_SCALE = np.finfo(np.float32).max / 512  # No code stands for more than 448.
_SYMMETRIC_NIBBLES = {"F16": WeightType.Q4_0, "BF16": WeightType.INT4_BF16}


class GroupShape(NamedTuple):
    """The weights that share a scale. A matrix's last groups may be cut short."""

    outputs: int
    inputs: int

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        return ceil_div(outputs, self.outputs), ceil_div(inputs, self.inputs)


class FileRows(NamedTuple):
    """Some rows' numbers: an unsigned code for each input, and the rest for each group."""

    codes: ByteArray
    scales: FloatArray
    zero_points: ByteArray | None = None  # Without them, integers count from the middle code.


@dataclass(frozen=True, kw_only=True)
class GroupedMatrix:
    """A quantized matrix, or a stack of them, as a folder stores it.

    Attributes:
        group: The inputs that share a scale.
        read_rows: It takes a matrix's number in the stack, a first row and a count.
    """

    name: str
    shape: tuple[int, ...]
    bits: int
    group: int
    scale_dtype: str
    read_rows: Callable[[int, int, int], FileRows]
    is_float: bool = False
    has_zero_points: bool = False

    def tensor(self) -> StoredTensor:
        """Return a tensor whose numbers are checked as they are read, so that no kernel has to."""
        kind, (outputs, inputs) = self._smallest_exact_type(), self.shape[-2:]
        row_bytes = kind.bytes_of(inputs)

        def read(matrix: int, offset: int, count: int) -> bytes:
            def rows(first: int, height: int) -> ByteArray:
                return self._packed(self.read_rows(matrix, first, height), kind)

            return in_rows(row_bytes, rows)(offset, count)

        read_across = in_pieces(outputs * row_bytes, read)
        return StoredTensor(name=self.name, type=kind, shape=self.shape, read=read_across)

    def _smallest_exact_type(self) -> WeightType:
        inputs = self.shape[-1]
        common = math.gcd(inputs, min(self.group, inputs))
        if common % _SMALL_BLOCK:
            raise ModelError(
                f"{self.name} has rows of {inputs} weights in groups of {min(self.group, inputs)}, "
                f"and both must be multiples of {_SMALL_BLOCK}"
            )
        block = _SMALL_BLOCK if common % _LARGE_BLOCK else _LARGE_BLOCK
        general = WeightType[f"{'FP' if self.is_float else 'INT'}{self.bits}_G{block}"]
        if general == WeightType.INT4_G32 and not self.has_zero_points:
            return _SYMMETRIC_NIBBLES.get(self.scale_dtype, general)
        return general

    def _packed(self, rows: FileRows, kind: WeightType) -> ByteArray:
        if not (np.abs(rows.scales) <= _LARGEST_SCALE).all():
            raise ModelError(f"tensor {self.name} is damaged: a scale is NaN or out of range")
        if self.is_float and (rows.codes | 0x80).max() == 0xFF:
            raise ModelError(f"tensor {self.name} is damaged: a weight is NaN")
        groups = np.arange(0, self.shape[-1], kind.block_size) // self.group
        codes = rows.codes.reshape(len(rows.codes), len(groups), kind.block_size)
        scales = rows.scales.take(groups, axis=1)
        if kind == WeightType.Q4_0:
            halves = scales.astype(np.float16)[..., None].view(np.uint8)
            return np.dstack([halves, codes[..., :16] | codes[..., 16:] << 4])
        if rows.zero_points is None:
            zero_points = np.full(scales.shape, 1 << self.bits - 1, np.uint8)
        else:
            zero_points = rows.zero_points.take(groups, axis=1)
        return pack_scaled(ScaledRows(codes, scales, zero_points), kind)


def scale_floats(rows: ByteArray, dtype: str) -> FloatArray:
    """Widen scales exactly. A scale of one byte e is 2 ** (e - 127), which is called ue8m0."""
    if dtype in WeightType.__members__:
        return decode(rows, WeightType[dtype])
    with np.errstate(over="ignore"):
        powers: FloatArray = np.ldexp(np.float32(1), rows.astype(np.int32) - 127)
    return powers


def group_shape(
    shape: tuple[int, ...], grid: tuple[int, ...], declared: Iterable[GroupShape]
) -> GroupShape | None:
    """Find the groups that give a matrix this grid of scales.

    The config's come first, since a grid cannot show whether its last groups are cut short.
    """
    outputs, inputs = shape[-2:]
    evident = [GroupShape(outputs, inputs)]
    if len(grid) == 2 and grid[1] and inputs % grid[1] == 0:
        evident.append(GroupShape(1, inputs // grid[1]))
    fitting = (each for each in (*declared, *evident) if each.grid(outputs, inputs) == grid)
    return next(fitting, None)


def refuse_shapes(what: str, *entries: FolderEntry | None) -> NoReturn:
    shapes = ", ".join(f"{entry.name} {list(entry.shape)}" for entry in entries if entry)
    raise ModelError(f"the shapes of {shapes} are not those of {what}")
