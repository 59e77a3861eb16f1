"""Runs a command, and turns failures into one line and an exit status."""

import argparse
import errno
import json
import logging
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from outrider.api.errors import ConfigError, OutriderError, printable, refuse_windows
from outrider.cli.logs import log_as_json
from outrider.cli.options.parser import BAD_USAGE
from outrider.cli.parsing import parse
from outrider.cli.settings.effective import EffectiveSettings, SettingsError

logger = logging.getLogger(__name__)

_NO_MEMORY = "not enough memory; try a smaller model, a lower --max-model-len or fewer --threads"


def main() -> None:
    run(sys.argv[1:], os.environ)


def run(
    words: Sequence[str], environment: Mapping[str, str], image_port: int | None = None
) -> None:
    """Run a command line. Only the container image gives `image_port`, its default port."""
    _open_missing_streams()
    try:
        try:
            refuse_windows()
            _dispatch(_arguments(words, environment, image_port))
        finally:
            _flush_output()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        pass
    except OSError as error:
        _fail(_NO_MEMORY if error.errno == errno.ENOMEM else str(error))
    except MemoryError:
        _fail(_NO_MEMORY)
    except (OutriderError, UnicodeError) as error:
        _fail(str(error))
    except KeyboardInterrupt:
        _exit_for_signal(signal.SIGINT)


def _arguments(
    words: Sequence[str], environment: Mapping[str, str], image_port: int | None
) -> argparse.Namespace:
    try:
        return parse(words, environment, image_port)
    except ConfigError as error:
        for line in error.lines if isinstance(error, SettingsError) else [str(error)]:
            print(f"error: {printable(line)}", file=sys.stderr)
        sys.exit(BAD_USAGE)


def _dispatch(arguments: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, _exit_for_signal)
    logging.basicConfig(format="%(message)s")
    # NumPy's BLAS is never used, and its threads would only take memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    settings: EffectiveSettings = getattr(arguments, "settings", EffectiveSettings())
    if arguments.command == "serve" and settings.get("log-format") == "json":
        log_as_json()
    for notice in settings.notices():
        logger.warning("%s", printable(notice))
    if settings.get("dry-run"):
        if arguments.command != "serve":
            settings.required_configs()
        settings.check()
        print(_one_entry_a_line(settings.report()))
        return
    os.environ.update(settings.exports())  # huggingface_hub reads these when it is imported.
    import_module(f"outrider.cli.commands.{arguments.command}").run(arguments)


def _one_entry_a_line(report: Mapping[str, Mapping[str, object]]) -> str:
    """Write JSON in which grep finds a setting together with its value and origin."""
    sections = []
    for title, entries in report.items():
        lines = [f"    {json.dumps(name)}: {json.dumps(each)}" for name, each in entries.items()]
        body = "\n" + ",\n".join(lines) + "\n  " if lines else ""
        sections.append(f"  {json.dumps(title)}: {{{body}}}")
    return "{\n" + ",\n".join(sections) + "\n}"


def _open_missing_streams() -> None:
    """Replace streams that were closed at the start, or `print` would use standard output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115 (it stays open)


def _flush_output() -> None:
    """Flush now, since Python prints a report of its own if a flush at exit fails."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise


def _exit_for_signal(number: int, _frame: object = None) -> NoReturn:
    """Exit by an exception, which cleans up a compiler child and half-written cache files."""
    sys.exit(128 + number)


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {printable(message)}")
