"""`outrider cache`: lists and prunes."""

import argparse
import math

from outrider.api.errors import ConfigError, printable
from outrider.system.cache_contents import Entry, entries
from outrider.system.disk_cache import cache_folder
from outrider.system.progress import format_bytes


def run(arguments: argparse.Namespace) -> None:
    try:
        folder = cache_folder()
    except RuntimeError:
        raise ConfigError("this user has no home folder; set OUTRIDER_CACHE") from None
    found = entries(folder)
    if arguments.action == "list":
        _show(found)
        print(f"{_total(found)} in {printable(str(folder))}")
        print("Downloads are in the Hugging Face cache: see `hf cache ls` and `hf cache rm`.")
        return
    doomed = _doomed(found, arguments)
    for entry in doomed:
        entry.delete()
    _show(doomed)
    print(f"Freed {_total(doomed)}; {_total([e for e in found if e not in doomed])} is left")


def _doomed(found: list[Entry], arguments: argparse.Namespace) -> list[Entry]:
    if arguments.model is not None:
        if not (own := [entry for entry in found if entry.belongs_to(arguments.model)]):
            raise ConfigError(f"nothing is cached for {arguments.model}; see outrider cache list")
        return own
    days = arguments.unused_for
    if not 0 <= days < math.inf:
        raise ConfigError(f"--unused-for must be a number of days, not {days}")
    return [e for e in found if arguments.all or e.is_dead or e.unused_days >= days]


def _show(shown: list[Entry]) -> None:
    for entry in shown:
        days = int(entry.unused_days)
        used = "today" if days < 1 else f"{days} day{'s' * (days > 1)} ago"
        print(f"{format_bytes(entry.size):>9}  used {used:<13} {printable(entry.description)}")


def _total(some: list[Entry]) -> str:
    return format_bytes(sum(entry.size for entry in some))
