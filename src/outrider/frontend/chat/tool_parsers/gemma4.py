"""Parses Gemma 4's `<|tool_call>call:NAME{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`.

The arguments are JSON with bare keys, and with unescaped strings between two quote tokens.
"""

from collections.abc import Mapping, Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder, token
from outrider.frontend.chat.messages import Messages, with_objects_as_arguments
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.base import ToolParser
from outrider.frontend.chat.tool_parsers.gemma4_values import Gemma4ValueRules, add_any_value_rules
from outrider.structured_output.source import literal
from outrider.text.control_tokens import QUOTE, SENTINELS, TOOL_CALL_CLOSE, TOOL_CALL_OPEN

CALL_TOKENS = (TOOL_CALL_OPEN, TOOL_CALL_CLOSE, QUOTE)

_OPEN, _QUOTE = SENTINELS[TOOL_CALL_OPEN], SENTINELS[QUOTE]
_BEFORE_NAME = "call:"
_SPACED = {",": ", ", ":": ": "}


class Gemma4ToolParser(ToolParser):
    name = "Gemma 4"

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._open, self._close, self._quote = (token(tokens[name]) for name in CALL_TOKENS)

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        add_any_value_rules(grammar, self._quote)
        bodies = []
        for number, tool in enumerate(tools):
            arguments = Gemma4ValueRules(grammar, tool, number).arguments()
            bodies.append(f"{literal(_BEFORE_NAME + tool.name)} {arguments}")
        grammar.add("body", *bodies)
        grammar.add("calls", f"({self._open} body {self._close}){'+' * parallel}")
        grammar.add("text_or_calls", "ANY_TEXT calls?")

    def parse(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Parsing[None]:
        opened = yield from scanner.stream_until(_OPEN, scanner.sink("text"), trim=after_text)
        while opened and (head := (yield from scanner.read_until("{"))):
            scanner.begin_call(head.removeprefix(_BEFORE_NAME))
            yield from _stream_arguments(scanner)
            opened = (yield from scanner.read_until(_OPEN)) is not None

    def adapt_messages(self, messages: Messages) -> Messages:
        """Disguise the text before a call as a call, which `finish_prompt` turns back into text.

        The template would move it behind the result and end the turn, so that no reply can follow.
        """
        for message in with_objects_as_arguments(messages):
            if message.get("tool_calls") and (text := message["content"].strip()):
                function = {"name": TOOL_CALL_CLOSE + text + TOOL_CALL_OPEN, "arguments": {}}
                message["tool_calls"].insert(0, {"id": "", "function": function})
                message["content"] = ""
        return messages

    def finish_prompt(self, prompt: str) -> str:
        prompt = prompt.replace(TOOL_CALL_OPEN + _BEFORE_NAME + TOOL_CALL_CLOSE, "")
        return prompt.replace(TOOL_CALL_OPEN + "{}" + TOOL_CALL_CLOSE, "")


def _stream_arguments(scanner: Scanner) -> Parsing[None]:
    """Stream a call's arguments as JSON, from after their first brace."""
    write = scanner.sink("arguments")
    write("{")
    brackets, expects_key = ["{"], True
    while brackets and (symbol := (yield from scanner.read_character())):
        if symbol == _QUOTE:
            write('"')
            if (yield from scanner.stream_until(_QUOTE, lambda text: write(literal(text)[1:-1]))):
                write('"')
        elif expects_key and symbol != "}":
            if (rest := (yield from scanner.read_until(":"))) is not None:
                write(f"{literal(symbol + rest)}: ")
        else:
            write(_SPACED.get(symbol, symbol))
            if symbol in "{[":
                brackets.append(symbol)
            elif symbol in "}]":
                brackets.pop()
        expects_key = symbol in "{," and brackets[-1] == "{"
    scanner.last_call_complete = not brackets
