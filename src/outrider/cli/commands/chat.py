"""`outrider chat`: holds a conversation, typed or piped in, or answers one question."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator

from outrider.api.errors import RequestError
from outrider.cli.chat_session import ChatSession, command_in
from outrider.cli.options.help import CHAT_KEYS
from outrider.cli.options.sampling import params_from, with_fallbacks
from outrider.cli.terminal import ReplyPrinter
from outrider.frontend.chat.format import chat_format_of
from outrider.frontend.prompts import require_template
from outrider.loading.loader import load_planned
from outrider.loading.plan import plan_load
from outrider.service.service import Service

_PROMPT = "> "


def run(arguments: Namespace) -> None:
    params, config = params_from(arguments), arguments.settings.config()
    plan = plan_load(config)
    require_template(chat_format_of(plan.target.tokenizer, config.chat_template))
    with contextlib.closing(Service(load_planned(config, plan))) as service:
        session = ChatSession(arguments, with_fallbacks(params, arguments, service.model.defaults))
        printer = ReplyPrinter(service)
        printer.introduce()

        def answer(turn: str) -> None:
            outputs = service.generate([session.asking(turn)], session.params, report_drafts=True)
            session.remember(turn, printer.show(outputs))

        if arguments.question is None:
            _converse(session, printer, answer)
        else:
            piped = "" if sys.stdin.isatty() else sys.stdin.read()
            answer("\n\n".join(filter(str.strip, (piped.rstrip("\r\n"), arguments.question))))


def _converse(session: ChatSession, printer: ReplyPrinter, answer: Callable[[str], None]) -> None:
    is_typed = sys.stdin.isatty()  # Piped turns assume that every earlier one was answered.
    turns = _typed() if is_typed else (line.rstrip("\r\n") for line in sys.stdin)
    for turn in filter(str.strip, turns):
        if (command := command_in(turn)) == "/exit":
            return
        try:
            if command:
                for line in session.obey(command, turn):
                    printer.note(line)
            else:
                answer(turn)
        except RequestError as error:
            if not is_typed:
                raise
            printer.note(f"error: {error}{'' if command else '; /clear starts a new conversation'}")
        except KeyboardInterrupt:
            if not is_typed:
                raise
            printer.note("That message and its reply were dropped from the conversation.")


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
