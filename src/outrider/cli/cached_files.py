"""Lists the files of the disk cache. Other programs' files are left alone."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outrider.api.errors import ConfigError
from outrider.system.disk_cache import (
    ABANDONED_AFTER_SECONDS,
    PARTIAL,
    CacheOrigin,
    cache_folder,
    note_of,
    source_of,
)

# Each pattern's group is the detail that is shown beside the kind.
_KINDS = {
    r"weights/[0-9a-f]{16}-(.+)\.bin": "weights",
    r"kernels/(.+)-[0-9a-f]{16}\.bin": "kernels",
    r"costs/[0-9a-f]{16}()\.bin": "timings",
    r"training/[0-9a-f]{16}-v\d+()\.bin": "training text",
    rf"(?:weights|kernels|costs)/{PARTIAL.pattern}()": "unfinished",
}
_SECONDS_PER_DAY = 86400


class CachedFile(NamedTuple):
    """Describes one file. It is useless if its model is gone, or its writer never finished."""

    size: int
    path: Path
    description: str
    unused_days: float
    source: CacheOrigin | None
    is_useless: bool

    def delete(self) -> None:
        """Delete it. A process that has it mapped goes on using it."""
        self.path.unlink(missing_ok=True)
        note_of(self.path).unlink(missing_ok=True)


def cached_files() -> list[CachedFile]:
    try:
        folder = cache_folder()
    except RuntimeError:
        raise ConfigError("this user has no home folder; set OUTRIDER_CACHE") from None
    files: list[CachedFile] = []
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            files += _described(path)
    return files


def days_ago(days: float) -> str:
    whole = int(days)
    return "today" if whole < 1 else f"{whole} day{'s' * (whole > 1)} ago"


def _described(path: Path) -> Iterator[CachedFile]:
    """Yield the file, unless it is not ours or is still being written."""
    for pattern, kind in _KINDS.items():
        if not (match := re.fullmatch(pattern, f"{path.parent.name}/{path.name}")):
            continue
        status, source, is_unfinished = path.stat(), source_of(path), kind == "unfinished"
        unused = max(time.time() - status.st_mtime, 0)
        is_gone = source is not None and _is_gone(source.path)
        text = f"{kind} of {source.name}" if source else kind
        text += ", which is gone" * is_gone + f" ({match[1]})" * bool(match[1])
        if not is_unfinished or unused > ABANDONED_AFTER_SECONDS:
            days = unused / _SECONDS_PER_DAY
            yield CachedFile(status.st_size, path, text, days, source, is_gone or is_unfinished)


def _is_gone(path: str) -> bool:
    """Tell a deleted model from one that this user may not look at."""
    try:
        Path(path).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
