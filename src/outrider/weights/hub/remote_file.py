"""Reads a file on the hub as a seekable stream, by range requests.

The client's own `HfFileSystem` mistakes the whole file for the range that it asked for, if a mirror
ignores `Range`.
"""

import io
from collections.abc import Generator
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_url, hf_raise_for_status

# Public, but exported lazily, which hides it from mypy.
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from outrider.weights.hub.failures import hub_errors
from outrider.weights.weight_file import WeightFile

_CHUNK_BYTES = 128 << 10
_GROWTH = 4  # of each range over the one before, so that a long header takes few requests
_MAX_RANGE_BYTES = 4 << 20


def remote_file(repository: str, revision: str, name: str, size: int) -> WeightFile:
    url = hf_hub_url(repository, name, revision=revision)
    return WeightFile(
        f"{repository}/{name}", size, lambda: io.BufferedReader(_RangeStream(repository, url, size))
    )


class _RangeStream(io.RawIOBase):
    def __init__(self, repository: str, url: str, size: int) -> None:
        self._repository, self._url, self._size = repository, url, size
        self._position = 0
        self._range = range(0)  # what the open response covers
        self._chunks: Generator[tuple[int, bytes]] | None = None
        self._chunk_start, self._chunk = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not self._chunks or not self._chunk_start <= self._position < self._range.stop:
            self._chunks = self._request()
        with hub_errors(self._repository):
            while (skip := self._position - self._chunk_start) >= len(self._chunk):
                self._chunk_start, self._chunk = next(self._chunks)
        data = self._chunk[skip : skip + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._chunks:
            self._chunks.close()
        super().close()

    def _request(self) -> Generator[tuple[int, bytes]]:
        if self._chunks:
            self._chunks.close()
        start = self._position - self._position % _CHUNK_BYTES
        previous = len(self._range) if start == self._range.stop else 0
        length = min(max(previous * _GROWTH, _CHUNK_BYTES), _MAX_RANGE_BYTES)
        self._range = range(start, min(start + length, self._size))
        self._chunk_start, self._chunk = start, b""
        return self._receive()

    def _receive(self) -> Generator[tuple[int, bytes]]:
        """Yield each chunk of the response, with its offset in the file."""
        headers = build_hf_headers() | {
            "Range": f"bytes={self._range.start}-{self._range.stop - 1}",
            "Accept-Encoding": "identity",
        }
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", self._url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:  # the whole file is coming, so hang up when done
                self._range = range(self._size)
            start = self._range.start
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                yield start, chunk
                start += len(chunk)
        raise ConnectionError("the server sent less than was asked for")
