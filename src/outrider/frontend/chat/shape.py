"""The shape of a reply: reasoning first if there is any, and then an answer or tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.reasoning_parsers.base import Framing, Reasoning
from outrider.frontend.chat.reasoning_parsers.think_tags import ThinkTags
from outrider.frontend.chat.rules import Rules
from outrider.frontend.chat.scanner import Reading, ReplyPart, Scanner
from outrider.frontend.chat.tool_formats.base import ToolFormat
from outrider.frontend.chat.tool_formats.hermes import Hermes
from outrider.structured_output.source import GrammarSource, Structure


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """`tools` may be called, and with `must_call` one must be. An answer keeps to `structure`.

    With `must_not_call`, a grammar keeps the model from calling the tools that it was shown.
    """

    framing: Framing = ThinkTags()  # noqa: RUF009 (it never changes)
    reasoning: Reasoning = "never"
    structure: Structure | None = None
    tools: Sequence[Tool] = ()
    tool_format: ToolFormat = Hermes()  # noqa: RUF009 (it has no state)
    must_call: bool = False
    must_not_call: bool = False
    parallel_calls: bool = True

    def grammar(self, structure_param: str) -> GrammarSource | None:
        if not (self.tools or self.structure or self.must_not_call):
            return None
        rules = Rules()
        self.framing.define(rules, self)
        params = ["tools"] * bool(self.tools) + [structure_param] * bool(self.structure)
        parts = {name: structure for structure, name in rules.parts.items()}
        return GrammarSource("\n".join(rules.lines), parts, " or ".join(params) or "tool_choice")

    def define_answer(self, rules: Rules) -> None:
        """Add the rule `answer`, for all that follows the reasoning."""
        answers = []
        if self.tools:
            self.tool_format.define(rules, self.tools, self.parallel_calls)
            beside_regex = self.structure and self.structure.kind in ("regex", "choice")
            calls = self.tool_format.calls_beside_regex if beside_regex else "calls"
            answers.append("text_or_calls" if self.free_text else calls)
        if self.structure and not self.must_call:
            answers.append(rules.embed(self.structure))
        rules.add("answer", *answers or ["ANY_TEXT"])

    def read_calls(self, scanner: Scanner) -> Reading[None]:
        if self.tools:
            yield from self.tool_format.read(scanner, self.tools, self.free_text)

    @property
    def free_text(self) -> bool:
        return not (self.must_call or self.structure)


class ReplyParser:
    """Splits one reply into its parts as it arrives."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape, self._scanner = shape, Scanner()
        self._reading = self._read()

    @property
    def made_whole_calls(self) -> bool:
        return self._scanner.ends_in_whole_call

    def push(self, text: str, ended: bool) -> list[ReplyPart]:
        scanner = self._scanner
        scanner.unread, scanner.ended = scanner.unread + text, ended
        next(self._reading)
        parts, scanner.parts = scanner.parts, []
        return parts

    def _read(self) -> Reading[None]:
        scanner = self._scanner
        yield from self._shape.framing.read(scanner, self._shape)
        yield from scanner.rest(scanner.sink("text"))
