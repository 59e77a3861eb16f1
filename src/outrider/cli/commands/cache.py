"""`outrider cache`: lists and prunes the disk cache. Other programs' files are left alone."""

import argparse
import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outrider.api.errors import ConfigError, check_number, printable
from outrider.api.hub_names import model_name
from outrider.loading.head_store import stored_heads
from outrider.system.disk_cache import (
    ABANDONED_AFTER_SECONDS,
    PARTIAL,
    CacheOrigin,
    cache_folder,
    note_of,
    source_of,
)
from outrider.system.progress import format_bytes

# Each pattern's group is the detail that is shown beside the kind.
_KINDS = {
    r"weights/[0-9a-f]{16}-(.+)\.bin": "weights",
    r"kernels/(.+)-[0-9a-f]{16}\.bin": "kernels",
    r"costs/[0-9a-f]{16}()\.bin": "timings",
    r"training/[0-9a-f]{16}-v\d+()\.bin": "training text",
    rf"(?:weights|kernels|costs)/{PARTIAL.pattern}()": "unfinished",
}
_SECONDS_PER_DAY, _MOST_DAYS = 86400, 100_000


class _CachedFile(NamedTuple):
    """Describes one file. It is useless if its model is gone, or its writer never finished."""

    size: int
    path: Path
    description: str
    unused_days: float
    source: CacheOrigin | None
    is_useless: bool


def run(arguments: argparse.Namespace) -> None:
    try:
        folder = cache_folder()
    except RuntimeError:
        raise ConfigError("this user has no home folder; set OUTRIDER_CACHE") from None
    files: list[_CachedFile] = []
    for path in folder.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            files += _described(path)
    if arguments.action == "list":
        print(f"{format_bytes(_show(files))} in {printable(str(folder))}")
        for head, config in stored_heads():
            about = f"The head that was trained for {config.target.name} is never pruned"
            print(printable(f"{about}: {head}"))
        print("Downloads are in the Hugging Face cache: see `hf cache ls` and `hf cache rm`.")
        return
    pruned = _to_prune(files, arguments)
    for file in pruned:  # A process that has it mapped goes on using it.
        file.path.unlink(missing_ok=True)
        note_of(file.path).unlink(missing_ok=True)
    freed, total = _show(pruned), sum(file.size for file in files)
    print(f"Freed {format_bytes(freed)}; {format_bytes(total - freed)} is left")


def _described(path: Path) -> Iterator[_CachedFile]:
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
            yield _CachedFile(status.st_size, path, text, days, source, is_gone or is_unfinished)


def _is_gone(path: str) -> bool:
    """Tell a deleted model from one that this user may not look at."""
    try:
        Path(path).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _to_prune(files: list[_CachedFile], arguments: argparse.Namespace) -> list[_CachedFile]:
    if arguments.model is None:
        check_number("--unused-for", days := arguments.unused_for, 0, _MOST_DAYS)
        return [f for f in files if arguments.all or f.is_useless or f.unused_days >= days]
    model = model_name(arguments.model)
    path = os.path.realpath(os.path.expanduser(model))  # noqa: PTH111 (Path's own may raise)
    own = [f for f in files if f.source and (f.source.name == model or f.source.path == path)]
    if not own:
        raise ConfigError(f"nothing is cached for {model}; see outrider cache list")
    return own


def _show(files: list[_CachedFile]) -> int:
    """Print a line for each file, the largest first, and return their total size."""
    for file in sorted(files, reverse=True):
        days = int(file.unused_days)
        used = "today" if days < 1 else f"{days} day{'s' * (days > 1)} ago"
        print(f"{format_bytes(file.size):>9}  used {used:<13} {printable(file.description)}")
    return sum(file.size for file in files)
