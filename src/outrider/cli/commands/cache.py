"""`outrider cache`: lists and prunes the disk cache."""

import argparse

from outrider.api.errors import ConfigError, check_number, printable
from outrider.api.hub_names import model_name
from outrider.cli.cached_files import CachedFile, cached_files, days_ago
from outrider.cli.holdings import holding_named, holdings
from outrider.loading.head_store import stored_heads
from outrider.system.disk_cache import (
    cache_folder,
)
from outrider.system.progress import format_bytes

_MOST_DAYS = 100_000


def run(arguments: argparse.Namespace) -> None:
    files = cached_files()
    if arguments.action == "list":
        print(f"{format_bytes(_show(files))} in {printable(str(cache_folder()))}")
        for head, config in stored_heads():
            about = f"The head that was trained for {config.target.name} is never pruned"
            print(printable(f"{about}: {head}"))
        print("`outrider list` shows downloads too, and `outrider rm` deletes them.")
        return
    pruned = _to_prune(files, arguments)
    for file in pruned:
        file.delete()
    freed, total = _show(pruned), sum(file.size for file in files)
    print(f"Freed {format_bytes(freed)}; {format_bytes(total - freed)} is left")


def _to_prune(files: list[CachedFile], arguments: argparse.Namespace) -> list[CachedFile]:
    if arguments.model is None:
        check_number("--unused-for", days := arguments.unused_for, 0, _MOST_DAYS)
        return [f for f in files if arguments.all or f.is_useless or f.unused_days >= days]
    model = model_name(arguments.model)
    own = [f for f in files if f.source and f.source.name == model]
    if not own and (held := holding_named(model, holdings(files))):
        own = [*held.cached]
    if not own:
        raise ConfigError(f"nothing is cached for {model}; see outrider cache list")
    return own


def _show(files: list[CachedFile]) -> int:
    """Print a line for each file, the largest first, and return their total size."""
    for file in sorted(files, reverse=True):
        used = days_ago(file.unused_days)
        print(f"{format_bytes(file.size):>9}  used {used:<13} {printable(file.description)}")
    return sum(file.size for file in files)
