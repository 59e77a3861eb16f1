"""`<|tool_call>call:NAME{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`: Gemma 4.

It is JSON with bare keys, in which text stands unescaped between two tokens of its own.
"""

from collections.abc import Mapping, Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.messages import Messages, with_objects_as_arguments
from outrider.frontend.chat.rules import Rules, token
from outrider.frontend.chat.scanner import Reading, Scanner, Sink
from outrider.frontend.chat.tool_formats.base import ToolFormat
from outrider.frontend.chat.tool_formats.gemma_values import ValueRules, define_any_value
from outrider.structured_output.source import literal
from outrider.text.marks import QUOTE, SIGNS, TOOL_CALL_CLOSE, TOOL_CALL_OPEN

CALL_MARKS = (TOOL_CALL_OPEN, TOOL_CALL_CLOSE, QUOTE)

_OPEN, _QUOTE = SIGNS[TOOL_CALL_OPEN], SIGNS[QUOTE]
_BEFORE_NAME = "call:"
_SPACED = {",": ", ", ":": ": "}


class GemmaCalls(ToolFormat):
    name = "Gemma 4"

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._open, self._close, self._quote = (token(tokens[mark]) for mark in CALL_MARKS)

    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        define_any_value(rules, self._quote)
        bodies = [
            f"{literal(_BEFORE_NAME + tool.name)} {ValueRules(rules, tool, number).arguments()}"
            for number, tool in enumerate(tools)
        ]
        rules.add("body", *bodies)
        rules.add("calls", f"({self._open} body {self._close}){'+' * parallel}")
        rules.add("text_or_calls", "ANY_TEXT calls?")

    def read(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Reading[None]:
        opened = yield from scanner.until(_OPEN, scanner.sink("text"), trim=after_text)
        while opened and (head := (yield from scanner.word_until("{"))):
            scanner.begin_call(head.removeprefix(_BEFORE_NAME))
            scanner.ends_in_whole_call = yield from _read_object(scanner, scanner.sink("arguments"))
            opened = (yield from scanner.word_until(_OPEN)) is not None

    def history(self, messages: Messages) -> Messages:
        """The template moves what was said before a call behind its result, and ends the turn
        there, so that no reply can follow. To keep its place it poses as a call, until `finished`.
        """
        for message in with_objects_as_arguments(messages):
            if message.get("tool_calls") and (text := message["content"].strip()):
                function = {"name": TOOL_CALL_CLOSE + text + TOOL_CALL_OPEN, "arguments": {}}
                message["tool_calls"].insert(0, {"id": "", "function": function})
                message["content"] = ""
        return messages

    def finished(self, prompt: str) -> str:
        prompt = prompt.replace(TOOL_CALL_OPEN + _BEFORE_NAME + TOOL_CALL_CLOSE, "")
        return prompt.replace(TOOL_CALL_OPEN + "{}" + TOOL_CALL_CLOSE, "")


def _read_object(scanner: Scanner, write: Sink) -> Reading[bool]:
    """Passes it on as JSON, from after its first brace, and says whether it came to its end."""
    write("{")
    brackets, key_is_due = ["{"], True
    while brackets and (symbol := (yield from scanner.character())):
        if symbol == _QUOTE:
            write('"')
            if (yield from scanner.until(_QUOTE, lambda text: write(literal(text)[1:-1]))):
                write('"')
        elif key_is_due and symbol != "}":
            if (rest := (yield from scanner.word_until(":"))) is not None:
                write(f"{literal(symbol + rest)}: ")
        else:
            write(_SPACED.get(symbol, symbol))
            if symbol in "{[":
                brackets.append(symbol)
            elif symbol in "}]":
                brackets.pop()
        key_is_due = symbol in "{," and brackets[-1] == "{"
    return not brackets
