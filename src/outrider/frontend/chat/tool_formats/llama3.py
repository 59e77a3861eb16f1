"""`{"name": ..., "parameters": {...}}` as the whole reply: Llama 3.1 to 3.3.

No tag sets it apart from an answer in JSON, so it is a call only if it names one of the tools.
"""

import re
from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.rules import Rules, token
from outrider.frontend.chat.scanner import Reading, Scanner
from outrider.frontend.chat.tool_formats.base import ToolFormat
from outrider.structured_output.source import literal

PYTHON_TAG = "<|python_tag|>"

_SEPARATOR = "; "
_SPACE = r"[ \t\r\n]*"


class Llama3(ToolFormat):
    name = "Llama 3"
    calls_beside_regex = "lazy_calls"

    def __init__(self, python_tag: int | None) -> None:
        """`python_tag` is the special token with which the model may announce a call."""
        self._announcement = "" if python_tag is None else token(python_tag)

    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        exact, loose, lazy = [], [], []
        for index, tool in enumerate(tools):
            rest = f'{rules.arguments(tool)} "}}"'
            rules.add(f"HEAD{index}", f"/{_head([tool])} ?/")
            # The lexer is greedy. In JSON's own lexemes, the head leaves room for an answer in
            # JSON, until its last, longer one shuts out an answer that would be read as a call.
            head = ("{", '"name"', ": ", f'"{tool.name}"', ", ", '"parameters": ')
            exact.append(" ".join([*map(literal, head), rest]))
            loose.append(f"HEAD{index} {rest}")
            # A regex outruns those lexemes, and only a lazy one can cut it short.
            rules.add(f"lazy_head{index}[lazy]", literal("".join(head)))
            lazy.append(f"lazy_head{index} {rest}")
        rules.add("call", *exact)
        rules.add("loose_call", *loose)
        more = f'("{_SEPARATOR}" call)*' if parallel else ""
        rules.add("calls", f"call {more}")
        rules.add("lazy_calls", f"({' | '.join(lazy)}) {more}")
        rules.add("NO_CALL", f"ANY_TEXT & ~/{_head(tools)}(?s:.*)/")
        announced = [f"{self._announcement} loose_call {more}"] if self._announcement else []
        rules.add("text_or_calls", "NO_CALL", f"loose_call {more}", *announced)

    def read(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Reading[None]:
        name = yield from _read_head(scanner, tools, loose=after_text)
        while name:
            scanner.begin_call(name)
            scanner.ends_in_whole_call = yield from scanner.json_object(scanner.sink("arguments"))
            yield from scanner.word_until(_SEPARATOR)
            if not (name := (yield from _read_head(scanner, tools, loose=after_text))):
                scanner.unread = ""  # it was cut off before its name


def _head(tools: Sequence[Tool]) -> str:
    """All before the arguments, as a regex that both Python and llguidance read."""
    names = "|".join(re.sub(r"([./])", r"\\\1", tool.name) for tool in tools)
    kind = _SPACE.join(['(?:"type"', ":", '"function"', ",)?"])
    name = _SPACE.join(['"name"', ":", f'"({names})"', ","])
    return _SPACE.join(["", r"\{", kind, name, '"(?:parameters|arguments)"', ":"])


def _read_head(scanner: Scanner, tools: Sequence[Tool], loose: bool) -> Reading[str | None]:
    """Unless it is `loose`, any other spelling than that of the rule `call` begins an answer."""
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
