"""Parses `{"name": ..., "parameters": {...}}`, the whole of a reply of Llama 3.1 to 3.3.

No tag sets it apart from an answer in JSON, so it is a call only if it names one of the tools.
"""

import re
from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder, token
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.base import ToolParser
from outrider.frontend.chat.tool_parsers.parameters import json_arguments_rule
from outrider.structured_output.source import literal

# The model may announce a call with this special token.
PYTHON_TAG = "<|python_tag|>"

_SEPARATOR = "; "
_SPACE = r"[ \t\r\n]*"


class Llama3ToolParser(ToolParser):
    name = "Llama 3"
    calls_beside_regex = "lazy_calls"

    def __init__(self, python_tag: int | None) -> None:
        self._announcement = "" if python_tag is None else token(python_tag)

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        exact, loose, lazy = [], [], []
        for index, tool in enumerate(tools):
            rest = f'{json_arguments_rule(grammar, tool)} "}}"'
            grammar.add(f"HEAD{index}", f"/{_head([tool])} ?/")
            # The lexer is greedy. In JSON's own lexemes, the head leaves room for an answer in
            # JSON, until its last, longer one shuts out an answer that would be read as a call.
            head = ("{", '"name"', ": ", f'"{tool.name}"', ", ", '"parameters": ')
            exact.append(" ".join([*map(literal, head), rest]))
            loose.append(f"HEAD{index} {rest}")
            # A regex outruns those lexemes, and only a lazy one can cut it short.
            grammar.add(f"lazy_head{index}[lazy]", literal("".join(head)))
            lazy.append(f"lazy_head{index} {rest}")
        grammar.add("call", *exact)
        grammar.add("loose_call", *loose)
        more = f'("{_SEPARATOR}" call)*' if parallel else ""
        grammar.add("calls", f"call {more}")
        grammar.add("lazy_calls", f"({' | '.join(lazy)}) {more}")
        grammar.add("NO_CALL", f"ANY_TEXT & ~/{_head(tools)}(?s:.*)/")
        announced = [f"{self._announcement} loose_call {more}"] if self._announcement else []
        grammar.add("text_or_calls", "NO_CALL", f"loose_call {more}", *announced)

    def parse(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Parsing[None]:
        if name := (yield from _parse_head(scanner, tools, loose=after_text)):
            yield from scanner.stream_json_call(name)
            while (yield from scanner.read_until(_SEPARATOR)) is not None:
                if name := (yield from _parse_head(scanner, tools, loose=after_text)):
                    yield from scanner.stream_json_call(name)


def _head(tools: Sequence[Tool]) -> str:
    """Return a regex for a call up to its arguments, which both Python and llguidance read."""
    names = "|".join(re.sub(r"([./])", r"\\\1", tool.name) for tool in tools)
    kind = _SPACE.join(['(?:"type"', ":", '"function"', ",)?"])
    name = _SPACE.join(['"name"', ":", f'"({names})"', ","])
    return _SPACE.join(["", r"\{", kind, name, '"(?:parameters|arguments)"', ":"])


def _parse_head(scanner: Scanner, tools: Sequence[Tool], loose: bool) -> Parsing[str | None]:
    """Consume a call up to its arguments and return the tool's name, or None if no call is next.

    Unless `loose`, only the exact spacing of the rule `call` counts, and any other is an answer.
    """
    pattern = re.compile(_head(tools) + _SPACE + r"(?=\{)")
    unspaced = [
        f'{{{kind}"name":"{tool.name}","{key}":'
        for tool in tools
        for kind in ("", '"type":"function",')
        for key in ("parameters", "arguments")
    ]
    while not (found := pattern.match(scanner.unread)):
        so_far = "".join(scanner.unread.split())
        if scanner.ended or not any(head.startswith(so_far) for head in unspaced):
            return None
        yield
    if not (loose or found[0] == f'{{"name": "{found[1]}", "parameters": '):
        return None
    scanner.unread = scanner.unread[found.end() :]
    return found[1]
