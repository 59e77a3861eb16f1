"""Reads a folder's MXFP4 pair, NAME_blocks and NAME_scales, as one tensor in GGUF's layout."""

import numpy as np

from outrider.api.errors import ModelError
from outrider.system.arrays import ByteArray
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.tensor import StoredTensor, in_rows
from outrider.weights.types import WeightType

_CODES, _SCALES = "_blocks", "_scales"
_BLOCK, _BLOCK_BYTES = WeightType.MXFP4.block_size, WeightType.MXFP4.block_bytes
_CODE_BYTES = _BLOCK // 2
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def is_codes_or_scales(entry: FolderEntry) -> bool:
    return entry.dtype == "U8" and entry.name.endswith((_CODES, _SCALES))


def joined(label: str, entries: dict[str, FolderEntry]) -> list[StoredTensor]:
    """Join each tensor's codes and scales, which may come from different shards."""
    tensors = []
    for name in dict.fromkeys(each.rpartition("_")[0] for each in entries):
        for own, other in (_CODES, _SCALES), (_SCALES, _CODES):
            if name + other not in entries:
                raise ModelError(f"{label} holds the tensor {name}{own} without {name}{other}")
        codes, scales = entries[name + _CODES], entries[name + _SCALES]
        if codes.shape != (*scales.shape, _CODE_BYTES) or len(scales.shape) < 2 or 0 in codes.shape:
            raise ModelError(
                f"{label}: the shapes of {codes.name}, {list(codes.shape)}, and of its scales, "
                f"{list(scales.shape)}, are not those of an MXFP4 matrix"
            )
        tensors.append(_tensor(name, codes, scales))
    return tensors


def _tensor(name: str, codes: FolderEntry, scales: FolderEntry) -> StoredTensor:
    def read(first: int, count: int) -> ByteArray:
        blocks = np.empty((count, _BLOCK_BYTES), np.uint8)
        blocks[:, 0] = np.frombuffer(scales.read(first, count), np.uint8)
        blocks[:, 1:] = _in_gguf_order(codes.read(first * _CODE_BYTES, count * _CODE_BYTES))
        return blocks

    shape = (*scales.shape[:-1], scales.shape[-1] * _BLOCK)
    return StoredTensor(
        name=name, type=WeightType.MXFP4, shape=shape, read=in_rows(_BLOCK_BYTES, read)
    )


def _in_gguf_order(codes: bytes) -> ByteArray:
    """Reorder the nibbles: a folder's byte holds neighbours, and GGUF's inputs i and i + 16."""
    earlier, later = np.frombuffer(codes, np.uint64).reshape(-1, 2).T
    even = earlier & _LOW_NIBBLES | (later & _LOW_NIBBLES) << 4
    odd = earlier >> 4 & _LOW_NIBBLES | later & ~_LOW_NIBBLES
    pairs = even.view(np.uint8) | odd.view(np.uint8).astype(np.uint16) << 8
    return pairs.view(np.uint8).reshape(-1, _CODE_BYTES)
