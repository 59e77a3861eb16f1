"""A reply as several messages, each with a header that names its channel: gpt-oss.

`analysis` holds reasoning and `final` the answer. `commentary` holds a call, or a word to the user
before one.
"""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from outrider.api.errors import RequestError
from outrider.frontend.chat.reasoning_parsers.base import Bounds, Framing, Reasoning
from outrider.frontend.chat.rules import Rules, token
from outrider.frontend.chat.scanner import PartKind, Reading, Scanner, Sink
from outrider.frontend.chat.tool_formats.harmony import NAMESPACE, HarmonyCalls
from outrider.text.marks import (
    ANY_SIGN,
    CHANNEL,
    CONSTRAIN,
    END,
    HARMONY_MARKS,
    MESSAGE,
    SIGNS,
    START,
    Marks,
)

if TYPE_CHECKING:
    from outrider.frontend.chat.shape import ReplyShape

_START, _CHANNEL, _MESSAGE, _END = (SIGNS[mark] for mark in (START, CHANNEL, MESSAGE, END))
_EFFORTS = {
    **dict.fromkeys(("none", "minimal", "low"), "low"),
    "medium": "medium",
    **dict.fromkeys(("high", "xhigh", "max"), "high"),
}
# The template has no way to ask for no reasoning, so the prompt has it over with.
_EMPTY_ANALYSIS = f"{CHANNEL}analysis{MESSAGE}{END}{START}assistant"
_CHANNEL_NAME = re.compile(rf"{_CHANNEL}\s*(\w+)")
_THOUGHT_END = re.compile(f"[{_END}{_START}{_CHANNEL}]")
_RECIPIENT = re.compile(r"\bto=(\S+)")


class Harmony(Framing):
    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = {mark: tokens[mark] for mark in HARMONY_MARKS}
        signs = {tokens[mark]: SIGNS[mark] for mark in HARMONY_MARKS}
        heading = {tokens[mark] for mark in (START, CHANNEL, CONSTRAIN)}
        self.marks = Marks(signs, heading, first_header=" to=")

    def variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        effort = given.get("reasoning_effort")
        if given.get("enable_thinking") is False:
            effort = "none"
        elif effort is None:
            effort = "medium"
        if not (isinstance(effort, str) and effort in _EFFORTS):
            message = f"the reasoning effort must be one of {', '.join(_EFFORTS)}"
            raise RequestError(message, "reasoning_effort")
        return {"enable_thinking": effort != "none", **given, "reasoning_effort": _EFFORTS[effort]}

    def lead_in(self, variables: Mapping[str, Any]) -> str:
        return _EMPTY_ANALYSIS if variables["enable_thinking"] is False else ""

    def reasoning(self, prompt: str, reply_so_far: str | None) -> Reasoning:
        if reply_so_far is not None:
            return "answering"
        return "never" if prompt.endswith(_EMPTY_ANALYSIS) else "possible"

    def bounds(self, shape: "ReplyShape") -> Bounds:
        # With tools, the model chooses what comes next, and the grammar rules out more analysis.
        onward = "" if shape.tools else f"{_CHANNEL}final{_MESSAGE}"
        return Bounds(f"{_CHANNEL}analysis{_MESSAGE}", _END, f"{_END}{_START}assistant{onward}")

    def define(self, rules: Rules, shape: "ReplyShape") -> None:
        start, channel, constrain, message, end = (
            token(self._tokens[mark]) for mark in (START, CHANNEL, CONSTRAIN, MESSAGE, END)
        )
        rules.add("content_type", f'" " {constrain}? ("json" | "JSON")', f'{constrain} "json"')
        rules.add("next_message", f'{end} {start} "assistant"')
        rules.add("final", f'{channel} "final" content_type? {message}')
        aside = f"{message} ANY_TEXT next_message"
        answering = shape.reasoning == "answering"
        final = "" if answering else "final"
        if _calls_apart(shape):
            shape.tool_format.define(rules, shape.tools, shape.parallel_calls)
            endings = ["next_message calls" if answering else "calls"]
            if not shape.must_call:
                endings += [f"{final} {rules.embed(s) if (s := shape.structure) else 'ANY_TEXT'}"]
        else:
            shape.define_answer(rules)
            endings = [f"{final} answer"]
        rules.add("ending", *endings)
        analysis = f'({channel} "analysis" {aside})?' * (shape.reasoning == "possible")
        preamble = f'({channel} "commentary" {aside})?' * (shape.free_text and not answering)
        rules.add("start", f"{analysis} {preamble} ending")

    def read(self, scanner: Scanner, shape: "ReplyShape") -> Reading[None]:
        names = {NAMESPACE + tool.name: tool.name for tool in shape.tools}
        paragraphs = _Paragraphs(scanner)
        header = "" if shape.reasoning == "answering" else (yield from _read_header(scanner))
        while header is not None:
            channel = (_CHANNEL_NAME.findall(header) or ["final"])[-1]
            addressed = _RECIPIENT.search(ANY_SIGN.sub(" ", header))
            recipient = addressed[1] if addressed else "assistant"
            if recipient in names:
                scanner.begin_call(names[recipient])
                scanner.ends_in_whole_call = yield from scanner.json_object(
                    scanner.sink("arguments")
                )
            elif channel == "analysis" or recipient != "assistant":  # or a tool that it dreamt up
                yield from _read_thought(scanner, paragraphs.next("reasoning"))
            else:
                if channel == "final" and not _calls_apart(shape):
                    yield from shape.read_calls(scanner)
                yield from scanner.until(_END, paragraphs.next("text"))
            header = yield from _read_header(scanner)


def _calls_apart(shape: "ReplyShape") -> bool:
    """Otherwise the template knows no tools, and any calls are words of the answer."""
    return bool(shape.tools) and isinstance(shape.tool_format, HarmonyCalls)


def _read_thought(scanner: Scanner, sink: Sink) -> Reading[None]:
    """The next header ends it too, or a model that forgot the end would lose its answer."""
    while not ((end := _THOUGHT_END.search(scanner.unread)) or scanner.ended):
        sink(scanner.unread)
        scanner.unread = ""
        yield
    stop = end.start() if end else len(scanner.unread)
    sink(scanner.unread[:stop])
    scanner.unread = scanner.unread[stop:].removeprefix(_END)


def _read_header(scanner: Scanner) -> Reading[str | None]:
    """It is empty if the model just talks, and None if the reply ends before a message begins."""
    for opening in (_START, _CHANNEL, "to=", f"assistant{_CHANNEL}"):
        if (yield from scanner.takes(opening)):
            rest = yield from scanner.word_until(_MESSAGE)
            return None if rest is None else opening + rest
    if " to=".startswith(scanner.unread) and scanner.ended:
        scanner.unread = ""
        return None
    return ""


class _Paragraphs:
    """Puts a blank line between messages of one kind."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner, self._begun = scanner, set[PartKind]()

    def next(self, kind: PartKind) -> Sink:
        gap = "\n\n" * (kind in self._begun)

        def write(text: str) -> None:
            nonlocal gap
            if text:
                self._scanner.sink(kind)(gap + text)
                self._begun.add(kind)
                gap = ""

        return write
