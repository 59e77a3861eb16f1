"""Parses a GGUF header, checking every count and offset against the size of the file.

The `gguf` package's reader makes several arrays for each vocabulary entry, which takes seconds
at every start, and it trusts the counts that it reads.
"""

import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType

from outrider.api.errors import ModelError
from outrider.system.arrays import round_up
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType
from outrider.weights.weight_file import WeightFile

_UINT32, _UINT64 = GGUFValueType.UINT32, GGUFValueType.UINT64
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
_MAX_HEADER_BYTES = 256 << 20
_MAX_ENTRIES = 1 << 22  # of all lists together
_MAX_NAMES = 1 << 18  # of tensors and fields
_MAX_DIMENSIONS = 4

_Entry = tuple[int, str, WeightType, tuple[int, ...]]  # A tensor's offset, name, type and shape.


def read_header(file: WeightFile) -> tuple[dict[str, Any], list[StoredTensor]]:
    """Return a file's metadata and its tensors, whose shapes are in NumPy's order."""
    with file.header_stream() as stream:
        return _HeaderParser(file, stream).header()


def read_fields_until(file: WeightFile, suffix: str) -> dict[str, Any]:
    """Read the metadata up to a key with this suffix, which spares the tokenizer's long lists."""
    metadata = {}
    with file.header_stream() as stream:
        for key, value in _HeaderParser(file, stream).fields():
            metadata[key] = value
            if key.endswith(suffix):
                break
    return metadata


class _HeaderParser:
    def __init__(self, file: WeightFile, stream: BinaryIO) -> None:
        self._file = file
        self._stream = stream
        self._offset = 4
        self._entries = self._tensor_count = 0

    def fields(self) -> Iterator[tuple[str, Any]]:
        if self._stream.read(4) != b"GGUF":
            raise ModelError(
                f"{self._file.label} is not a GGUF file; give a GGUF file or a model folder"
            )
        version = self._scalar(_UINT32)
        if version in (2 << 24, 3 << 24):
            raise ModelError(
                f"{self._file.label} is a big-endian GGUF file; use a little-endian one"
            )
        if version not in (2, 3):
            raise ModelError(f"{self._file.label} is GGUF version {version}; supported are 2 and 3")
        tensor_count, field_count = self._count(), self._count()
        if tensor_count + field_count > _MAX_NAMES:
            self._file.damaged(
                f"its header claims {tensor_count:,} tensors and {field_count:,} fields"
            )
        self._tensor_count = tensor_count
        for _ in range(field_count):
            yield self._string(), self._value(self._scalar(_UINT32))

    def header(self) -> tuple[dict[str, Any], list[StoredTensor]]:
        metadata = dict(self.fields())
        entries = [self._tensor_entry() for _ in range(self._tensor_count)]
        start = self._data_start(entries, metadata.get("general.alignment", 32))
        return metadata, [
            StoredTensor(name=name, type=kind, shape=shape, read=self._file.reader(start + offset))
            for offset, name, kind, shape in entries
        ]

    def _tensor_entry(self) -> _Entry:
        name, dimensions = self._string(), self._scalar(_UINT32)
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            self._file.damaged(f"tensor {name!r} has {dimensions} dimensions")
        shape = tuple(reversed(self._scalars(_UINT64, dimensions)))
        if 0 in shape:
            self._file.damaged(f"tensor {name!r} is empty")
        type_id, offset = self._scalar(_UINT32), self._scalar(_UINT64)
        if not (kind := _TYPE_NAMES.get(type_id)):
            raise ModelError(f"{self._file.label}: tensor {name!r} has the unknown type {type_id}")
        if kind not in WeightType.__members__:
            raise ModelError(f"{self._file.label}: tensor {name} has the unsupported type {kind}")
        return offset, name, WeightType[kind], shape

    def _data_start(self, entries: list[_Entry], alignment: object) -> int:
        """Return where the tensors' data begin, and check that each lies apart and in the file."""
        if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
            self._file.damaged(f"its alignment is {alignment!r}")
        data_start, end = round_up(self._offset, alignment), 0
        for offset, name, kind, shape in sorted(entries, key=lambda entry: entry[0]):
            if shape[-1] % kind.block_size:
                self._file.damaged(f"the rows of tensor {name!r} are not whole blocks")
            if offset % alignment or offset < end:
                self._file.damaged(f"tensor {name!r} is misaligned or overlaps another")
            end = offset + kind.bytes_of(math.prod(shape))
        if entries:
            self._file.require_size(data_start + end)
        return data_start

    def _value(self, kind: GGUFValueType) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._scalar(kind)
        element, count = self._scalar(_UINT32), self._count()
        if element == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        return self._scalars(element, count)

    def _count(self) -> int:
        count: int = self._scalar(_UINT64)
        self._entries += count
        if self._entries > _MAX_ENTRIES:
            self._file.damaged(f"its header claims {self._entries:,} entries")
        return count

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _scalar(self, kind: GGUFValueType) -> Any:
        return self._scalars(kind, 1)[0]

    def _scalars(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind not in GGUFReader.gguf_scalar_to_np:
            self._file.damaged(f"a metadata value has the unexpected type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind])
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _take(self, count: int) -> bytes:
        self._offset += count
        if _MAX_HEADER_BYTES < self._offset <= self._file.size:
            self._file.damaged(f"its header is longer than {_MAX_HEADER_BYTES >> 20} MiB")
        if self._offset > self._file.size or len(data := self._stream.read(count)) < count:
            raise ModelError(
                f"{self._file.label} is truncated or damaged: its header runs past its end"
            )
        return data
