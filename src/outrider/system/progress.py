"""Shows slow work's progress on standard error: a bar on a terminal, lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 10
_PARTS = 100


@contextmanager
def stage(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show one piece of work. Call the result with each amount of `total` that gets done."""
    started = time.monotonic()
    with (_bar if sys.stderr and sys.stderr.isatty() else _lines)(description, total) as advance:
        yield advance
    print(f"{description}: done in {time.monotonic() - started:.1f} s", file=sys.stderr)


@contextmanager
def stage_by_share(description: str) -> Iterator[Callable[[float], None]]:
    """Show work whose size is not known ahead. Call the result with the share that is done."""
    with stage(description, _PARTS) as advance:
        shown = 0

        def report(share: float) -> None:
            nonlocal shown
            advance(more := max(int(share * _PARTS) - shown, 0))
            shown += more

        yield report


@contextmanager
def _bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)


@contextmanager
def _lines(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    done, shown = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if total and amount and time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(f"{description}: {done / total:.0%}", file=sys.stderr)

    print(f"{description} ...", file=sys.stderr)
    yield advance


def format_bytes(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
