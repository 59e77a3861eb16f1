"""Runs a command, and turns failures into one line and an exit status."""

import argparse
import errno
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from outrider.cli.bench import run_bench
from outrider.cli.cache import run_cache
from outrider.cli.logs import log_as_json
from outrider.cli.parsing import parse
from outrider.cli.settings.effective import Settings
from outrider.cli.settings.gathering import Surroundings
from outrider.core.errors import ConfigError, OutriderError, printable

logger = logging.getLogger(__name__)

_NO_MEMORY = "not enough memory; try a smaller model, --max-model-len or fewer --threads"
_BAD_USAGE = 2


def main() -> None:
    run(sys.argv[1:], Surroundings(os.environ))


def run(words: Sequence[str], around: Surroundings) -> None:
    try:
        arguments = parse(words, around)
    except ConfigError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(_BAD_USAGE)
    signal.signal(signal.SIGTERM, _exit_for_signal)
    logging.basicConfig(format="%(message)s")
    # NumPy's BLAS is never used, and its threads would only take memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        _dispatch(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _fail(_NO_MEMORY if error.errno == errno.ENOMEM else str(error))
    except MemoryError:
        _fail(_NO_MEMORY)
    except (OutriderError, UnicodeError) as error:
        _fail(str(error))
    except KeyboardInterrupt:
        _exit_for_signal(signal.SIGINT)


def _dispatch(arguments: argparse.Namespace) -> None:
    settings: Settings = getattr(arguments, "settings", Settings())
    if arguments.command == "serve" and settings.get("log-format") == "json":
        log_as_json()
    for notice in settings.notices():
        logger.warning("%s", printable(notice))
    if settings.get("dry-run"):
        settings.config(), settings.server(), settings.replicas()  # to check them
        print(json.dumps(settings.report(), indent=2))
        return
    os.environ.update(settings.exports())  # before the hub's library is imported, which reads them
    from outrider.cli import commands, inspect  # slow to import, so not for --help

    if arguments.command == "serve":
        from outrider.cli.serve import serve  # and slower still

        serve(arguments)
        return
    runs = {
        "generate": commands.generate,
        "chat": commands.chat,
        "bench": run_bench,
        "inspect": inspect.inspect,
        "prepare": commands.prepare,
        "cache": run_cache,
    }
    runs[arguments.command](arguments)


def _exit_for_signal(number: int, _frame: object = None) -> NoReturn:
    """By an exception, so that a compiler child and half-written cache files are cleaned up."""
    sys.exit(128 + number)


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {printable(message)}")
