"""gpt-oss's tool calls: Harmony messages addressed `to=functions.NAME`, with JSON as their text.

The model waits for a result after each, so a reply has at most one call.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder, token
from outrider.frontend.chat.messages import Messages, with_objects_as_arguments
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.base import ToolParser
from outrider.frontend.chat.tool_parsers.parameters import json_arguments_rule
from outrider.structured_output.source import literal
from outrider.text.control_tokens import CHANNEL, END, MESSAGE, START

NAMESPACE = "functions."

_THEN_PREAMBLE = f"{END}{START}assistant{CHANNEL}commentary{MESSAGE}"
# A result is matched with one of this many calls, so that a long list takes no long search.
_LOOK_AHEAD = 128


class HarmonyToolParser(ToolParser):
    """Leaves parsing, and the rule `content_type`, to the reasoning parser of Harmony messages."""

    name = "Harmony"

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._channel, self._message = token(tokens[CHANNEL]), token(tokens[MESSAGE])

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        grammar.add("call_channel", f'{self._channel} ("commentary" | "analysis")')
        calls = []
        for tool in tools:
            recipient = literal(f" to={NAMESPACE}{tool.name}")
            header = f"(call_channel {recipient} | {recipient} call_channel) content_type?"
            calls.append(f"{header} {self._message} {json_arguments_rule(grammar, tool)}")
        grammar.add("calls", *calls)

    def parse(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Parsing[None]:
        yield from ()

    def adapt_messages(self, messages: Messages) -> Messages:
        """Give each call a message, followed by its result: the template pairs them by order."""
        result: Messages = []
        waiting: Messages = []
        for message in with_objects_as_arguments(messages):
            if message["role"] != "tool":
                result += waiting
                waiting = _one_for_each_call(message)
                result += [] if waiting else [message]
                continue
            ids = [each["tool_calls"][0].get("id") for each in waiting[:_LOOK_AHEAD]]
            own = ids.index(given) if (given := message.get("tool_call_id")) in ids else 0
            result += [waiting.pop(own), message] if waiting else [message]
            if own and "thinking" in waiting[0]:  # Reasoning stays in front of all the calls.
                result[-2]["thinking"] = waiting[0].pop("thinking")
        return result + waiting

    def adapt_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Write the default of an enum as text, since the template fails on any other type."""
        for schema in tool["function"]["parameters"].get("properties", {}).values():
            is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
            if is_choice and not isinstance(schema.get("default", ""), str):
                schema["default"] = json.dumps(schema["default"], ensure_ascii=False)
        return tool


def _one_for_each_call(message: dict[str, Any]) -> Messages:
    """Split a message by call. Reasoning and preamble share the one field, `thinking`."""
    calls = message.get("tool_calls", ())
    each = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
    parts = (message.get("reasoning_content") or message.get("thinking"), message["content"])
    if each and (texts := [text for text in parts if text and isinstance(text, str)]):
        each[0]["thinking"] = _THEN_PREAMBLE.join(texts)
    return each
