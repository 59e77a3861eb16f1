"""`<|tool_call|>[{"name": ..., "arguments": {...}}, ...]` as the whole reply: Granite 3.

Its templates list the tools, but write no calls, so those of earlier turns are spelled out here.
"""

import json
import re
from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.messages import Messages
from outrider.frontend.chat.rules import Rules
from outrider.frontend.chat.scanner import Reading, Scanner
from outrider.frontend.chat.tool_formats.base import ToolFormat
from outrider.frontend.chat.tool_formats.hermes import call_rule, read_call
from outrider.structured_output.source import literal
from outrider.text.markers import CALL_LIST_OPEN, CALL_OPEN

# The small models often write the second, whatever their template tells them.
_OPENINGS = (CALL_LIST_OPEN, CALL_OPEN)
_SEPARATOR = ", "


class GraniteCalls(ToolFormat):
    name = "Granite"

    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        rules.add("call", *(call_rule(rules, tool) for tool in tools))
        more = f"({literal(_SEPARATOR)} call)*" if parallel else ""
        rules.add("call_list", f'"[" call {more} "]"')
        # Being lazy, the tag shuts out a formatted answer that could have gone on from it.
        rules.add("first_tag[lazy]", literal(CALL_LIST_OPEN))
        rules.add("calls", "first_tag call_list")
        opening = rf"[ \t\r\n]*({'|'.join(map(re.escape, _OPENINGS))})"
        rules.add("OPENING", f"/{opening}/")
        rules.add("NO_CALL", f"ANY_TEXT & ~/{opening}(?s:.*)/")
        rules.add("text_or_calls", "NO_CALL", "OPENING call_list")

    def read(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Reading[None]:
        for opening in _OPENINGS if after_text else [CALL_LIST_OPEN]:
            if (yield from scanner.takes(opening, after_space=after_text)):
                more = yield from scanner.takes("[")
                while more:
                    yield from read_call(scanner)
                    more = (yield from scanner.word_until(_SEPARATOR)) is not None
                return

    def history(self, messages: Messages) -> Messages:
        for message in messages:
            if calls := [call["function"] for call in message.pop("tool_calls", ())]:
                message["content"] += CALL_LIST_OPEN + json.dumps(calls, ensure_ascii=False)
            if message["role"] == "tool":
                message["role"] = "tool_response"
        return messages
