"""`outrider chat`: holds a conversation, typed or piped in."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterator

from outrider.api.errors import RequestError
from outrider.cli.options.help import CHAT_KEYS
from outrider.cli.options.sampling import params_from, with_fallbacks
from outrider.cli.terminal import ReplyPrinter
from outrider.frontend.chat.conversation import Conversation, effort_arguments
from outrider.loading.loader import load
from outrider.service.service import Service

_PROMPT = "> "


def run(arguments: Namespace) -> None:
    params = params_from(arguments)
    effort = effort_arguments(arguments.reasoning_effort)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    is_typed = sys.stdin.isatty()  # Piped turns assume that every earlier one was answered.
    with contextlib.closing(Service(load(arguments.settings.config()))) as service:
        service.prompts.require_template()
        params = with_fallbacks(params, arguments, service.model.defaults)
        printer, messages = ReplyPrinter(service), opening
        printer.introduce()
        turns = _typed() if is_typed else (line.rstrip("\r\n") for line in sys.stdin)
        for turn in filter(str.strip, turns):
            if turn.strip() == "/clear":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": turn}]
            try:
                conversation = Conversation(messages=asked, template_arguments=effort)
                reply = printer.show(service.generate([conversation], params, report_drafts=True))
            except RequestError as error:
                if not is_typed:
                    raise
                printer.note(f"error: {error}; /clear starts a new conversation")
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                printer.note("That message and its reply were dropped from the conversation.")
            else:
                messages = [*asked, {"role": "assistant", "content": reply}]


def _typed() -> Iterator[str]:
    """Yield each line as a turn. Several lines that are pasted together are one turn."""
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
