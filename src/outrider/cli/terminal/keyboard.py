"""Reads a chat's turns from a person or from a pipe."""

import contextlib
import sys
from collections.abc import Iterator

from outrider.cli.options.help import CHAT_KEYS

_PROMPT = "> "


def turns() -> Iterator[str]:
    """Yield each line as a turn. Several lines that are pasted at a terminal are one turn."""
    return filter(str.strip, _typed() if sys.stdin.isatty() else _piped())


def _piped() -> Iterator[str]:
    return (line.rstrip("\r\n") for line in sys.stdin)


def _typed() -> Iterator[str]:
    print(CHAT_KEYS, file=sys.stderr)
    # `input` draws its prompt and its editing on standard output, which a pipe must not get.
    if edits := sys.stdout.isatty():
        _turn_on_editing()
    while True:
        try:
            print("\n" if edits else f"\n{_PROMPT}", end="", file=sys.stderr, flush=True)
            turn = input(_PROMPT if edits else "")
        except KeyboardInterrupt:
            continue
        except EOFError:
            print(file=sys.stderr)
            return
        if "\n" in turn:  # A blank line shows where pasted text ends and the reply begins.
            print(file=sys.stderr)
        yield turn


def _turn_on_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            # Python turns it off, which would make a turn of each pasted line.
            readline.parse_and_bind("set enable-bracketed-paste on")
