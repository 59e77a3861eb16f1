"""What one reply may hold: reasoning, and then free text, structured output or tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.frontend.chat.tool_parsers.base import ToolParser
from outrider.frontend.chat.tool_parsers.hermes import HermesToolParser
from outrider.structured_output.source import Structure

# Where a prompt leaves off. With "answering", it ends inside the text of the answer.
ReasoningState = Literal["never", "possible", "begun", "answering"]


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """The answer fits `structure` or calls `tools`. With `must_call`, it can only call them."""

    reasoning: ReasoningState = "never"
    structure: Structure | None = None
    tools: Sequence[Tool] = ()
    tool_parser: ToolParser = field(default_factory=HermesToolParser)
    must_call: bool = False
    parallel_calls: bool = True

    @property
    def free_text(self) -> bool:
        return not (self.must_call or self.structure)

    def add_answer_rule(self, grammar: LarkBuilder) -> None:
        """Add the rule `answer`, which matches all that follows the reasoning."""
        answers = []
        if self.tools:
            self.tool_parser.add_rules(grammar, self.tools, self.parallel_calls)
            beside_regex = self.structure and self.structure.kind in ("regex", "choice")
            calls = self.tool_parser.calls_beside_regex if beside_regex else "calls"
            answers.append("text_or_calls" if self.free_text else calls)
        if self.structure and not self.must_call:
            answers.append(grammar.embed(self.structure))
        grammar.add("answer", *answers or ["ANY_TEXT"])

    def parse_calls(self, scanner: Scanner) -> Parsing[None]:
        if self.tools:
            yield from self.tool_parser.parse(scanner, self.tools, self.free_text)
