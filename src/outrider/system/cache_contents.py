"""What the disk cache holds. A file that we did not name is neither shown nor deleted."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from outrider.system.disk_cache import (
    ABANDONED_AFTER_SECONDS,
    PARTIAL,
    CacheOrigin,
    note_of,
    source_of,
)

_KINDS = {
    r"weights/[0-9a-f]{16}-(.+)\.bin": "weights",
    r"kernels/(.+)-[0-9a-f]{16}\.bin": "kernels",
    r"costs/[0-9a-f]{16}()\.bin": "timings",
    rf"(?:weights|kernels|costs)/{PARTIAL.pattern}()": "unfinished",
}
_SECONDS_PER_DAY = 86400


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    detail: str
    size: int
    unused_days: float
    source: CacheOrigin | None

    @property
    def is_dead(self) -> bool:
        """Its model is gone, or nobody is writing it any more."""
        return self.kind == "unfinished" or bool(self.source and _is_gone(self.source.path))

    @property
    def description(self) -> str:
        model = f" of {self.source.name}" if self.source else ""
        gone = ", which is gone" if self.source and self.is_dead else ""
        return f"{self.kind}{model}{gone}" + f" ({self.detail})" * bool(self.detail)

    def belongs_to(self, model: str) -> bool:
        if not self.source:
            return False
        path = os.path.realpath(os.path.expanduser(model))  # noqa: PTH111 (Path's own may raise)
        return model == self.source.name or path == self.source.path

    def delete(self) -> None:
        """A process that has it mapped goes on using it."""
        self.path.unlink(missing_ok=True)
        note_of(self.path).unlink(missing_ok=True)


def _is_gone(path: str) -> bool:
    """A model that this user may not look at is not gone."""
    try:
        Path(path).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def entries(folder: Path) -> list[Entry]:
    """The largest first. A file that is being written is left out."""
    found = []
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            found += _entries_at(path)
    return sorted(found, key=lambda entry: (-entry.size, entry.path))


def _entries_at(path: Path) -> list[Entry]:
    for pattern, kind in _KINDS.items():
        if match := re.fullmatch(pattern, f"{path.parent.name}/{path.name}"):
            status = path.stat()
            unused = max(time.time() - status.st_mtime, 0)
            if kind != "unfinished" or unused > ABANDONED_AFTER_SECONDS:
                days = unused / _SECONDS_PER_DAY
                return [Entry(path, kind, match[1], status.st_size, days, source_of(path))]
    return []
