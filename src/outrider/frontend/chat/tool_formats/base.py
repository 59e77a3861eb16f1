"""What a tool format provides, and what the formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.messages import Messages
from outrider.frontend.chat.rules import Rules
from outrider.frontend.chat.scanner import Reading, Scanner
from outrider.text.markers import CALL_CLOSE, CALL_OPEN


class ToolFormat(ABC):
    name: str
    # The rule that stands in for `calls` beside an answer that is a single lexeme.
    calls_beside_regex = "calls"

    @abstractmethod
    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        """Add the rule `calls`, and `text_or_calls`, which is free until a call begins."""

    @abstractmethod
    def read(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Reading[None]:
        """Read any calls, and with `after_text` the text that may come before them."""

    def history(self, messages: Messages) -> Messages:
        """Earlier calls and their results, as the template wants them. It may change its input."""
        return messages

    def described(self, tool: dict[str, Any]) -> dict[str, Any]:
        """The same for a tool."""
        return tool

    def finished(self, prompt: str) -> str:
        """The prompt, from what the template made of those."""
        return prompt


class TaggedFormat(ToolFormat):
    """Each call stands between <tool_call> tags."""

    def define(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> None:
        rules.add("body", *(self._body(rules, tool) for tool in tools))
        rules.add("call", f'"\\n" body "\\n{CALL_CLOSE}"')
        rules.add("GAP", r"/\n{1,2}/")
        more = f'(GAP? "{CALL_OPEN}" call)* GAP?' if parallel else ""
        # Being lazy, the tag shuts out a formatted answer that could have gone on from it.
        rules.add("first_tag[lazy]", f'"{CALL_OPEN}"')
        rules.add("calls", f"first_tag call {more}")
        rules.add("text_and_tag[lazy]", f'ANY_TEXT "{CALL_OPEN}"')
        rules.add("text_or_calls", "ANY_TEXT", f"text_and_tag call {more}")

    def read(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Reading[None]:
        by_name = {tool.name: tool for tool in tools}
        if after_text:
            opened = yield from scanner.until(CALL_OPEN, scanner.sink("text"), trim=True)
        else:
            opened = yield from scanner.takes(CALL_OPEN, after_space=False)
        if not opened:
            return
        while opened:
            yield from self._read_body(scanner, by_name)
            opened = (yield from scanner.word_until(CALL_OPEN)) is not None

    @abstractmethod
    def _body(self, rules: Rules, tool: Tool) -> str: ...

    @abstractmethod
    def _read_body(self, scanner: Scanner, tools: Mapping[str, Tool]) -> Reading[None]: ...
