"""The grammar and the streaming parser of a whole reply: any reasoning, and then the answer."""

from dataclasses import dataclass, field

from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.reasoning_parsers.base import ReasoningParser
from outrider.frontend.chat.reasoning_parsers.think_tags import ThinkTagsReasoningParser
from outrider.frontend.chat.reply_options import ReplyOptions
from outrider.frontend.chat.scanner import ReplyPart, Scanner
from outrider.structured_output.source import GrammarSource


@dataclass(frozen=True, kw_only=True)
class ReplyShape(ReplyOptions):
    """Joins a reply's options with the model's reasoning parser, which is given those options.

    With `must_not_call`, a grammar keeps the model from calling the tools that it was shown.
    """

    reasoning_parser: ReasoningParser = field(default_factory=ThinkTagsReasoningParser)
    must_not_call: bool = False

    def grammar(self, structure_param: str) -> GrammarSource | None:
        """Return the reply's grammar, if it needs one. Errors name `structure_param`."""
        if not (self.tools or self.structure or self.must_not_call):
            return None
        grammar = LarkBuilder()
        self.reasoning_parser.add_rules(grammar, self)
        params = ["tools"] * bool(self.tools) + [structure_param] * bool(self.structure)
        parts = {name: structure for structure, name in grammar.parts.items()}
        return GrammarSource("\n".join(grammar.lines), parts, " or ".join(params) or "tool_choice")


class ReplyParser:
    """Splits one reply into reasoning, text and tool calls as its text arrives."""

    def __init__(self, shape: ReplyShape) -> None:
        self._scanner = Scanner()
        self._parsing = shape.reasoning_parser.parse(self._scanner, shape)

    @property
    def calls_complete(self) -> bool:
        """Whether the reply has tool calls, and the last of them was not cut off."""
        return self._scanner.last_call_complete

    def push(self, text: str, ended: bool) -> list[ReplyPart]:
        scanner = self._scanner
        scanner.unread, scanner.ended = scanner.unread + text, ended
        if next(self._parsing, "finished"):  # It yields None while it waits for more text.
            scanner.stream(len(scanner.unread), scanner.sink("text"))
        parts, scanner.parts = scanner.parts, []
        return parts
