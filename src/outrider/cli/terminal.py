"""Streams a reply. Its answer alone goes to standard output, and all else to standard error."""

import contextlib
import os
import re
import sys
from collections.abc import Generator, Iterable, Mapping
from itertools import cycle
from typing import NamedTuple, TextIO

from rich.color import ColorSystem
from rich.style import Style

from outrider.api.errors import printable
from outrider.api.results import Chunk, Completion, SpeculationStats, Stats, join_chunks
from outrider.frontend.origins import Span
from outrider.frontend.outputs import RequestOutput
from outrider.service.service import Service
from outrider.speculation.advice import REASONS_IN_WORDS
from outrider.speculation.drafters.interface import DrafterKind
from outrider.speculation.step import Reason

_PLAIN, _DIM = Style.null(), Style(dim=True)
# These are the web UI's hues, legible on light and dark. No two styles differ in colour alone.
_LOOKUP, _DRAFT = Style.parse("underline dodger_blue1"), Style.parse("bold dark_orange3")
_CUSTOM = [
    Style.parse(f"{shape} medium_purple2") for shape in ("italic", "reverse", "italic underline")
]
_RESET = "\x1b[0m"
# These are the control characters but the tab and the line feed, and the bidirectional overrides.
_OBEYED = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_VISIBLE_GAIN = 1.05


class Phrase(NamedTuple):
    text: str
    style: Style = _PLAIN


class Screen:
    """Gives a pipe text exactly as it is, and escapes the control codes that a terminal obeys."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()
        wants_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self.has_styles = self._is_terminal and not wants_plain

    def write(self, text: str, style: Style = _PLAIN) -> None:
        if self._is_terminal:
            text = _OBEYED.sub(lambda found: printable(found[0]), text)
            encoding = self._stream.encoding
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        if self.has_styles:
            text = style.render(text, color_system=ColorSystem.EIGHT_BIT)
        self._stream.write(text)
        self._stream.flush()

    def write_line(self, phrases: Iterable[Phrase]) -> None:
        for text, style in phrases:
            self.write(text, style)
        self.write("\n")

    def reset(self) -> None:
        """Turn styles off, since Ctrl-C may have cut a write short with its style still on."""
        if self.has_styles:
            self._stream.write(_RESET)


class Legend:
    """Gives each drafter a style, but for predictions and grammars, which no command sends."""

    def __init__(self, kinds: Mapping[str, DrafterKind]) -> None:
        built_in = {
            "lookup": Phrase("lookup", _LOOKUP),
            "model": Phrase("draft model", _DRAFT),
            "head": Phrase("draft head", _DRAFT),
        }
        styles = cycle(_CUSTOM)
        self._samples = {
            name: built_in.get(kind) or Phrase(printable(name), next(styles))
            for name, kind in kinds.items()
            if kind not in ("prediction", "grammar")
        }

    def sample(self, drafter: str | None) -> Phrase:
        """Return a drafter's label in the style of its tokens. None stands for the target."""
        return self._samples.get(drafter or "") or Phrase(drafter or "target")

    def line(self) -> list[Phrase]:
        """Return the line that explains the styles, which is empty if nothing drafts."""
        if not self._samples:
            return []
        samples = (each for sample in self._samples.values() for each in (sample, Phrase(", ")))
        return [Phrase("Tokens    from "), *samples, Phrase("or the model itself")]


class ReplyPrinter:
    def __init__(self, service: Service) -> None:
        self._service, self._legend = service, Legend(service.drafters)
        self._answers, self._notes = Screen(sys.stdout), Screen(sys.stderr)
        self._is_reasoning = False

    def introduce(self) -> None:
        """Print what is loaded, and what the tokens' styles will mean."""
        for line in self._service.summary():
            self.note(line)
        if self._answers.has_styles and self._notes.has_styles and (key := self._legend.line()):
            self._notes.write_line(key)

    def note(self, line: str) -> None:
        self._notes.write_line([Phrase(printable(line))])

    def show(self, reply: Generator[RequestOutput, None, None]) -> str:
        """Print a reply and return its answer. Any error also ends the line and the request."""
        chunks: list[Chunk] = []
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self._finish, chunks)
                stack.callback(reply.close)
                for output in reply:
                    chunks.append(output.chunk)
                    self._write(output.spans)
        except KeyboardInterrupt:
            tokens = sum(len(chunk.token_ids) for chunk in chunks)
            self._notes.write_line([Phrase(f"[stopped after {_counted(tokens)}]", _DIM)])
            raise
        completion = join_chunks(chunks)
        self._notes.write_line(_closing_line(completion, self._legend))
        return completion.text

    def _write(self, spans: Iterable[Span]) -> None:
        for kind, text, origin in spans:
            if not text:
                continue
            style = self._legend.sample(origin.drafter).style
            self._mark_reasoning(kind == "reasoning")
            if kind == "reasoning":
                self._notes.write(text, _DIM + style)
            else:
                self._answers.write(text, style)

    def _mark_reasoning(self, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            self._is_reasoning = is_reasoning
            self._notes.write("[reasoning]\n" if is_reasoning else "\n[end of reasoning]\n", _DIM)

    def _finish(self, chunks: list[Chunk]) -> None:
        self._answers.reset()
        self._mark_reasoning(False)
        if chunks:
            self._answers.write("\n")


def _closing_line(reply: Completion, legend: Legend) -> list[Phrase]:
    speculation = reply.stats.speculation
    phrases = [Phrase(f"[{_speed(reply.stats)}", _DIM)]
    for place, (drafter, count) in enumerate(speculation.by_drafter.items()):
        phrases += [
            Phrase(", " if place else "; draft tokens accepted: ", _DIM),
            legend.sample(drafter),
            Phrase(f" {count.accepted}/{count.drafted}", _DIM),
        ]
    cut_off = "; stopped at the token limit" if reply.finish_reason == "length" else ""
    return [*phrases, Phrase(f"{_why_idle(speculation)}{cut_off}]", _DIM)]


def _speed(stats: Stats) -> str:
    parts, speculation = [_counted(stats.completion_tokens)], stats.speculation
    if speculation.steps:  # Steps are counted from the second token.
        parts.append(f"{stats.tokens_per_second:.1f} tokens/s")
        if Reason.OFF.value not in speculation.stood_down:
            parts.append(f"estimated gain {speculation.estimated_gain:.1f}x")
    return ", ".join(parts)


def _why_idle(stats: SpeculationStats) -> str:
    idle = sum(stats.stood_down.values())
    if 2 * idle <= stats.steps or (stats.by_drafter and stats.estimated_gain >= _VISIBLE_GAIN):
        return ""
    commonest = REASONS_IN_WORDS[next(iter(stats.stood_down))]
    return f"; not drafting in {idle} of {stats.steps} steps: {commonest}"


def _counted(tokens: int) -> str:
    return f"{tokens} token{'s' * (tokens != 1)}"
