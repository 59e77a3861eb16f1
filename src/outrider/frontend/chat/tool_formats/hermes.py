"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`: Hermes, Qwen2.5 and Qwen3."""

from collections.abc import Mapping

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.rules import Rules
from outrider.frontend.chat.scanner import Reading, Scanner
from outrider.frontend.chat.tool_formats.base import TaggedFormat
from outrider.structured_output.source import literal

_BEFORE_NAME, _AFTER_NAME = '{"name": "', '", "arguments": '


class Hermes(TaggedFormat):
    name = "Hermes"

    def _body(self, rules: Rules, tool: Tool) -> str:
        return call_rule(rules, tool)

    def _read_body(self, scanner: Scanner, tools: Mapping[str, Tool]) -> Reading[None]:
        return read_call(scanner)


def call_rule(rules: Rules, tool: Tool) -> str:
    return f'{literal(_BEFORE_NAME + tool.name + _AFTER_NAME)} {rules.arguments(tool)} "}}"'


def read_call(scanner: Scanner) -> Reading[None]:
    yield from scanner.takes(_BEFORE_NAME)
    if name := (yield from scanner.word_until(_AFTER_NAME)):
        scanner.begin_call(name)
        scanner.ends_in_whole_call = yield from scanner.json_object(scanner.sink("arguments"))
