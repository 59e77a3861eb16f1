"""The reasoning parser for Gemma 4's `<|channel>thought ... <channel|>`."""

from collections.abc import Mapping

from outrider.frontend.chat.lark_builder import LarkBuilder, token
from outrider.frontend.chat.reasoning_parsers.base import Delimiters, ReasoningParser
from outrider.frontend.chat.reply_options import ReasoningState, ReplyOptions
from outrider.frontend.chat.scanner import Parsing, Scanner
from outrider.structured_output.source import literal
from outrider.text.control_tokens import (
    GEMMA_TOKENS,
    SENTINELS,
    THOUGHT_CLOSE,
    THOUGHT_OPEN,
    ControlTokens,
)

_NAME = "thought\n"
_OPEN, _CLOSE = SENTINELS[THOUGHT_OPEN], SENTINELS[THOUGHT_CLOSE]


class Gemma4ReasoningParser(ReasoningParser):
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._open, self._close = token(tokens[THOUGHT_OPEN]), token(tokens[THOUGHT_CLOSE])
        sentinels = {tokens[name]: SENTINELS[name] for name in GEMMA_TOKENS if name in tokens}
        self.control_tokens = ControlTokens(sentinels)

    def initial_state(self, prompt: str, reply_so_far: str | None) -> ReasoningState:
        if prompt.endswith(THOUGHT_OPEN + _NAME):
            return "begun"
        return "never" if reply_so_far or prompt.endswith(THOUGHT_CLOSE) else "possible"

    def delimiters(self, options: ReplyOptions) -> Delimiters:
        return Delimiters(_OPEN + _NAME, _CLOSE, _CLOSE)

    def add_rules(self, grammar: LarkBuilder, options: ReplyOptions) -> None:
        options.add_answer_rule(grammar)
        thought = f"ANY_TEXT {self._close}"
        first = {"possible": f"({self._open} {literal(_NAME)} {thought})?", "begun": thought}
        grammar.add("start", f"{first.get(options.reasoning, '')} answer")

    def parse(self, scanner: Scanner, options: ReplyOptions) -> Parsing[None]:
        if options.reasoning == "begun" or (yield from scanner.accept(_OPEN)):
            yield from _parse_reasoning(scanner, named=options.reasoning != "begun")
        yield from options.parse_calls(scanner)
        # Where no grammar stops it, the model may begin to reason again.
        while (yield from scanner.stream_until(_OPEN, scanner.sink("text"))):
            yield from _parse_reasoning(scanner, named=True)


def _parse_reasoning(scanner: Scanner, named: bool) -> Parsing[None]:
    name_is_missing = named and not (yield from scanner.accept(_NAME.strip(), after_space=False))
    if name_is_missing and _NAME.startswith(scanner.unread):  # The reply was cut off inside it.
        scanner.unread = ""
    yield from scanner.skip_space()
    yield from scanner.stream_until(_CLOSE, scanner.sink("reasoning"), trim=True)
