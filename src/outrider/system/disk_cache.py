"""Keeps compiled kernels, repacked weights and timings on disk, and memory-maps them.

A file is its payload followed by a checksum of the payload and of a stamp that describes the
inputs. One comparison therefore finds both a stale file and a damaged one. A file's time says
when it was last used, and a note beside it names the model that it was made from.
"""

import contextlib
import json
import logging
import mmap
import os
import re
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import xxhash

from outrider.api.errors import ConfigError
from outrider.system.arrays import advise, reserve
from outrider.system.progress import format_bytes

logger = logging.getLogger(__name__)

PARTIAL = re.compile(r"tmp\w{8}\.partial")
ABANDONED_AFTER_SECONDS = 600
_CHECKSUM_BYTES = 16
# Writes of whole huge pages let the kernel map the file with huge pages too.
_WRITE_BYTES = 8 << 20
_must_keep = ContextVar("must_keep", default=False)


class _NoHomeError(RuntimeError):
    """This user has no home folder, as in some containers."""


class CacheOrigin(NamedTuple):
    """Names the model that a cached file came from. `name` is the `path`, unless it has one."""

    name: str
    path: str


def cache_folder() -> Path:
    if chosen := os.environ.get("OUTRIDER_CACHE"):
        return Path(chosen).expanduser()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outrider"
    except RuntimeError as error:
        raise _NoHomeError(str(error)) from None


def cached(
    name: str,
    stamp: str,
    produce: Callable[[], Iterable[bytes]],
    size: int = 0,
    source: CacheOrigin | None = None,
) -> memoryview:
    """Return the page-aligned bytes cached as `name`, and produce them if stale, damaged or absent.

    If the disk has no room for `size` bytes, nothing is written, and the bytes stay in memory.
    """
    try:
        path = cache_folder() / name
        payload = _open(path, stamp)
        if payload is None:
            path.unlink(missing_ok=True)
            require_room(size)
            _write(path, stamp, produce)
            payload = _open(path, stamp)
        if payload is not None:
            with contextlib.suppress(OSError):
                os.utime(path)
                if source and source != source_of(path):
                    note_of(path).write_text(json.dumps(source))
            return payload
    except (OSError, _NoHomeError) as error:
        if _must_keep.get():
            raise ConfigError(f"cannot write the cache: {error}") from None
        logger.warning("Cannot write the cache (%s), so %s stays in memory", error, name)
    return _in_memory(produce())


def is_cached(name: str) -> bool:
    with contextlib.suppress(OSError, _NoHomeError):
        return (cache_folder() / name).exists()
    return False


@contextlib.contextmanager
def keeping_everything() -> Iterator[None]:
    """Make a failure to write the cache an error, where it would otherwise be a warning."""
    token = _must_keep.set(True)
    try:
        yield
    finally:
        _must_keep.reset(token)


def require_room(size: int) -> None:
    """Raise `OSError` unless the cache can take this many more bytes."""
    folder = cache_folder()
    folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if size and not os.access(folder, os.W_OK):
        raise OSError(f"{folder} is read-only; set OUTRIDER_CACHE to another folder")
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            f"the disk is full: {folder} needs {format_bytes(size)} and has {format_bytes(free)}; "
            "try outrider cache prune, or set OUTRIDER_CACHE to a folder on another disk"
        )


def note_of(path: Path) -> Path:
    return path.with_suffix(".source")


def source_of(path: Path) -> CacheOrigin | None:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(note_of(path).read_bytes()):
            case [str(name), str(model)] if b"\0" not in os.fsencode(model):
                return CacheOrigin(name, model)
    return None


def _in_memory(pieces: Iterable[bytes]) -> memoryview:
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
    # Not mkstemp, whose files are private: an image is prepared by one user and run by another.
    partial = path.with_name(f"tmp{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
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
    """Delete the gigabytes that a process leaves behind if it is killed while writing."""
    for partial in (path for path in folder.iterdir() if PARTIAL.fullmatch(path.name)):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                partial.unlink()
