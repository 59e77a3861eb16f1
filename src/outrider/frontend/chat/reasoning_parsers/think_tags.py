"""`<think>...</think>` before the answer: Qwen3, Qwen3.5 and DeepSeek-R1's kin."""

from typing import TYPE_CHECKING

from outrider.frontend.chat.reasoning_parsers.base import Bounds, Framing, Reasoning
from outrider.frontend.chat.rules import Rules
from outrider.frontend.chat.scanner import Reading, Scanner
from outrider.text.markers import THINK_CLOSE, THINK_OPEN

if TYPE_CHECKING:
    from outrider.frontend.chat.shape import ReplyShape


class ThinkTags(Framing):
    """Unless the template `knows_them`, the tags are text like any other."""

    def __init__(self, knows_them: bool = True) -> None:
        self._knows_them = knows_them

    def reasoning(self, prompt: str, reply_so_far: str | None) -> Reasoning:
        ending, said = prompt.rstrip(), reply_so_far or ""
        still_open = THINK_OPEN in said and THINK_CLOSE not in said
        if self._knows_them and (still_open or ending.endswith(THINK_OPEN)):
            return "begun"
        over = said or ending.endswith(THINK_CLOSE)
        return "possible" if self._knows_them and not over else "never"

    def bounds(self, shape: "ReplyShape") -> Bounds:
        return Bounds(THINK_OPEN, THINK_CLOSE, THINK_CLOSE)

    def define(self, rules: Rules, shape: "ReplyShape") -> None:
        shape.define_answer(rules)
        structure = shape.structure
        # The lexer would take spaces with which a grammar begins for the start of this tag.
        spaces = "" if structure and structure.kind == "gbnf" else "\\s*"
        rules.add("opening[lazy]", f"/{spaces}{THINK_OPEN}/")
        rules.add("thought[lazy]", f'ANY_TEXT "{THINK_CLOSE}"')
        thought = "thought" if shape.free_text else 'thought "\\n\\n"'
        first = {"possible": f"(opening {thought})?", "begun": thought}
        if structure and structure.kind != "json_schema" and "<" in structure.source:
            del first["possible"]  # its own tags come first, and it may have one for thoughts
        rules.add("start", f"{first.get(shape.reasoning, '')} answer")

    def read(self, scanner: Scanner, shape: "ReplyShape") -> Reading[None]:
        if shape.reasoning == "begun" or (
            shape.reasoning == "possible" and (yield from scanner.takes(THINK_OPEN))
        ):
            yield from scanner.skip_space()
            yield from scanner.until(THINK_CLOSE, scanner.sink("reasoning"), trim=True)
            for _ in range(2):
                yield from scanner.takes("\n", after_space=False)
        yield from shape.read_calls(scanner)
