"""The reasoning parser for `<think>...</think>`: Qwen3 and later, GLM, DeepSeek and Kimi."""

import re
from collections.abc import Mapping
from typing import Any

from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.reasoning_parsers.base import Delimiters, ReasoningParser
from outrider.frontend.chat.reply_options import ReasoningState, ReplyOptions
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.structured_output.source import literal
from outrider.text.control_tokens import THINK_CLOSE, THINK_OPEN

_THINKING_SWITCH = re.compile(r"(?<![\w.])thinking is (not )?defined")


class ThinkTagsReasoningParser(ReasoningParser):
    """Treats the tags as ordinary text unless the `source` of the chat template has one."""

    def __init__(self, source: str = THINK_OPEN) -> None:
        self._has_tags = THINK_OPEN in source or THINK_CLOSE in source
        lacks_switch = self._has_tags and "enable_thinking" not in source
        # DeepSeek and Kimi have another name for the switch.
        self._reads_thinking = lacks_switch and bool(_THINKING_SWITCH.search(source))
        # GLM-5.3 cannot stop reasoning, and takes any effort but low and high for its highest.
        self._always_reasons = lacks_switch and "reasoning_effort" in source

    def template_variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._reads_thinking and "enable_thinking" in given:
            return {"thinking": given["enable_thinking"], **given}
        if self._always_reasons and given.get("enable_thinking") is False:
            return {**given, "reasoning_effort": "low"}
        return given

    def initial_state(self, prompt: str, reply_so_far: str | None) -> ReasoningState:
        ending, reply = prompt.rstrip(), reply_so_far or ""
        still_open = THINK_OPEN in reply and THINK_CLOSE not in reply
        if self._has_tags and (still_open or ending.endswith(THINK_OPEN)):
            return "begun"
        over = reply or ending.endswith(THINK_CLOSE)
        return "possible" if self._has_tags and not over else "never"

    def delimiters(self, options: ReplyOptions) -> Delimiters:
        return Delimiters(THINK_OPEN, THINK_CLOSE, THINK_CLOSE)

    def add_rules(self, grammar: LarkBuilder, options: ReplyOptions) -> None:
        options.add_answer_rule(grammar)
        structure = options.structure
        # The lexer would take spaces with which a grammar begins for the start of this tag.
        spaces = "" if structure and structure.kind == "gbnf" else "\\s*"
        grammar.add("opening[lazy]", f"/{spaces}{THINK_OPEN}/")
        grammar.add("thought[lazy]", f'ANY_TEXT "{THINK_CLOSE}"')
        gap = "" if options.free_text else options.tool_parser.after_reasoning
        thought = f"thought {literal(gap)}" if gap else "thought"
        first = {"possible": f"(opening {thought})?", "begun": thought}
        if structure and structure.kind != "json_schema" and "<" in structure.source:
            del first["possible"]  # The structure's tags come first, and one may be <think>.
        grammar.add("start", f"{first.get(options.reasoning, '')} answer")

    def parse(self, scanner: Scanner, options: ReplyOptions) -> Parsing[None]:
        if options.reasoning == "begun" or (
            options.reasoning == "possible" and (yield from scanner.accept(THINK_OPEN))
        ):
            yield from scanner.skip_space()
            yield from scanner.stream_until(THINK_CLOSE, scanner.sink("reasoning"), trim=True)
            for _ in range(2):
                yield from scanner.accept("\n", after_space=False)
        yield from options.parse_calls(scanner)
