"""A file of weights, which is read the same way on disk and on the hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, NoReturn

from outrider.api.errors import ModelError, first_line
from outrider.system.files import LFS_POINTER, lfs_advice


@dataclass(frozen=True)
class WeightFile:
    label: str  # What errors call the file.
    size: int
    open: Callable[[], BinaryIO]  # A mapping would keep the whole file in memory as it is packed.

    @contextmanager
    def header_stream(self) -> Iterator[BinaryIO]:
        with self._stream() as stream:
            if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(lfs_advice(self.label))
            stream.seek(0)
            yield stream

    def read(self, offset: int, count: int) -> bytes:
        self.require_size(offset + count)
        with self._stream() as stream:
            stream.seek(offset)
            data = stream.read(count)
        if len(data) != count:
            raise ModelError(f"{self.label} became shorter while it was being read")
        return data

    def reader(self, start: int) -> Callable[[int, int], bytes]:
        return lambda offset, count: self.read(start + offset, count)

    def require_size(self, needed: int) -> None:
        if needed > self.size:
            raise ModelError(
                f"{self.label} is truncated: it has {self.size:,} of {needed:,} bytes; "
                "download it again"
            )

    def damaged(self, detail: str) -> NoReturn:
        raise ModelError(f"{self.label} is damaged: {detail}") from None

    @contextmanager
    def _stream(self) -> Iterator[BinaryIO]:
        try:
            with self.open() as stream:
                yield stream
        except OSError as error:
            reason = error.strerror or first_line(error)
            raise ModelError(f"cannot read {self.label}: {reason}") from None
