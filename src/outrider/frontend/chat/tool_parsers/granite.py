"""Parses Granite 3's `<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`, a whole reply.

Its templates list the tools, but render no calls, so those of earlier turns are written out here.
"""

import json
import re
from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.messages import Messages
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.hermes import HermesToolParser
from outrider.structured_output.source import literal
from outrider.text.control_tokens import CALL_LIST_OPEN, CALL_OPEN

# The small models often write <tool_call>, whatever their template tells them.
_OPENINGS = (CALL_LIST_OPEN, CALL_OPEN)
_SEPARATOR = ", "


class GraniteToolParser(HermesToolParser):
    name = "Granite"

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        grammar.add("call", *(self._call_rule(grammar, tool) for tool in tools))
        more = f"({literal(_SEPARATOR)} call)*" if parallel else ""
        grammar.add("call_list", f'"[" call {more} "]"')
        # Being lazy, the tag shuts out a formatted answer that could have gone on from it.
        grammar.add("first_tag[lazy]", literal(CALL_LIST_OPEN))
        grammar.add("calls", "first_tag call_list")
        opening = rf"[ \t\r\n]*({'|'.join(map(re.escape, _OPENINGS))})"
        grammar.add("OPENING", f"/{opening}/")
        grammar.add("NO_CALL", f"ANY_TEXT & ~/{opening}(?s:.*)/")
        grammar.add("text_or_calls", "NO_CALL", "OPENING call_list")

    def parse(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Parsing[None]:
        for opening in _OPENINGS if after_text else [CALL_LIST_OPEN]:
            if (yield from scanner.accept(opening, after_space=after_text)):
                more = yield from scanner.accept("[")
                while more:
                    yield from self._parse_call(scanner, tools)
                    more = (yield from scanner.read_until(_SEPARATOR)) is not None
                return

    def adapt_messages(self, messages: Messages) -> Messages:
        for message in messages:
            if calls := [call["function"] for call in message.pop("tool_calls", ())]:
                message["content"] += CALL_LIST_OPEN + json.dumps(calls, ensure_ascii=False)
            if message["role"] == "tool":
                message["role"] = "tool_response"
        return messages
