"""`outrider chat`: holds a conversation, typed or piped in."""

import contextlib
import sys
from argparse import Namespace

from outrider.api.errors import RequestError
from outrider.cli.options.sampling import params_from, with_fallbacks
from outrider.cli.terminal.keyboard import turns
from outrider.cli.terminal.reply import ReplyPrinter
from outrider.frontend.chat.conversation import Conversation, effort_arguments
from outrider.loading.loader import load
from outrider.service.service import Service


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
        for turn in turns():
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
