"""Parses a safetensors header, checking every shape and offset against the size of the file.

The library needs the whole file on disk, and gives NumPy neither offsets nor bfloat16.
"""

import json
import math
from typing import Any

from outrider.api.errors import ModelError
from outrider.weights.folders.entry import ITEM_BYTES, FolderEntry, are_sizes
from outrider.weights.weight_file import WeightFile

_MAX_HEADER_BYTES = 16 << 20  # over 100,000 tensors


def read_safetensors(file: WeightFile) -> list[FolderEntry]:
    header, data_start = _read_header(file)
    header.pop("__metadata__", None)
    entries, end = [], 0
    for start, stop, name, dtype, shape in sorted(_place(file, *item) for item in header.items()):
        if start != end:
            file.damaged(f"tensor {name} overlaps another or follows a gap")
        entries.append(FolderEntry(name, dtype, shape, file.reader(data_start + start)))
        end = stop
    file.require_size(data_start + end)
    if data_start + end < file.size:
        file.damaged("it goes on after its last tensor")
    return entries


def _read_header(file: WeightFile) -> tuple[dict[str, Any], int]:
    with file.header_stream() as stream:
        length = int.from_bytes(stream.read(8), "little")
        if not 0 < length <= _MAX_HEADER_BYTES:
            raise ModelError(f"{file.label} is not a safetensors file, or its header is damaged")
        file.require_size(8 + length)
        try:
            header = json.loads(stream.read(length))
        except (ValueError, RecursionError):
            header = None
    if not isinstance(header, dict):
        file.damaged("its header is not a JSON object")
    return header, 8 + length


def _place(
    file: WeightFile, name: str, description: object
) -> tuple[int, int, str, str, tuple[int, ...]]:
    match description:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [int(start), int(stop)]} if (
            are_sizes(shape) and are_sizes((start, stop, stop - start))
        ):
            if dtype in ITEM_BYTES and math.prod(shape) * ITEM_BYTES[dtype] != stop - start:
                file.damaged(f"the shape and the offsets of tensor {name} do not agree")
            return start, stop, name, dtype, tuple(shape)
    raise ModelError(f"{file.label} is damaged: tensor {name} lacks a valid type, shape or offsets")
