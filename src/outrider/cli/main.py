"""Parses the command line, and turns failures into one line and an exit status."""

import argparse
import difflib
import errno
import logging
import os
import re
import signal
import sys
from importlib.metadata import version
from typing import Any, NoReturn

from outrider.cli.bench import add_bench_options, run_bench
from outrider.cli.cache import add_cache_options, run_cache
from outrider.cli.options import add_model_options, add_sampling_options
from outrider.cli.serve import add_server_options, serve
from outrider.core.errors import OutriderError, printable

_NO_MEMORY = "not enough memory; try a smaller model, --max-model-len or fewer --threads"


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Each command refuses what it does not know, since only it can suggest what was meant."""
        arguments, unknown = super().parse_known_args(args, namespace)
        if unknown:
            flags = re.findall(r"--[a-z-]+", self.format_help())
            nearest = difflib.get_close_matches(unknown[0].partition("=")[0], flags, n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            self.error(f"unrecognized argument {unknown[0]!r}{hint}")
        return arguments, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="outrider",
        description="Speculative decoding: the same output as plain decoding, sooner.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"outrider {version('outrider')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_model_options(subparser)
        return subparser

    add_server_options(command("serve", "Serve a model through the OpenAI API and others."))

    generate = command("generate", "Continue one prompt.")
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - for standard input")
    add_sampling_options(generate, max_tokens=256)

    chat = command("chat", "Talk to a model in the terminal.")
    chat.add_argument("--system", metavar="TEXT", help="the system message")
    add_sampling_options(chat, max_tokens=None)

    add_bench_options(command("bench", "Measure what speculation gains on this machine."))
    command("inspect", "Say what a model is and whether it can run here, without its weights.")
    command("prepare", "Download, compile and pack, so that a later start is quick and offline.")

    summary = "Show or free the disk that packed weights and compiled kernels take."
    add_cache_options(
        commands.add_parser("cache", help=summary, description=summary, allow_abbrev=False)
    )
    return parser


def main() -> None:
    arguments = build_parser().parse_args()
    signal.signal(signal.SIGTERM, _exit_for_signal)
    logging.basicConfig(format="%(message)s")
    # NumPy's BLAS is never used, and its threads would only take memory.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from outrider.cli import commands, inspect  # slow to import, so not for --help

        runs = {
            "serve": serve,
            "generate": commands.generate,
            "chat": commands.chat,
            "bench": run_bench,
            "inspect": inspect.inspect,
            "prepare": commands.prepare,
            "cache": run_cache,
        }
        runs[arguments.command](arguments)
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


def _exit_for_signal(number: int, _frame: object = None) -> NoReturn:
    """By an exception, so that a compiler child and half-written cache files are cleaned up."""
    sys.exit(128 + number)


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {printable(message)}")
