"""Parses Kimi K2's calls: an id such as `functions.name:0` and JSON, between marker tokens."""

from collections.abc import Sequence
from itertools import count

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.messages import Messages
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.parameters import json_arguments_rule
from outrider.frontend.chat.tool_parsers.sections import SectionToolParser
from outrider.structured_output.source import literal
from outrider.text.control_tokens import KIMI_TAGS

CALLS_OPEN, _CALLS_CLOSE, _CALL_OPEN, _CALL_CLOSE, _ARGUMENTS = KIMI_TAGS
_NAMESPACE = "functions."


class KimiToolParser(SectionToolParser):
    name = "Kimi"
    opening, before_first, between, closing = CALLS_OPEN, _CALL_OPEN, _CALL_OPEN, _CALLS_CLOSE

    def adapt_messages(self, messages: Messages) -> Messages:
        """Give earlier calls the ids that the model writes, since only an id names the tool."""
        numbers, ids = count(), dict[str, str]()
        for message in messages:
            for call in message.get("tool_calls", ()):
                own = f"{_NAMESPACE}{call['function']['name']}:{next(numbers)}"
                ids[str(call.get("id"))], call["id"] = own, own
            if (answered := str(message.get("tool_call_id"))) in ids and message["role"] == "tool":
                message["tool_call_id"] = ids[answered]
        return messages

    def _call_rule(self, grammar: LarkBuilder, tool: Tool) -> str:
        head = f"{literal(f'{_NAMESPACE}{tool.name}:')} /[0-9]{{1,6}}/ {literal(_ARGUMENTS)}"
        return f"{head} {json_arguments_rule(grammar, tool)} {literal(_CALL_CLOSE)}"

    def _parse_call(self, scanner: Scanner, tools: Sequence[Tool]) -> Parsing[None]:
        if own_id := (yield from scanner.read_until(_ARGUMENTS)):
            yield from scanner.stream_json_call(own_id.removeprefix(_NAMESPACE).rpartition(":")[0])
