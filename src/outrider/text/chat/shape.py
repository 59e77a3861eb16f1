"""The shape of a reply: reasoning first if there is any, and then an answer or tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from outrider.core.grammar import GrammarSource, Structure
from outrider.core.markers import THINK_CLOSE, THINK_OPEN
from outrider.text.chat.conversation import Tool
from outrider.text.chat.scanner import Part, Reading, Scanner
from outrider.text.chat.tool_formats.base import Rules, ToolFormat
from outrider.text.chat.tool_formats.hermes import Hermes

Reasoning = Literal["never", "possible", "begun"]


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """`tools` may be called, and with `must_call` one must be. An answer keeps to `structure`."""

    reasoning: Reasoning = "never"
    structure: Structure | None = None
    tools: Sequence[Tool] = ()
    tool_format: ToolFormat = Hermes()  # noqa: RUF009 (it has no state)
    must_call: bool = False
    parallel_calls: bool = True

    def grammar(self, structure_param: str) -> GrammarSource | None:
        if not (self.tools or self.structure):
            return None
        rules, answers, gap = Rules(), [], '"\\n\\n"'
        if self.tools:
            self.tool_format.define(rules, self.tools, self.parallel_calls)
            answers.append("text_or_calls" if self.free_text else "calls")
        if self.structure and not self.must_call:
            answers.append(rules.embed(self.structure))
        rules.add("answer", *answers)
        rules.add("opening[lazy]", f"/\\s*{THINK_OPEN}/")
        rules.add("thought[lazy]", f'ANY_TEXT "{THINK_CLOSE}"')
        thought = "thought" if self.free_text else f"thought {gap}"
        first = {"never": "", "possible": f"(opening {thought})?", "begun": thought}
        if self.structure and self.structure.kind != "json_schema" and "<" in self.structure.source:
            first["possible"] = ""  # its own tags come first, and it may have one for thoughts
        rules.add("start", f"{first[self.reasoning]} answer")
        params = ["tools"] * bool(self.tools) + [structure_param] * bool(self.structure)
        parts = {name: structure for structure, name in rules.parts.items()}
        return GrammarSource("\n".join(rules.lines), parts, " or ".join(params))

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

    def push(self, text: str, ended: bool) -> list[Part]:
        scanner = self._scanner
        scanner.unread, scanner.ended = scanner.unread + text, ended
        next(self._reading)
        parts, scanner.parts = scanner.parts, []
        return parts

    def _read(self) -> Reading[None]:
        shape, scanner = self._shape, self._scanner
        if shape.reasoning == "begun" or (
            shape.reasoning == "possible" and (yield from scanner.takes(THINK_OPEN))
        ):
            yield from scanner.skip_space()
            yield from scanner.until(THINK_CLOSE, scanner.sink("reasoning"), trim=True)
            for _ in range(2):
                yield from scanner.takes("\n", after_space=False)
        if shape.tools:
            yield from shape.tool_format.read(scanner, shape.tools, shape.free_text)
        yield from scanner.rest(scanner.sink("text"))
