"""Bytes that are slow to make, kept under the user's cache folder and memory-mapped.

A file is its payload followed by a checksum of the payload and of a stamp that describes the
inputs. One comparison therefore finds both a stale file and a damaged one.
"""

import contextlib
import logging
import mmap
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from outrider.core.arrays import advise, reserve

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 16
_ABANDONED_AFTER_SECONDS = 600
# Writes of whole huge pages let the kernel map the file with huge pages too.
_WRITE_BYTES = 8 << 20


def cache_folder() -> Path:
    if chosen := os.environ.get("OUTRIDER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider"


def cached(name: str, stamp: str, produce: Callable[[], Iterable[bytes]]) -> memoryview:
    """The page-aligned bytes filed under `name`, produced anew unless they are whole and fresh."""
    try:
        path = cache_folder() / name
        payload = _open(path, stamp)
        if payload is None:
            _write(path, stamp, produce)
            payload = _open(path, stamp)
        if payload is not None:
            return payload
    except (OSError, RuntimeError) as error:  # RuntimeError: this user has no home folder
        logger.warning("Cannot write the cache (%s), so %s stays in memory", error, name)
    return in_memory(produce())


def in_memory(pieces: Iterable[bytes]) -> memoryview:
    waiting = deque(pieces)
    size = sum(map(len, waiting))
    memory = reserve(size)
    advise(memory, "MADV_HUGEPAGE")
    while waiting:
        memory.write(waiting.popleft())
    return memoryview(memory)[:size]


def _open(path: Path, stamp: str) -> memoryview | None:
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # ValueError: the file is empty
        return None
    advise(memory, "MADV_HUGEPAGE")
    payload = memoryview(memory)[:-_CHECKSUM_BYTES]
    checksum = xxhash.xxh3_128(stamp.encode())
    checksum.update(payload)
    if checksum.digest() != memory[-_CHECKSUM_BYTES:]:
        logger.warning("Rebuilding %s, which is out of date or damaged", path)
        return None
    return payload


def _write(path: Path, stamp: str, produce: Callable[[], Iterable[bytes]]) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    _remove_abandoned_files(path.parent)
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    partial = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            checksum, waiting = xxhash.xxh3_128(stamp.encode()), bytearray()
            for piece in produce():
                checksum.update(piece)
                waiting += piece
                while len(waiting) >= _WRITE_BYTES:
                    file.write(waiting[:_WRITE_BYTES])
                    del waiting[:_WRITE_BYTES]
            file.write(waiting + checksum.digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned_files(folder: Path) -> None:
    """A process that was killed while writing leaves gigabytes behind."""
    for partial in folder.glob("*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()
