"""`outrider list`: shows each model's download, and the packed copy that was made of it."""

import sys
from argparse import Namespace

from outrider.api.errors import printable
from outrider.cli.cached_files import cached_files, days_ago
from outrider.cli.holdings import Holding, holdings
from outrider.system.progress import format_bytes
from outrider.weights.hub.downloads import Download
from outrider.weights.ollama.store import closed_stores

_HEADINGS = ("MODEL", "DOWNLOAD", "PACKED", "USED", "")


def run(_: Namespace) -> None:
    files = cached_files()
    held = [each for each in holdings(files) if each.origin or each.packed]
    rows = [_HEADINGS, *map(_row, held)]
    width = max(len(name) for name, *_ in rows)
    for name, download, packed, used, note in rows if held else ():
        print(f"{name:<{width}}  {download:>9}  {packed:>9}  {used:<12}  {note}".rstrip())
    downloaded = sum(each.size or 0 for each in held if isinstance(each.origin, Download))
    copies = sum(file.size for file in {file for each in held for file in each.packed})
    total = f"{format_bytes(downloaded)} of downloads and {format_bytes(copies)} of packed copies"
    print(total if held else "No model is on disk; get one with `outrider pull`.", file=sys.stderr)
    for store in closed_stores():
        print(printable(f"This user may not read Ollama's models in {store}"), file=sys.stderr)


def _row(holding: Holding) -> tuple[str, ...]:
    packed = holding.packed
    return (
        printable(holding.name),
        "-" if holding.size is None else format_bytes(holding.size),
        format_bytes(sum(file.size for file in packed)) if packed else "-",
        days_ago(min(file.unused_days for file in packed)) if packed else "-",
        holding.note,
    )
