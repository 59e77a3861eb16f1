"""Lays out tables and lists in plain text."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from outrider.api.errors import printable


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(_padded, row, widths)).rstrip() for row in cells]


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - cell_len(cell))
