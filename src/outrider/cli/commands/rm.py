"""`outrider rm`: says what it will delete of some models, asks, and deletes that."""

import sys
from argparse import Namespace

from outrider.api.errors import ConfigError, printable
from outrider.api.suggestions import did_you_mean
from outrider.cli.cached_files import cached_files
from outrider.cli.holdings import Holding, holding_named, holdings
from outrider.system.progress import format_bytes
from outrider.weights.hub.downloads import Download, deletion_of
from outrider.weights.ollama.store import OllamaModel


def run(arguments: Namespace) -> None:
    held = holdings(cached_files())
    chosen = {each.name: each for each in (_chosen(name, held) for name in arguments.models)}
    downloads = [each.origin for each in chosen.values() if isinstance(each.origin, Download)]
    packed = {file for each in chosen.values() for file in each.packed}
    deletion = deletion_of(downloads)
    for each in chosen.values():
        print(printable(f"{each.name}: {_what_goes(each)}"))
    for folder in sorted(deletion.repos):
        print(printable(f"No other model is in {folder}, so that whole folder goes."))
    total = format_bytes(deletion.expected_freed_size + sum(file.size for file in packed))
    if not (arguments.yes or _agrees(f"Delete {total}?")):
        sys.exit("Nothing was deleted.")
    deletion.execute()
    for file in packed:
        file.delete()
    # The hub's client only logs what it could not delete.
    if left := next((path for path in (*deletion.repos, *deletion.blobs) if path.exists()), None):
        raise ConfigError(f"cannot delete {left}; check its owner and its permissions")
    print(f"Freed {total}")


def _chosen(name: str, held: list[Holding]) -> Holding:
    if not name.strip():
        raise ConfigError("a model's name is empty")
    if not (found := holding_named(name, held)):
        hint = did_you_mean(name, [each.name for each in held]) or "; see outrider list"
        raise ConfigError(f"there is no download or packed copy of {name}{hint}")
    if not (found.packed or isinstance(found.origin, Download)):
        raise ConfigError(f"there is no packed copy of {name}, and {_what_stays(found)}")
    if isinstance(found.origin, Download) and not found.packed:
        deletion = deletion_of([found.origin])
        if not (deletion.files or deletion.blobs or deletion.repos):
            raise ConfigError(f"{name} is a file of your own among downloads, so it is not deleted")
    return found


def _what_goes(holding: Holding) -> str:
    packed = f"its packed copy ({format_bytes(sum(file.size for file in holding.packed))})"
    if not isinstance(holding.origin, Download):
        return f"{packed}; {_what_stays(holding)}"
    size = format_bytes(deletion_of([holding.origin]).expected_freed_size)
    return f"its download ({size})" + f" and {packed}" * bool(holding.packed)


def _what_stays(holding: Holding) -> str:
    if isinstance(holding.origin, OllamaModel):
        return f"its download is Ollama's, which `ollama rm {holding.name}` deletes"
    return "files that are named by their path are never deleted"


def _agrees(question: str) -> bool:
    sys.stdout.flush()
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.readline()):
        print(file=sys.stderr)
        raise ConfigError("there was no answer, so nothing was deleted; give --yes in a script")
    return answer.strip().lower() in ("y", "yes")
