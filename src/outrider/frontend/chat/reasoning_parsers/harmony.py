"""The reasoning parser for gpt-oss's Harmony format, in which a reply is several messages.

Each has a header that names its channel. `analysis` holds reasoning and `final` the answer.
`commentary` holds a tool call, or a preamble that tells the user about one.
"""

import re
from collections.abc import Mapping
from typing import Any

from outrider.api.errors import RequestError
from outrider.frontend.chat.lark_builder import LarkBuilder, token
from outrider.frontend.chat.reasoning_parsers.base import Delimiters, ReasoningParser
from outrider.frontend.chat.reply_options import ReasoningState, ReplyOptions
from outrider.frontend.chat.scanner import Parsing, PartKind, Scanner, Sink
from outrider.frontend.chat.tool_parsers.harmony import NAMESPACE, HarmonyToolParser
from outrider.text import control_tokens as control
from outrider.text.control_tokens import CHANNEL, CONSTRAIN, END, MESSAGE, SENTINELS, START

_START, _CHANNEL, _MESSAGE, _END = (SENTINELS[name] for name in (START, CHANNEL, MESSAGE, END))
_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}
# The template has no way to ask for no reasoning, so the prompt ends in an empty analysis.
_EMPTY_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}{END}{START}assistant"
_CHANNEL_NAME = re.compile(rf"{_CHANNEL}\s*(\w+)")
_REASONING_END = re.compile(f"[{_END}{_START}{_CHANNEL}]")
_RECIPIENT = re.compile(r"\bto=(\S+)")


class HarmonyReasoningParser(ReasoningParser):
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._terminals = [token(tokens[n]) for n in (START, CHANNEL, CONSTRAIN, MESSAGE, END)]
        sentinels = {tokens[name]: SENTINELS[name] for name in control.HARMONY_TOKENS}
        header_starts = {tokens[name] for name in (START, CHANNEL, CONSTRAIN)}
        self.control_tokens = control.ControlTokens(sentinels, header_starts, first_header=" to=")

    def template_variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        effort = given.get("reasoning_effort")
        if given.get("enable_thinking") is False:
            effort = "none"
        elif effort is None:
            effort = "medium"
        if not (isinstance(effort, str) and effort in _EFFORTS):
            message = f"the reasoning effort must be one of {', '.join(_EFFORTS)}"
            raise RequestError(message, "reasoning_effort")
        return {"enable_thinking": effort != "none", **given, "reasoning_effort": _EFFORTS[effort]}

    def prompt_suffix(self, variables: Mapping[str, Any]) -> str:
        return _EMPTY_ANALYSIS if variables["enable_thinking"] is False else ""

    def initial_state(self, prompt: str, reply_so_far: str | None) -> ReasoningState:
        if reply_so_far is not None:
            return "answering"
        return "never" if prompt.endswith(_EMPTY_ANALYSIS) else "possible"

    def delimiters(self, options: ReplyOptions) -> Delimiters:
        # With tools, the model chooses what comes next, and the grammar rules out more analysis.
        onward = "" if options.tools else f"{_CHANNEL}final{_MESSAGE}"
        return Delimiters(f"{_CHANNEL}analysis{_MESSAGE}", _END, f"{_END}{_START}assistant{onward}")

    def add_rules(self, grammar: LarkBuilder, options: ReplyOptions) -> None:
        start, channel, constrain, message, end = self._terminals
        grammar.add("content_type", f'" " {constrain}? ("json" | "JSON")', f'{constrain} "json"')
        grammar.add("next_message", f'{end} {start} "assistant"')
        grammar.add("final", f'{channel} "final" content_type? {message}')
        aside = f"{message} ANY_TEXT next_message"
        answering = options.reasoning == "answering"
        final = "" if answering else "final"
        if _has_native_calls(options):
            options.tool_parser.add_rules(grammar, options.tools, options.parallel_calls)
            endings = ["next_message calls" if answering else "calls"]
            if not options.must_call:
                text = grammar.embed(options.structure) if options.structure else "ANY_TEXT"
                endings.append(f"{final} {text}")
        else:
            options.add_answer_rule(grammar)
            endings = [f"{final} answer"]
        grammar.add("ending", *endings)
        analysis = f'({channel} "analysis" {aside})?' * (options.reasoning == "possible")
        preamble = f'({channel} "commentary" {aside})?' * (options.free_text and not answering)
        grammar.add("start", f"{analysis} {preamble} ending")

    def parse(self, scanner: Scanner, options: ReplyOptions) -> Parsing[None]:
        names = {NAMESPACE + tool.name: tool.name for tool in options.tools}
        begun: set[PartKind] = set()
        header = "" if options.reasoning == "answering" else (yield from _parse_header(scanner))
        while header is not None:
            channel = (_CHANNEL_NAME.findall(header) or ["final"])[-1]
            addressed = _RECIPIENT.search(control.ANY_SENTINEL.sub(" ", header))
            recipient = addressed[1] if addressed else "assistant"
            if recipient in names:
                yield from scanner.stream_json_call(names[recipient])
            elif channel == "analysis" or recipient != "assistant":  # Or a tool that is unknown.
                yield from _parse_reasoning(scanner, _paragraph(scanner, "reasoning", begun))
            else:
                if channel == "final" and not _has_native_calls(options):
                    yield from options.parse_calls(scanner)
                yield from scanner.stream_until(_END, _paragraph(scanner, "text", begun))
            header = yield from _parse_header(scanner)


def _has_native_calls(options: ReplyOptions) -> bool:
    """Return whether calls are messages of their own, and not a part of the answer's text."""
    return bool(options.tools) and isinstance(options.tool_parser, HarmonyToolParser)


def _parse_reasoning(scanner: Scanner, sink: Sink) -> Parsing[None]:
    """Stream reasoning up to <|end|>, or up to the next header if the model omits that token."""
    while not ((end := _REASONING_END.search(scanner.unread)) or scanner.ended):
        scanner.stream(len(scanner.unread), sink)
        yield
    scanner.stream(end.start() if end else len(scanner.unread), sink)
    scanner.unread = scanner.unread.removeprefix(_END)


def _parse_header(scanner: Scanner) -> Parsing[str | None]:
    """Return a message's header, which may be empty, or None if the reply ends before its text."""
    for opening in (_START, _CHANNEL, "to=", f"assistant{_CHANNEL}"):
        if (yield from scanner.accept(opening)):
            rest = yield from scanner.read_until(_MESSAGE)
            return None if rest is None else opening + rest
    if " to=".startswith(scanner.unread) and scanner.ended:
        scanner.unread = ""
        return None
    return ""


def _paragraph(scanner: Scanner, kind: PartKind, begun: set[PartKind]) -> Sink:
    """Return a sink for one message, which puts a blank line after earlier text of its kind."""
    gap = "\n\n" * (kind in begun)

    def write(text: str) -> None:
        nonlocal gap
        if text:
            scanner.sink(kind)(gap + text)
            begun.add(kind)
            gap = ""

    return write
