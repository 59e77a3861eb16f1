"""The base of formats whose calls form one section, between fixed texts, at the end of a reply."""

from abc import abstractmethod
from collections.abc import Sequence

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.base import ToolParser
from outrider.structured_output.source import literal


class SectionToolParser(ToolParser):
    """Reads `opening`, `before_first`, calls with `between` each two, and then `closing`."""

    opening: str
    before_first: str
    between: str
    closing: str
    after_reasoning = ""

    def add_rules(self, grammar: LarkBuilder, tools: Sequence[Tool], parallel: bool) -> None:
        grammar.add("call", *(self._call_rule(grammar, tool) for tool in tools))
        more = f"({literal(self.between)} call)*" if parallel else ""
        first, last = (literal(text) if text else "" for text in (self.before_first, self.closing))
        grammar.add("section", f"{first} call {more} {last}")
        # Being lazy, the tag shuts out a formatted answer that could have gone on from it.
        grammar.add("first_tag[lazy]", f"/\\n{{0,2}}/ {literal(self.opening)}")
        grammar.add("calls", "first_tag section")
        grammar.add("text_and_tag[lazy]", f"ANY_TEXT {literal(self.opening)}")
        grammar.add("text_or_calls", "ANY_TEXT", "text_and_tag section")

    def parse(self, scanner: Scanner, tools: Sequence[Tool], after_text: bool) -> Parsing[None]:
        if after_text:
            more = yield from scanner.stream_until(self.opening, scanner.sink("text"), trim=True)
        else:
            more = False
            for lines in range(3):
                more = more or (yield from scanner.accept("\n" * lines + self.opening, False))
        if not more:
            return
        yield from scanner.accept(self.before_first, after_space=False)
        while more:
            yield from self._parse_call(scanner, tools)
            more = (yield from scanner.read_until(self.between)) is not None

    @abstractmethod
    def _call_rule(self, grammar: LarkBuilder, tool: Tool) -> str: ...

    @abstractmethod
    def _parse_call(self, scanner: Scanner, tools: Sequence[Tool]) -> Parsing[None]: ...
