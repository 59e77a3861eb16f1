"""Reads a `pytorch_model.bin`, in the zip format or the stream format of PyTorch before 1.6."""

import io
import math
import struct
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import IO, BinaryIO, cast

import numpy as np

from outrider.api.errors import ModelError, first_line
from outrider.system.arrays import ceil_div
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.folders.torch_pickle import (
    ForbiddenGlobalError,
    Storage,
    TensorView,
    unpickle,
)
from outrider.weights.weight_file import WeightFile

_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_ENTRY_HEADER = struct.Struct("<4s22xHH")
_PICKLE_MAGIC = b"\x80"
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_HEADER_BYTES = 32 << 20

# Where each storage's bytes begin. Finding that out takes a read, which on the hub is a request.
_Starts = dict[Storage, Callable[[], int]]


def read_torch(file: WeightFile) -> list[FolderEntry]:
    with file.header_stream() as stream:
        magic = stream.read(4)
        stream.seek(0)
        if not magic.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)):
            raise ModelError(f"{file.label} is not a PyTorch checkpoint")
        read = _read_zip if magic == _ZIP_MAGIC else _read_stream
        try:
            views, starts = read(file, cast(IO[bytes], _LimitedStream(stream)))
        except ForbiddenGlobalError as error:
            raise ModelError(
                f"{file.label} asks for {error}, but only plain tensors are unpickled; "
                "save the model's state dict, or convert it to safetensors"
            ) from None
        except (ValueError, zipfile.BadZipFile, NotImplementedError) as error:
            raise ModelError(f"{file.label} is truncated or damaged: {first_line(error)}") from None
    return [
        FolderEntry(name, v.storage.dtype, v.shape, partial(_read, file, starts[v.storage], v))
        for name, v in views.items()
    ]


def _read_zip(file: WeightFile, stream: IO[bytes]) -> tuple[dict[str, TensorView], _Starts]:
    with zipfile.ZipFile(stream) as archive:  # all entries lie in one folder, of any name
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def find(name: str) -> zipfile.ZipInfo:
        if not (entry := entries.get(name)) or entry.header_offset < 0:
            raise ValueError(f"its archive lacks {name}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("its archive is compressed, which torch.save never does")
        file.require_size(entry.header_offset + entry.file_size)
        return entry

    def contents(name: str) -> bytes:
        entry = find(name)
        stream.seek(_entry_start(file, entry))
        return stream.read(entry.file_size)

    views = _views(unpickle(io.BytesIO(contents("data.pkl"))))
    if "byteorder" in entries and contents("byteorder") != b"little":
        raise ModelError(f"{file.label} is big-endian; save it again on a little-endian machine")
    starts: _Starts = {}
    for storage in dict.fromkeys(view.storage for view in views.values()):
        entry = find(f"data/{storage.key}")
        if entry.file_size != storage.size:
            raise ValueError(f"storage {storage.key} has the wrong size")
        starts[storage] = cache(partial(_entry_start, file, entry))
    return views, starts


def _entry_start(file: WeightFile, entry: zipfile.ZipInfo) -> int:
    header = file.read(entry.header_offset, _ZIP_ENTRY_HEADER.size)
    magic, name_length, padding = _ZIP_ENTRY_HEADER.unpack(header)
    if magic != _ZIP_MAGIC:
        file.damaged(f"{entry.filename} is not where the archive's directory says")
    return entry.header_offset + len(header) + int(name_length + padding)


def _read_stream(file: WeightFile, stream: IO[bytes]) -> tuple[dict[str, TensorView], _Starts]:
    """Read the stream format: five pickles, then each storage after its little-endian length."""
    if unpickle(stream) != _STREAM_MAGIC:
        raise ModelError(f"{file.label} is not a PyTorch checkpoint")
    _version, _machine, state, keys = (unpickle(stream) for _ in range(4))
    views = _views(state)
    storages = {view.storage for view in views.values()}
    by_key = {storage.key: storage for storage in storages}
    listed = keys if isinstance(keys, list) and all(isinstance(k, str) for k in keys) else []
    if len(listed) != len(storages) or set(listed) != set(by_key) or len(by_key) != len(storages):
        raise ValueError("its storages are not those that its tensors use")
    starts: _Starts = {}
    position = stream.tell()
    for storage in (by_key[key] for key in listed):
        starts[storage] = cache(partial(_storage_start, file, storage, position))
        position += 8 + storage.size
    file.require_size(position)
    return views, starts


def _storage_start(file: WeightFile, storage: Storage, position: int) -> int:
    if int.from_bytes(file.read(position, 8), "little") != storage.count:
        file.damaged(f"storage {storage.key} has the wrong size")
    return position + 8


def _views(state: object) -> dict[str, TensorView]:
    if not isinstance(state, dict):
        raise ValueError("it holds something other than a dictionary of named tensors")
    for name, value in state.items():
        if not isinstance(value, TensorView):
            raise ValueError(f"its entry {name!r} is not a tensor")
    return state


def _read(
    file: WeightFile, start: Callable[[], int], view: TensorView, offset: int, count: int
) -> bytes:
    """Read bytes of a strided tensor as if it were contiguous."""
    if not count:  # An empty view may begin past the end of its storage.
        return b""
    width, shape = view.storage.item_bytes, view.shape
    origin = start() + view.offset * width
    if all(s == math.prod(shape[i + 1 :]) for i, s in enumerate(view.strides)):
        return file.read(origin + offset, count)
    row_bytes = math.prod(shape[1:]) * width
    first, skipped = divmod(offset, row_bytes)
    rows = replace(view, shape=(ceil_div(skipped + count, row_bytes), *shape[1:]))
    strides = [stride * width for stride in view.strides]
    data = file.read(origin + first * strides[0], rows.span * width)
    gathered = np.ndarray(rows.shape, f"u{width}", data, strides=strides).tobytes()
    return gathered[skipped : skipped + count]


class _LimitedStream:
    """Limits what `zipfile` and `pickletools` read, since they trust the sizes in a file."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._left = _MAX_HEADER_BYTES
        self.seek, self.tell = stream.seek, stream.tell

    def read(self, count: int = -1) -> bytes:
        return self._charge(
            self._stream.read(count if 0 <= count <= self._left else self._left + 1)
        )

    def readline(self) -> bytes:
        return self._charge(self._stream.readline(self._left + 1))

    def _charge(self, data: bytes) -> bytes:
        self._left -= len(data)
        if self._left < 0:
            raise ValueError(f"its header is longer than {_MAX_HEADER_BYTES >> 20} MiB")
        return data
